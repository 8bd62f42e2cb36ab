"""Inference takes 10 to 300 ms, and the first cudaLaunchKernel takes seconds. Which is the real time?"""

import torch
from recording import DEVICE, FIXED, convolutions, trace_file
from torch.profiler import profile, record_function

from lit_stallwatch import analyze

model, images = convolutions()
images = images.to(DEVICE)


@torch.no_grad()
def answer():
    return model.eval()(images).argmax(dim=1).tolist()


if FIXED:
    answer()  # kernels are loaded and memory is allocated here, before the first request
with profile() as profiler:
    for _ in range(12):
        with record_function("request"):
            answer()
profiler.export_chrome_trace(trace_file("cold_start"))
print(analyze(trace_file("cold_start")))
