"""Tells an exception of ours from one that only passed through our code."""

import signal
import threading
import traceback
from functools import partial
from types import FrameType
from typing import Any

from lit_stallwatch._record.main_thread import call_on_main_thread

_FINALISER_S = 0.01  # for it to return


def from_signal_handler(error: BaseException) -> bool:
    """Python runs a signal's handler wherever the main thread happens to be, so its exception surfaces there."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [str(frame.f_globals.get("__name__")).startswith("lit_stallwatch.") for frame in frames]
    theirs = [frame for frame, is_ours in zip(frames, ours, strict=True) if not is_ours]
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in theirs)


def pass_on_signals(error: BaseException) -> None:
    """For the start of any `except` that would otherwise swallow the job's own exception."""
    if from_signal_handler(error):
        raise error


def raise_soon(error: BaseException) -> None:
    """From a finaliser, which can't raise. Signals are the main thread's, so that is where it is raised."""

    def raise_it() -> None:
        raise error

    threading.Timer(_FINALISER_S, call_on_main_thread, [raise_it]).start()


def _code_of(handler: Any) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler may have removed itself before it raised. It is still known by the frame that it was given."""
    values = [each for value in frame.f_locals.values() for each in (value[:3] if type(value) is tuple else [value])]
    return any(value is frame.f_back is not None for value in values)
