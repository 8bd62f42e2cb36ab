"""Sees that an exception reaches the job, if one of its signal handlers raises it while our code is running."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import compress
from types import FrameType
from typing import Any

from lit_stallwatch._record.main_thread import call_on_main_thread

_FINALISER_WAIT_S = 0.01
_SIGNALS = range(1, signal.NSIG)
_ACTION_BYTES = 512  # room for a `struct sigaction`, which has 152 on Linux
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None


class SignalErrorsKept:
    """Raises, as it is left, what a signal handler has raised inside it, if that has been swallowed.

    The standard library swallows a `TimeoutError` wherever it expects an `OSError`, as in reading source and importing,
    and a finaliser swallows anything. So meanwhile the job's handlers are called through a function that notes what
    they raise. That takes some microseconds, which is too long for every step.
    """

    def __enter__(self) -> None:
        self._raised: list[BaseException] = []
        with ExitStack() as undo:
            for number, handler in _handlers():
                if handler is not signal.default_int_handler and type(handler) is not _Noting:
                    _swap_handler(undo, number, handler, _Noting(handler, self._raised))
            self._undo = undo.pop_all()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._undo.close()
        if self._raised and not any(each is error for each in self._raised):
            raise self._raised[0]


class _Noting:
    def __init__(self, handler: Callable[..., Any], raised: list[BaseException]) -> None:
        self._handler, self._raised = handler, raised

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except BaseException as error:
            self._raised.append(error)
            raise


@contextmanager
def signals_put_off() -> Iterator[None]:
    """The job's handlers run only as it is left, so that no exception, as from Ctrl-C, can leave the work half done."""
    arrived: list[Callable[[], object]] = []

    def put_off(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        arrived.append(partial(_Noting(handler, []), number, frame))

    with ExitStack() as later:
        later.callback(lambda: [handle() for handle in arrived])
        for number, handler in _handlers():
            _swap_handler(later, number, handler, partial(put_off, handler))
        yield


def _handlers() -> list[tuple[int, Any]]:
    """Those that may run on this thread. `signal.getsignal` makes an enum of each result, which takes far longer."""
    if threading.current_thread() is not threading.main_thread():
        return []
    handled = compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    return [(number, _signal.getsignal(number)) for number in handled]


def _swap_handler(undo: ExitStack, number: int, old: Any, new: Any) -> None:
    undo.callback(_replace_handler, number, new, old)
    _replace_handler(number, old, new)


def _replace_handler(number: int, old: Any, new: Any) -> None:
    """Changes only what Python calls. What the system does, which `siginterrupt` or C code may have set, stays."""
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    if _sigaction and not _sigaction(number, None, action) and _signal.getsignal(number) is old:
        try:
            _signal.signal(number, new)
        finally:
            _sigaction(number, action, None)


def from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised the error. Python runs handlers wherever the main thread happens to be."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code is _Noting.__call__.__code__ for frame in frames):
        return True
    ours = [str(frame.f_globals.get("__name__")).startswith("lit_stallwatch.") for frame in frames]
    theirs = [frame for frame, is_ours in zip(frames, ours, strict=True) if not is_ours]
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in theirs)


def pass_on_signals(error: BaseException) -> None:
    """Raises the error again if a signal handler raised it. Call this first in an `except` that could swallow it."""
    if from_signal_handler(error):
        raise error


@contextmanager
def suppress_own(kind: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but not for an error that a signal handler has raised."""
    try:
        yield
    except kind as error:
        pass_on_signals(error)


def raise_soon(error: BaseException) -> None:
    """Raises the error on the main thread a moment from now.

    This is for finalisers, which can't raise it themselves.
    """

    def raise_it() -> None:
        raise error

    threading.Timer(_FINALISER_WAIT_S, call_on_main_thread, [raise_it]).start()


def keep_exit_by_ctrl_c() -> None:
    """Call it after our work at the exit, so that a script that Ctrl-C has ended still ends by that signal.

    Python decides that by whether the last text that it ran raised KeyboardInterrupt, and making a dataclass runs one.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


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
