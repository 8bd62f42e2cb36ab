"""What a GPU can do, from its generation and its size."""

import math
from dataclasses import dataclass

from lit_stallwatch._evidence.work import OpCost
from lit_stallwatch._model.trace import Trace

# By compute capability, for one multiprocessor: TFLOP/s in float32, TF32 and half precision, and GB/s. The row for 9.0
# is what large products and copies reached on an H100. The others are NVIDIA's peak figures for a V100, T4, A100,
# RTX 3090, RTX 4090, B200 and RTX 5090, less the fifth or so by which that H100 fell short of its own.
_RATES = {
    (7, 0): (0.15, None, 1.2, 9.0),
    (7, 5): (0.14, None, 1.0, 6.4),
    (8, 0): (0.16, 1.0, 2.3, 13.0),
    (8, 6): (0.29, 0.38, 0.75, 9.0),
    (8, 9): (0.43, 0.6, 1.2, 6.3),
    (9, 0): (0.38, 2.6, 5.9, 19.7),
    (10, 0): (0.38, 5.0, 11.0, 42.0),
    (12, 0): (0.41, 0.56, 1.15, 8.4),
}
KERNEL_US = 2.5  # an estimate of what the smallest matrix product takes
HALF = ("float16", "bfloat16")


@dataclass(frozen=True, slots=True)
class GpuSpeeds:
    """In each microsecond."""

    flops: dict[str, float]  # by "float32", "tf32" and "half", as far as it has them
    bytes: float
    has_bfloat16: bool

    def us_for(self, work: OpCost, precision: str) -> float:
        """A kernel overlaps its arithmetic with its reading and writing, though not fully."""
        size = work.elements * (2 if precision == "half" else 4)
        return KERNEL_US + math.hypot(work.flops / self.flops[precision], size / self.bytes)


def speeds_of(trace: Trace) -> GpuSpeeds | None:
    """None for a GPU with no tensor cores, or that is not NVIDIA's."""
    capability, name = (trace.compute_major or 0, trace.compute_minor or 0), trace.device or ""
    known = [each for each in _RATES if each <= capability and each[0] == capability[0]]
    is_other_kind = any(each in name for each in ("AMD", "Radeon", "GTX"))
    if not known or (size := trace.multiprocessors or 0) <= 0 or is_other_kind:
        return None
    *tflops, gigabytes = _RATES[max(known)]
    flops = {key: rate * 1e6 * size for key, rate in zip(("float32", "tf32", "half"), tflops, strict=True) if rate}
    return GpuSpeeds(flops, gigabytes * 1e3 * size, capability >= (8, 0))
