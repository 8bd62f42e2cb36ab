"""cudaHostAlloc, cudaLaunchKernel and cudaFree top my profile. What are they, and how do I reduce them?"""

import torch
from recording import DEVICE, FIXED, GPU, explain

experts = torch.randn(200, 64, 64, device=DEVICE)
history = []


def step():
    x = torch.randn(4096 if GPU else 4, 64, device=DEVICE)
    if FIXED:
        history.append((x @ experts).relu().sum(dim=0))
    else:
        y = sum((x @ expert).relu() for expert in experts)  # 600 launches of tiny kernels
        history.append(y.to("cpu", non_blocking=True))  # a new pinned buffer, which is never given back
        torch.empty(2**26 if GPU else 1, device=DEVICE)  # scratch space, which the next line hands back
        torch.cuda.empty_cache()


explain("runtime_calls", step)
