"""Gets a script's process ready, before its first line. It imports neither torch nor NumPy: the script may still set
variables that they read.
"""

import atexit
import dataclasses
import os
import sys
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

from lit_stallwatch._config import switched_off
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._script import ending
from lit_stallwatch._script.request import STAGED_REPORTS, VARIABLE, Request
from lit_stallwatch._script.watching import Watching


def install(fields: dict[str, Any]) -> None:
    request = Request.from_fields(fields)
    if request.root is None:
        request = dataclasses.replace(request, root=os.getpid())
        os.environ[VARIABLE] = request.as_json()
    if request.aside:
        try:
            from lit_stallwatch._script.contain.start import contain

            contain(request, request.aside)
        except Exception as error:  # Python would only print it, and run the script
            ending.refuse(request, f"StallWatch could not contain it ({type(error).__name__}: {error}).")
    if switched_off():
        return
    watching = Watching(request)
    overrides.choose_probes = partial(_with_step_counter, request)
    overrides.on_failure = partial(ending.after_failure, request)
    sys.excepthook = partial(_without_our_frames, sys.excepthook)
    if request.in_root:
        atexit.register(ending.report_at_exit, request, watching.why_no_step)  # first in, so it runs last
    if request.supervisor:
        overrides.reports_abrupt_end = False  # the supervisor says what became of a cut run
        ending.end_with_supervisor(request)
    if request.aside and not request.trial:
        overrides.staging = Path(request.scratch, STAGED_REPORTS)
    if request.trial is not None:
        from lit_stallwatch._script.trial.start import start_trial

        start_trial(request)


def _with_step_counter(request: Request, usual: list[Any]) -> list[Any]:
    from lit_stallwatch._script.step_counter import StepCounter

    return [*usual, partial(StepCounter, request=request)]


def _without_our_frames(
    show: Any, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """We stand between the script and torch at a few calls. A traceback reads as it would without us."""
    seen: set[int] = set()
    each: BaseException | None = error
    while each and id(each) not in seen:
        seen.add(id(each))
        entries, entry = [], each.__traceback__
        while entry:
            entries.append(entry)
            entry = entry.tb_next
        for kept in reversed(entries):
            if not str(kept.tb_frame.f_globals.get("__name__")).startswith(("lit_stallwatch.", "wrapt.importer")):
                entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
        each.__traceback__ = entry
        each = each.__cause__ or each.__context__
    show(kind, error, error.__traceback__)
