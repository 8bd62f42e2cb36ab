"""torch.histc, min or an `if` takes 0.3 s, on the first sample of each batch only. Why?"""

import torch
from recording import DEVICE, FIXED, convolutions, explain

model, images = convolutions()
images = images.to(DEVICE)


@torch.no_grad()
def step():
    for sample in model(images):
        varies = sample.max() > sample.min()
        if FIXED or varies:  # the first of these waits for the whole forward pass
            torch.histc(sample, bins=8, min=-9, max=9)


explain("first_sample", step)
