"""Keeps what a window records under a ceiling.

The profiler can't be asked how many events it holds, so the process's memory stands in for that. An event takes
about 200 bytes while it is recorded, and about 1,500 once the profiler stops.
"""

import ctypes
import sys
import threading

from lit_stallwatch._capture import internals

CEILING_BYTES = 64 << 20  # about 330,000 events, which take 500 MB for a moment when the window closes
_WORTH_GIVING_BACK_BYTES = 4 << 20
_POLL_S = 0.05
_POLLS_TO_BE_SURE = 3  # the profiler's memory only grows, where the job's own comes and goes


class Ceiling:
    """Made at the start of a window's warm-up, in which it learns how much memory the job's own steps take."""

    def __init__(self) -> None:
        import psutil

        self.reached = False  # in the middle of a step, which is then recorded no further
        self._process = psutil.Process()
        self._usual = self._used()
        self._recording, self._grown = False, 0
        self._stopped = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        threading.Thread(target=self._watch, name="stallwatch-ceiling", daemon=True).start()

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def record(self) -> None:
        self._usual, self._recording = max(self._usual, self._used()), True

    def has_room_after(self, steps: int) -> bool:
        """For one more step like those recorded so far."""
        self._grown = self._used() - self._usual
        return not self.reached and self._grown * (steps + 1) / max(steps, 1) < CEILING_BYTES

    def stop(self) -> None:
        self._stopped.set()
        if self.reached:
            internals.record_operations(True)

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
                used = self._used()
            except OSError:  # no file descriptor to spare
                continue
            if not self._recording:
                self._usual = max(self._usual, used)
            self._grown = used - self._usual
            polls_over = polls_over + 1 if self._grown > CEILING_BYTES else 0
            if polls_over >= _POLLS_TO_BE_SURE and self._on_main_thread:
                _stopper.call_soon(self)


class _Stopper:
    """Recording can be switched off only by the thread that records, which may not come back to us for a long time.

    Python's pending calls reach the main thread as a signal would, and take none of the job's signals. They need a C
    function of one argument, so it is `PyObject_IsTrue`, which calls this object's `__bool__`.
    """

    def __init__(self) -> None:
        self._ceiling: Ceiling | None = None

    def call_soon(self, ceiling: Ceiling) -> None:
        self._ceiling = ceiling
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self))

    def __bool__(self) -> bool:
        if self._ceiling and not self._ceiling.stopped:
            self._ceiling.reached = True
            internals.record_operations(False)
        return False


_stopper = _Stopper()  # never freed: a pending call holds no reference to it
