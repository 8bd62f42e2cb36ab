"""Keeps what a window records under a ceiling.

The profiler can't be asked how many events it holds, so the process's memory stands in for that. An event takes
about 200 bytes while it is recorded, and about 1,500 once the profiler stops.

A step is therefore also cut off if the job's own memory climbs by the ceiling above its peak in the warm-up.
"""

import ctypes
import sys
import threading
import time
from typing import Any

from lit_stallwatch._record.machine import resident_bytes
from lit_stallwatch._record.main_thread import call_on_main_thread
from lit_stallwatch._torch import torch_internals

CEILING_BYTES = 64 << 20  # about 330,000 events, which take 500 MB for a moment when the window closes
_BYTES_PER_ASKED_STEP, _FEWEST_STEPS = 5 << 20, 2  # 25,000 events, which is more than a step of BERT has
_MIN_TRIM_BYTES = 4 << 20
_MAX_BYTES_PER_S = 500 << 20  # of the profiler's growth. Measured on a fast host, in a loop of tiny operations
_POLL_S = 0.05  # even at that rate, one interval adds under half of the ceiling
_POLLS_OVER_CEILING = 3  # in a row: the profiler's memory only grows, while the job's own comes and goes


class _HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES]


def allocated_bytes() -> int:
    """What glibc has handed out and not got back. It never changes with another allocator, or before glibc 2.33.

    This walks the heap's free blocks, so it is too slow to poll.
    """
    if not (read := _from_glibc("mallinfo2")):
        return 0
    read.restype = _HeapUse
    heap = read()
    return int(heap.uordblks + heap.hblkhd)


def _from_glibc(function: str) -> Any:
    return getattr(ctypes.CDLL(None), function, None) if sys.platform == "linux" else None


class MemoryCeiling:
    """Watches the process's memory during a window.

    It learns the job's own use in the warm-up, so it is made before that.
    """

    def __init__(self) -> None:
        import psutil

        self.reached = False  # whether the ceiling was hit in the middle of a step, whose rest is not recorded
        self._process = psutil.Process()
        self._baseline = resident_bytes(self._process)
        self._latest = self._baseline, time.monotonic()
        self._recording, self._grown, self._slow_rises = False, 0, 0
        self._unbroken_rise = 0  # the part of `_slow_rises` since the memory last fell or stood still
        self._allocated_before = 0
        self._stopped = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        threading.Thread(target=self._watch, name="stallwatch-ceiling", daemon=True).start()

    def record(self) -> None:
        """Ends the warm-up. From now on, growth in memory counts against the ceiling."""
        self._measure()
        self._allocated_before = allocated_bytes()
        self._recording = True

    def has_room_after(self, steps: int, asked: int, cycle: int) -> bool:
        """Whether one more step would fit, if it is like the `steps` recorded so far of the `asked`.

        A very large step is an average over many operations in itself, so a few are enough if they end a `cycle`.
        """
        self._measure()
        could_end = steps >= _FEWEST_STEPS and steps % cycle == 0
        limit = min(asked * _BYTES_PER_ASKED_STEP, CEILING_BYTES) if could_end else CEILING_BYTES
        limit_so_far = limit * max(steps, 1) / (steps + 1)
        return not self.reached and self._settle_growth(limit_so_far) < limit_so_far

    def stop(self) -> None:
        self._stopped.set()
        if self.reached:
            torch_internals.record_operations(True)

    def release_freed_memory(self) -> None:
        """Returns freed memory to the system. glibc keeps it for the process unless it is told not to."""
        trim = _from_glibc("malloc_trim")
        if trim and self._grown > _MIN_TRIM_BYTES:
            trim(0)

    def _watch(self) -> None:
        polls_over = 0
        while not self._stopped.wait(_POLL_S):
            try:
                self._measure()
            except OSError:  # no file descriptor to spare
                continue
            polls_over = polls_over + 1 if self._settle_growth(CEILING_BYTES) >= CEILING_BYTES else 0
            # A climb through the whole ceiling is no brief peak, and waiting to be sure could double it.
            still_climbing = polls_over and self._unbroken_rise > CEILING_BYTES
            if (still_climbing or polls_over == _POLLS_OVER_CEILING) and self._on_main_thread:
                call_on_main_thread(self._cut_off)
                return

    def _settle_growth(self, limit: float) -> float:
        """Returns it. At the limit, blocks that the job has freed and the allocator keeps join the baseline first."""
        if self._grown >= limit and (allocated := allocated_bytes() - self._allocated_before):
            self._baseline = max(self._baseline, self._latest[0] - max(allocated, 0))
            self._grown = min(self._grown, allocated)
        return self._grown

    def _measure(self) -> None:
        used, now = resident_bytes(self._process), time.monotonic()
        (used_before, before), self._latest = self._latest, (used, now)
        if self._recording:
            # Memory that grows faster than the profiler could fill it belongs to the job.
            rise = min(max(used - used_before, 0), int(_MAX_BYTES_PER_S * (now - before)))
            self._slow_rises += rise
            self._unbroken_rise = self._unbroken_rise + rise if rise else 0
            self._grown = min(used - self._baseline, self._slow_rises)
        else:
            self._baseline = max(self._baseline, used)

    def _cut_off(self) -> None:
        """Stops the recording of operations.

        Only the recording thread can do that, and its step may go on for long, so this is run by interrupting it.
        """
        if not self._stopped.is_set():
            self.reached = True
            torch_internals.record_operations(False)
