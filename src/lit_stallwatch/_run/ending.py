"""How a script ends under `run`: by itself, or cut short after its last step."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from lit_stallwatch._console import tell
from lit_stallwatch._run.request import Request
from lit_stallwatch._words import counted, listed

STEPPED, _CUT = "stepped", "cut"  # marks
COPIES = "written"  # the folder, in the scratch folder, of what was written in place of the user's files
_POLL_S = 0.1  # a choice: too short a delay to notice
_ROOT_WAIT_S = 120.0  # a limit on the wait for the first process to end: far longer than its report takes


def report_at_exit(request: Request, why_no_step: Callable[[], str]) -> None:
    if not request.in_root:  # a fork that exits as Python does
        return
    if not request.is_marked(STEPPED):
        tell(f"No step was seen: {why_no_step()}")
    _tidy_up(request)


def cut_short(request: Request, rank: int = 0) -> NoReturn:
    """Ends the script here. None of its `finally` blocks and exit handlers run, as those often save the model."""
    try:
        if request.in_root:
            if not rank and not request.trial:
                tell(f"Stopped the script after {counted(request.steps or 0, 'training step')}.")
            _tidy_up(request)
        else:
            if not rank:
                request.mark(_CUT)
            _await_end_of_root(request)
        _flush()
        _end_children()
    finally:
        os._exit(0)


def after_failure(request: Request) -> None:
    """A script that was to run for only some steps must not train to its end because they can't be counted."""
    if request.steps:
        try:
            tell("Stopped the script early, as its steps can no longer be counted.")
            if request.in_root:
                _tidy_up(request)
            _flush()
            _end_children()
        finally:
            os._exit(1)


def wait_for_cut(request: Request) -> None:
    """Where children train, as with `mp.spawn`, the first process must not go on as if they had finished."""

    parent = os.getppid()

    def wait() -> None:
        while not request.is_marked(_CUT) and not (request.trial and os.getppid() != parent):  # `tune` was killed
            time.sleep(_POLL_S)
        cut_short(request)

    if request.in_root:
        threading.Thread(target=wait, name="stallwatch-steps", daemon=True).start()


def _await_end_of_root(request: Request) -> None:
    import psutil

    _flush()
    deadline = time.monotonic() + _ROOT_WAIT_S
    with suppress(psutil.Error):
        root = psutil.Process(request.root)
        while root.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def _end_children() -> None:
    import psutil

    with suppress(ValueError, AttributeError):  # off the main thread, or on Windows
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a DataLoader raises when a worker ends
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.terminate()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _tidy_up(request: Request) -> None:
    if request.trial:
        return  # `tune` reads the scratch folder, and removes it
    copies = Path(request.scratch, COPIES)
    if names := sorted({path.name for path in copies.rglob("*") if path.is_file()}):
        tell(f"With --steps, files that were there before stay as they were. The new {listed(names)} went to {copies}.")
    else:
        shutil.rmtree(request.scratch, ignore_errors=True)
