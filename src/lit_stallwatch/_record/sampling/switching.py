"""Lets a sampler have the interpreter lock at once.

A thread gets that lock only where the other lets go of it, which plain Python does once in 5 ms. And any call that
lets go of it while the sampler is waiting draws the sample to itself. So the interpreter's switch interval is
made as short as it can be.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_stallwatch._torch.patches import process_lock

_SHORTEST_INTERVAL_US = 1  # the least that Python takes. An interval that the job sets meanwhile is left alone
_MIN_SPIN_MS, _MAX_SPIN_SHARE, _RECENT_SAMPLES = 1.0, 0.05, 40
# Of 0.001, 10 and 50 µs, measured on six loaders, 10 gave the truest shares: the first spins, the last hides lines.
_SLACK_NS = 10_000
_usual_us: list[int] = []  # one for each sampler that is running; the first is the job's own


@contextmanager
def quick_switching() -> Iterator[None]:
    with process_lock():
        _usual_us.append(_interval_us())
        _set(_SHORTEST_INTERVAL_US)
    try:
        yield
    finally:
        _leave(samplers=1)


class ShortTimerSlack:
    """Linux lengthens a thread's short waits by 50 µs, which hides lines that take about that long each time.

    With less, a sampler all but spins for as long as the lock is kept: by a long call, or by a thread that is waiting
    for a core. Where cores are short it then loses its own with the lock in hand, and the job's computing looks like
    waiting. So the 50 µs are cut only until the sampler finds itself spinning.
    """

    def __init__(self) -> None:
        self._spun: deque[bool] = deque(maxlen=_RECENT_SAMPLES)
        self._file = Path(f"/proc/{threading.get_native_id()}/timerslack_ns")
        self._set_slack(_SLACK_NS)

    def note(self, *, late_ms: float, own_cpu_ms: float) -> None:
        """Of one sample. Processor time alone won't show a spin, as some systems count it in steps of 10 ms."""
        self._spun.append(spun := min(late_ms, own_cpu_ms) > _MIN_SPIN_MS)
        if spun and sum(self._spun) > 1 + _MAX_SPIN_SHARE * len(self._spun):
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
            if not _usual_us and _interval_us() == _SHORTEST_INTERVAL_US:
                _set(usual_us)


def _interval_us() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set(us: int) -> None:
    sys.setswitchinterval((us + 0.5) / 1e6)  # Python rounds down
