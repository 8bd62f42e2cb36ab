"""Lets a sampler have the interpreter lock at once.

A thread gets that lock only where the other lets go of it, which plain Python does once in 5 ms. And any call that
lets go of it while the sampler is waiting draws the sample to itself. So the interpreter's switch interval is
made as short as it can be.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_stallwatch._record.patches import process_lock

_AT_ONCE_US = 1  # the least that Python takes. An interval that the job sets meanwhile is left alone
_LATE_MS, _LATE_SHARE = 1.0, 0.05  # choices: more than waking a thread takes, and more often than a machine hiccups
_usual_us: list[int] = []  # one for each sampler that is running; the first is the job's own


@contextmanager
def quick_switching() -> Iterator[None]:
    with process_lock():
        _usual_us.append(_interval_us())
        _set(_AT_ONCE_US)
    try:
        yield
    finally:
        _leave(samplers=1)


class Promptness:
    """Linux lengthens a thread's short waits by 50 µs, which hides lines that take about that long each time.

    Without that, a sampler spins for as long as a call keeps the lock. So it is off only until such calls are met.
    """

    def __init__(self) -> None:
        self._late = self._samples = 0
        self._file = Path(f"/proc/{threading.get_native_id()}/timerslack_ns")
        self._set_slack(1)

    def note(self, late_ms: float) -> None:
        self._samples += 1
        self._late += late_ms > _LATE_MS
        if late_ms > _LATE_MS and self._late > 1 + _LATE_SHARE * self._samples:
            self._set_slack(0)  # which is the default

    def _set_slack(self, ns: int) -> None:
        with suppress(OSError):  # not Linux
            self._file.write_text(str(ns))


def restore_in_child() -> None:
    """A forked child has none of its parent's samplers."""
    _leave(samplers=len(_usual_us))


def _leave(samplers: int) -> None:
    with process_lock():
        if _usual_us:
            usual_us = _usual_us[0]
            del _usual_us[-samplers:]
            if not _usual_us and _interval_us() == _AT_ONCE_US:
                _set(usual_us)


def _interval_us() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set(us: int) -> None:
    sys.setswitchinterval((us + 0.5) / 1e6)  # Python rounds down
