"""Tells our own exceptions from those that the job's signal handlers raise while our code is running."""

import signal
import threading
import traceback
from functools import partial
from types import FrameType
from typing import Any

from lit_stallwatch._record.main_thread import call_on_main_thread

_FINALISER_WAIT_S = 0.01  # a choice: long enough for the finaliser to return, and too short to notice


def from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised the error. Python runs handlers wherever the main thread happens to be."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [str(frame.f_globals.get("__name__")).startswith("lit_stallwatch.") for frame in frames]
    theirs = [frame for frame, is_ours in zip(frames, ours, strict=True) if not is_ours]
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in theirs)


def pass_on_signals(error: BaseException) -> None:
    """Raises the error again if a signal handler raised it. Call this first in an `except` that could swallow it."""
    if from_signal_handler(error):
        raise error


def raise_soon(error: BaseException) -> None:
    """Raises the error on the main thread a moment from now.

    This is for finalisers, which can't raise it themselves.
    """

    def raise_it() -> None:
        raise error

    threading.Timer(_FINALISER_WAIT_S, call_on_main_thread, [raise_it]).start()


def _code_of(handler: Any) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Whether the frame holds its caller's frame, as a signal handler does in its arguments.

    This recognises a handler that removed itself before it raised.
    """
    # A handler's `*args` are at most self, the signal and the frame.
    values = [each for value in frame.f_locals.values() for each in (value[:3] if type(value) is tuple else [value])]
    return any(value is frame.f_back is not None for value in values)
