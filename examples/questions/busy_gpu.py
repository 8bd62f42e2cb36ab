"""cudaStreamSynchronize is 61% of my profile, and is my loader overlapping the GPU?"""

import time

import torch
from recording import DEVICE, FIXED, GPU, convolutions, explain

model, images = convolutions()
images = images.pin_memory() if GPU else images
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


class Decoding(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.005)
            yield images


batches = iter(torch.utils.data.DataLoader(Decoding(), batch_size=None))


def step():
    loss = model(next(batches).to(DEVICE, non_blocking=True)).square().mean()
    if not FIXED:
        loss.item()  # most of the host's time goes here, yet the GPU is busy all through it
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


explain("busy_gpu", step)
