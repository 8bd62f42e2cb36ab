"""Two threads that change the process leave it as it was, at whichever line one of them is interrupted."""

import itertools
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from jobs import global_state

from lit_stallwatch._record.probes.pauses import PauseTimer
from lit_stallwatch._record.probes.profiler.window import ProfilerWindow, open_window
from lit_stallwatch._record.sampling.switching import quick_switching
from lit_stallwatch._record.warning_filters import ignoring_warnings
from lit_stallwatch._torch.patches import Patches

FILES = ("patches.py", "pauses.py", "switching.py", "warning_filters.py", "window.py")
BLOCKED_S = 0.03  # a thread that takes longer is taken to wait for a lock. A wrong guess only tries another order
LIBRARY = SimpleNamespace(callers=list)


def interleave(first, second, line, *, second_ends):
    """Makes and undoes the change `first`. At that line of ours, another thread begins or ends the change `second`.

    Says whether there were that many lines.
    """
    lines, moves, other = itertools.count(), [], ExitStack()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(FILES):
            return None
        if event == "line" and next(lines) == line:
            moves.append(thread.submit(other.close) if second_ends else thread.submit(other.enter_context, second()))
            wait(moves, BLOCKED_S)
        return trace

    with ThreadPoolExecutor(1) as thread:
        if second_ends:
            thread.submit(other.enter_context, second()).result()
        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            with first():
                pass
        finally:
            sys.settrace(tracer)
            thread.submit(other.close).result()
    for move in moves:
        move.result()
    return bool(moves)


@contextmanager
def wrapped_function():
    me = threading.get_ident()
    with Patches() as patches:
        patches.wrap(LIBRARY, "callers", lambda inner: lambda: [*inner(), me])
        yield
        assert me in LIBRARY.callers()


def pause_timer():
    timer = PauseTimer(Mock())
    timer.step(None)
    return closing(timer)


@contextmanager
def profiler_window():
    window = open_window(torch.device("cpu"), Mock())
    yield
    if window:
        window.close(None)


def state():
    return {**global_state(), "filters": list(warnings.filters), "library": LIBRARY.callers}


@pytest.mark.parametrize("second_ends", [False, True], ids=["the other begins", "the other ends"])
@pytest.mark.parametrize("change", [wrapped_function, quick_switching, pause_timer, ignoring_warnings, profiler_window])
def test_two_jobs_leave_nothing_behind(change, second_ends):
    with change():  # the profiler's first use imports modules that add filters
        pass
    before = state()
    for line in itertools.count():
        if not interleave(change, change, line, second_ends=second_ends):
            break
        assert state() == before, line

    assert line > 0


@pytest.mark.parametrize("change", [ignoring_warnings, profiler_window])
def test_a_thread_of_the_jobs_that_catches_warnings_brings_back_no_filter_of_ours(change):
    with change():
        pass
    before = list(warnings.filters)
    for line in itertools.count():
        if not interleave(change, warnings.catch_warnings, line, second_ends=False):
            break
        assert warnings.filters == before, line

    assert line > 0


def test_a_window_lets_the_next_one_open_only_once_all_is_put_back():
    with profiler_window():
        pass
    before, seen, undo = state(), [], ExitStack()
    undo.callback(lambda: seen.append(state()))
    ProfilerWindow(torch.device("cpu"), Mock(), undo).close(None)

    assert seen == [before]


def test_warnings_are_ignored_only_for_the_time_being():
    warnings.simplefilter("error")
    with ignoring_warnings():
        warnings.warn("hidden", stacklevel=1)

    with pytest.raises(UserWarning, match="raised"):
        warnings.warn("raised", stacklevel=1)
