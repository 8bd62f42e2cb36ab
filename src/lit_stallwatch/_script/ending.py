"""How a script ends under `run`: by itself, or cut short after its last step."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from lit_stallwatch._console import tell
from lit_stallwatch._script.request import Request

STEPPED, CUT, REFUSED, HELD_BACK = "stepped", "cut", "refused", "held-back"  # marks
_POLL_S = 0.1  # a choice: too short a delay to notice
_END_WAIT_S = 120.0  # a limit on a process's wait to be ended: far longer than the first rank's report takes


def report_at_exit(request: Request, why_no_step: Callable[[], str]) -> None:
    if not request.in_root:  # a fork that exits as Python does
        return
    if not request.is_marked(STEPPED):
        tell(f"No step was seen: {why_no_step()}")
    if not request.supervisor:
        shutil.rmtree(request.scratch, ignore_errors=True)


def cut_short(request: Request, rank: int = 0) -> NoReturn:
    """Ends the script here. None of its `finally` blocks and exit handlers run, as those often save the model.

    A child waits to be ended with the rest, or its parent would go on as if the training had finished.
    """
    try:
        _flush()
        if not rank:
            request.mark(CUT)
        if not request.in_root:
            time.sleep(_END_WAIT_S)
    finally:
        os._exit(0)


def refuse(request: Request, why: str) -> NoReturn:
    """The script is about to do what can't be contained. `why` goes on from "The script was stopped, as"."""
    request.mark(REFUSED, why)
    cut_short(request)


def after_failure(request: Request) -> None:
    """A script that was to run for only some steps must not train to its end because they can't be counted."""
    if request.steps:
        refuse(request, "its steps can no longer be counted.")


def end_with_supervisor(request: Request) -> None:
    """If that is killed, nothing else would end the script."""

    def wait() -> None:
        while os.getppid() == request.supervisor:
            time.sleep(_POLL_S)
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(1)

    if request.in_root:
        threading.Thread(target=wait, name="stallwatch-steps", daemon=True).start()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
