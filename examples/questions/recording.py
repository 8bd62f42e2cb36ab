"""What the examples here share: time some steps, record a few with torch.profiler, and analyse the file."""

import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.profiler import profile, schedule

from lit_stallwatch import analyze

FIXED = "--fixed" in sys.argv
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def convolutions():
    """A network of a few long kernels, and a batch for it."""
    batch, side, width = (128, 224, 64) if GPU else (2, 16, 4)
    blocks = [nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, width, 3, stride=2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model.to(DEVICE), torch.randn(batch, 3, side, side)


def trace_file(name):
    return str(Path(f"{name}_{'fixed' if FIXED else 'slow'}.pt.trace.json"))


def drained_time():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def explain(name, step):
    for _ in range(10):
        step()
    began = drained_time()
    for _ in range(20):
        step()
    step_ms = (drained_time() - began) * 1e3 / 20
    with profile(schedule=schedule(wait=0, warmup=2, active=5, repeat=1), record_shapes=True) as profiler:
        for _ in range(7):
            step()
            profiler.step()
    profiler.export_chrome_trace(trace_file(name))
    print(f"stallwatch analyze {trace_file(name)} --step-ms {step_ms:.2f}")
    print(analyze(trace_file(name), step_ms=step_ms))
