"""Lets a sampler have the interpreter lock at once, and keep it while it reads a stack.

A thread gets that lock only where the other lets go of it, which plain Python does once in 5 ms. And any call that
lets go of it while the sampler is waiting draws the sample to itself. So the interpreter's switch interval is
made as short as it can be.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Switch intervals in microseconds, as choices: less than any line that matters, and more than reading a stack takes.
# No job would choose these very values, so an interval that it sets meanwhile is told apart, and left alone.
_AT_ONCE_US, _HOLDING_US = 1, 1013
_usual_us: list[int] = []  # one for each sampler that is running; the first is the job's own


@contextmanager
def quick_switching() -> Iterator[None]:
    _usual_us.append(_interval_us())
    _set(_AT_ONCE_US)
    try:
        yield
    finally:
        _leave(samplers=1)


def hold_lock(holding: bool) -> None:
    """A sample that follows a long call would otherwise often be of the line after it."""
    if _interval_us() in (_AT_ONCE_US, _HOLDING_US):
        _set(_HOLDING_US if holding else _AT_ONCE_US)


def restore_in_child() -> None:
    """A forked child has none of its parent's samplers."""
    _leave(samplers=len(_usual_us))


def _leave(samplers: int) -> None:
    if _usual_us:
        usual_us = _usual_us[0]
        del _usual_us[-samplers:]
        if not _usual_us and _interval_us() in (_AT_ONCE_US, _HOLDING_US):
            _set(usual_us)


def _interval_us() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set(us: int) -> None:
    sys.setswitchinterval((us + 0.5) / 1e6)  # Python rounds down
