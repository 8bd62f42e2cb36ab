"""Turns a script's process into a trial, before its first line."""

import argparse
import random
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from lit_stallwatch._config import Options
from lit_stallwatch._run.request import Request
from lit_stallwatch._tune.inside import overlay, trackers

parsers: list[argparse.ArgumentParser] = []  # that the script has read its arguments with


def start_trial(request: Request) -> None:
    overlay.install(request)
    trackers.switch_off(request.scratch)
    _note_parsers()
    # A script that sets no seed must still give the same results twice. One that does sets it after this.
    random.seed(0)
    register_post_import_hook(lambda module: module.seed(0), "numpy.random")
    register_post_import_hook(partial(_on_torch, request), "torch")
    register_post_import_hook(partial(_on_session, request), "lit_stallwatch._record.session")


def _note_parsers() -> None:
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parsers.append(parser)
        return parse(parser, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign,assignment]


def _on_torch(request: Request, torch: Any) -> None:
    from lit_stallwatch._tune.inside.loaders import loaders
    from lit_stallwatch._tune.inside.training import training

    torch.manual_seed(0)
    plan = request.trial or {}
    if plan["checks"]:
        loaders.start()
        training.start()
    if plan["other_dropout"]:
        # The weights are drawn by the time that an optimizer is made, so only dropout and the like come out otherwise.
        init = torch.optim.Optimizer.__init__
        torch.optim.Optimizer.__init__ = lambda *args, **kwargs: (init(*args, **kwargs), torch.manual_seed(1))[0]


def _on_session(request: Request, module: ModuleType) -> None:
    """A script's own callback runs with the trial's options too."""
    from lit_stallwatch._record.probes import PROBES
    from lit_stallwatch._record.probes.pauses import PauseTimer
    from lit_stallwatch._record.probes.saves import SaveTimer
    from lit_stallwatch._record.probes.spikes import SpikeSampler
    from lit_stallwatch._record.probes.syncs.probe import SyncCounter
    from lit_stallwatch._record.timer import WholeStepTimer
    from lit_stallwatch._run.step_counter import StepCounter
    from lit_stallwatch._tune.inside.recorder import Recorder

    if not (request.trial or {})["checks"]:  # only the time is wanted, so all that would add to it is left out
        PROBES[:] = [PauseTimer, SaveTimer, partial(StepCounter, request=request)]  # type: ignore[list-item]
        module.StepTimer = WholeStepTimer  # type: ignore[attr-defined]
    elif not request.options["active"]:  # no finding is wanted, and these slow the steps that they look at
        PROBES[:] = [probe for probe in PROBES if probe not in (SyncCounter, SpikeSampler)]
    PROBES.append(partial(Recorder, request=request, parsers=parsers))  # type: ignore[arg-type]
    module.Reporter.occasion = lambda *_: None  # an analysis during the run would take a core from it
    init = module.Session.__init__
    module.Session.__init__ = lambda session, _: init(session, Options(**request.options))
