"""Millions of cudaGetDevice calls take 5% of my profile. Do they cost anything with the profiler off?"""

import torch
from recording import DEVICE, FIXED, explain

weights = [torch.ones(256, device=DEVICE) for _ in range(500)]


def step():
    if FIXED:
        torch._foreach_mul_(weights, 0.999)
    else:
        for weight in weights:
            weight.view(16, 16).t().mul_(0.999)  # the profiler pays for each call, however little it does


explain("profiler_overhead", step)
