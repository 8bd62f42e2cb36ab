"""The memory that a trial has taken, and what is left for others."""

import os
import resource
import sys
from contextlib import suppress

import psutil
import torch

from lit_stallwatch._script.trial.record import Footprint

_CONTEXT_BYTES = 1 << 30  # about what CUDA and its libraries take in a process
_FREE_SHARE = 0.2  # of the GPU's memory stays free, or as much as other programs use, if that is more


def peak_memory_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _host_bytes()


def footprint_on(device: torch.device, ranks: int) -> Footprint | None:
    """None for a job that must run alone: on a CPU it needs all the cores, and two of torchrun's could join up."""
    if device.type != "cuda" or ranks > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    free, total = torch.cuda.mem_get_info(device)
    others = max(total - free - torch.cuda.memory_reserved(device) - _CONTEXT_BYTES, 0)
    spare = total - others - max(int(_FREE_SHARE * total), others)
    return Footprint(_host_bytes() + _workers_bytes(), torch.cuda.max_memory_allocated(device) + _CONTEXT_BYTES, spare)


def _workers_bytes() -> int:
    """Without what they share with this process."""
    total = 0
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += each.memory_full_info().uss
    return total


def _host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
