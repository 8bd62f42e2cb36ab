"""Keeps what a window records under a ceiling.

The profiler can't be asked how many events it holds, so the process's memory stands in for that. An event takes
about 200 bytes while it is recorded, and about 1,500 once the profiler stops.
"""

import ctypes
import sys
import threading
import time

from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.main_thread import call_on_main_thread

CEILING_BYTES = 64 << 20  # about 330,000 events, which take 500 MB for a moment when the window closes
_WORTH_GIVING_BACK_BYTES = 4 << 20
_MOST_BYTES_PER_S = 300 << 20  # an event in under a microsecond
_POLL_S = 0.05
_POLLS_TO_BE_SURE = 3  # the profiler's memory only grows, where the job's own comes and goes


class MemoryCeiling:
    """Made at the start of a window's warm-up, in which it learns how much memory the job's own steps take."""

    def __init__(self) -> None:
        import psutil

        self.reached = False  # in the middle of a step, which is then recorded no further
        self._process = psutil.Process()
        self._usual = self._used()
        self._latest = self._usual, time.monotonic()
        self._recording, self._grown, self._slow_rises = False, 0, 0
        self._stopped = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        threading.Thread(target=self._watch, name="stallwatch-ceiling", daemon=True).start()

    def record(self) -> None:
        self._measure()
        self._recording = True

    def has_room_after(self, steps: int) -> bool:
        """For one more step like those recorded so far."""
        self._measure()
        return not self.reached and self._grown * (steps + 1) / max(steps, 1) < CEILING_BYTES

    def stop(self) -> None:
        self._stopped.set()
        if self.reached:
            torch_internals.record_operations(True)

    def give_back(self) -> None:
        """glibc keeps freed memory for the process, unless it is told not to."""
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
        if trim and self._grown > _WORTH_GIVING_BACK_BYTES:
            trim(0)

    def _used(self) -> int:
        """Without batches in shared memory, and files that are mapped."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _watch(self) -> None:
        polls_over = 0
        while not self._stopped.wait(_POLL_S):
            try:
                self._measure()
            except OSError:  # no file descriptor to spare
                continue
            polls_over = polls_over + 1 if self._grown > CEILING_BYTES else 0
            if polls_over == _POLLS_TO_BE_SURE and self._on_main_thread:
                call_on_main_thread(self._cut_off)

    def _measure(self) -> None:
        used, now = self._used(), time.monotonic()
        (used_before, before), self._latest = self._latest, (used, now)
        if self._recording:
            # A rise that is quicker than events can come is the job's own.
            self._slow_rises += min(max(used - used_before, 0), int(_MOST_BYTES_PER_S * (now - before)))
            self._grown = min(used - self._usual, self._slow_rises)
        else:
            self._usual = max(self._usual, used)

    def _cut_off(self) -> None:
        """Recording can be switched off only by the thread that records, which may not come back to us for long."""
        if not self._stopped.is_set():
            self.reached = True
            torch_internals.record_operations(False)
