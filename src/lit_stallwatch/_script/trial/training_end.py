"""Ends a trial where its training ends, in whatever way, so that the code which follows never runs."""

import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from lit_stallwatch._script import ending
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial import record
from lit_stallwatch._torch.patches import Original, patch

# They call a Trainer's hooks for the end of training. tests/judge/test_trial_endings.py notices a change.
LAST_HOOKS = (
    "lightning.pytorch.loops.fit_loop:_FitLoop.on_run_end",
    "pytorch_lightning.loops.fit_loop:_FitLoop.on_run_end",
    "transformers.trainer_callback:CallbackHandler.on_train_end",
)
on_normal_end: list[Callable[[], None]] = []


class UntilTrainingEnds:
    """Is put around the script's loop, or around its call of a Trainer."""

    request: ClassVar[Request]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _end_trial(self.request, None if isinstance(error, SystemExit) and not error.code else error)


def start(request: Request) -> None:
    def before_last_hooks(call_hooks: Original, *args: Any, **kwargs: Any) -> Any:
        _end_trial(request, None)
        return call_hooks(*args, **kwargs)

    UntilTrainingEnds.request = request
    for name in LAST_HOOKS:
        patch(name, before_last_hooks)


def note_error(request: Request, error: BaseException) -> None:
    request.mark(record.ERROR, f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": "))


def _end_trial(request: Request, error: BaseException | None) -> None:
    """Before the first step it was not the training that ended, but a look at the data or a search for a rate."""
    if not request.is_marked(ending.STEPPED):
        return
    from lit_stallwatch._record.session import stop_all

    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    try:
        if error:
            note_error(request, error)
            ending.show_without_our_frames(sys.__excepthook__, type(error), error, error.__traceback__)
        for notify in () if error else on_normal_end:
            notify()
        stop_all(whole=False)
    finally:
        ending.cut_short(request, 0 if error else rank)  # after an error, the first rank may never get here
