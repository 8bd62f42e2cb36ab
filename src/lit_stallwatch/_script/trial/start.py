"""Gets a trial's process ready, before the script's first line. It imports neither torch nor NumPy."""

import argparse
import random
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import msgspec
from wrapt import register_post_import_hook

from lit_stallwatch._config import Options
from lit_stallwatch._script.contain import stand_ins
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial import edited_source, training_end
from lit_stallwatch._script.trial.record import Plan
from lit_stallwatch._script.trial.rehearsal import rehearsal

parsers: list[argparse.ArgumentParser] = []  # that the script has read its arguments with


def start_trial(request: Request) -> None:
    plan = msgspec.convert(request.trial, Plan)
    edited_source.install(request)
    training_end.start(request)
    stand_ins.replace("argparse:ArgumentParser.parse_known_args", _note_parser)
    if plan.rehearsal:
        rehearsal.start(request, hurries=plan.rehearsal.hurries)
    # A script that sets no seed must still give the same results twice. One that does sets it after this.
    random.seed(0)
    register_post_import_hook(lambda module: module.seed(0), "numpy.random")
    register_post_import_hook(partial(_on_torch, plan), "torch")
    register_post_import_hook(partial(_on_session, request, plan), "lit_stallwatch._record.session")


def _note_parser(parse: Callable[..., Any], parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
    parsers.append(parser)
    return parse(parser, *args, **kwargs)


def _on_torch(plan: Plan, torch: Any) -> None:
    from lit_stallwatch._script.trial.loaders import loaders
    from lit_stallwatch._script.trial.training import training

    torch.manual_seed(0)
    if plan.checks:
        loaders.start(plan.seeded_batches)
        training.start()
    if plan.other_dropout:
        # The weights are drawn by the time that an optimizer is made, so only dropout and the like come out otherwise.
        init = torch.optim.Optimizer.__init__
        torch.optim.Optimizer.__init__ = lambda *args, **kwargs: (init(*args, **kwargs), torch.manual_seed(1))[0]


def _on_session(request: Request, plan: Plan, module: ModuleType) -> None:
    """A script's own callback runs with the trial's options too."""
    from lit_stallwatch._record.probes import PROBES
    from lit_stallwatch._record.probes.pauses import PauseTimer
    from lit_stallwatch._record.probes.saves import SaveTimer
    from lit_stallwatch._record.probes.spikes import SpikeSampler
    from lit_stallwatch._record.probes.syncs.probe import SyncCounter
    from lit_stallwatch._record.timer import WholeStepTimer
    from lit_stallwatch._script.step_counter import StepCounter
    from lit_stallwatch._script.trial.recorder import Recorder
    from lit_stallwatch._script.trial.rehearser import Rehearser

    if not plan.checks:  # only the time is wanted, so all that would add to it is left out
        PROBES[:] = [PauseTimer, SaveTimer, partial(StepCounter, request=request)]  # type: ignore[list-item]
        module.StepTimer = WholeStepTimer  # type: ignore[attr-defined]
    elif not plan.diagnoses:  # no finding is wanted, and these slow the steps that they look at
        PROBES[:] = [probe for probe in PROBES if probe not in (SyncCounter, SpikeSampler)]
    if plan.rehearsal:
        PROBES.append(partial(Rehearser, request=request, plan=plan.rehearsal))  # type: ignore[arg-type]
    PROBES.append(partial(Recorder, request=request, plan=plan, parsers=parsers))  # type: ignore[arg-type]
    module.Reporter.occasion = lambda *_: None  # an analysis during the run would take a core from it
    init = module.Session.__init__
    module.Session.__init__ = lambda session, _: init(session, Options(**request.options))
