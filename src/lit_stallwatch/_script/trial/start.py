"""Gets a trial's process ready, before the script's first line. It imports neither torch nor NumPy."""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from lit_stallwatch._config import Options
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial import edited_source, training_end
from lit_stallwatch._script.trial.configs import configs
from lit_stallwatch._script.trial.imports import Imports
from lit_stallwatch._script.trial.record import MUST_WAIT, Check, Plan
from lit_stallwatch._script.trial.rehearsal import rehearsal
from lit_stallwatch._torch.patches import patch, when_imported

parsers: list[argparse.ArgumentParser] = []  # that the script has read its arguments with


def start_trial(request: Request) -> None:
    plan = msgspec.convert(request.trial, Plan)
    overrides.options = Options(**request.options)
    overrides.choose_probes = partial(_choose_probes, request, plan)
    overrides.times_parts = plan.checks or plan.times_parts
    overrides.is_trial = True
    edited_source.install(request)
    training_end.start(request)
    patch("argparse:ArgumentParser.parse_known_args", _note_parser)
    patch("jsonargparse:ArgumentParser.parse_args", _note_parser)  # LightningCLI's
    if plan.notes_imports:
        Imports(request).start()
    if plan.checks:
        configs.start(request)
    if plan.rehearsal:
        rehearsal.start(request, hurries=plan.rehearsal.hurries)
    # A script that sets no seed must still give the same results twice. One that does sets it after this.
    random.seed(0)
    when_imported("numpy.random", lambda module: module.seed(0))
    when_imported("torch", partial(_on_torch, request, plan))


def _note_parser(parse: Callable[..., Any], parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
    parsers.append(parser)
    return parse(parser, *args, **kwargs)


def _on_torch(request: Request, plan: Plan, torch: Any) -> None:
    from lit_stallwatch._script.trial.epochs import epochs
    from lit_stallwatch._script.trial.feeder import feeder
    from lit_stallwatch._script.trial.feeding import feeding
    from lit_stallwatch._script.trial.gate import gate
    from lit_stallwatch._script.trial.learning import learning
    from lit_stallwatch._script.trial.loaders import loaders
    from lit_stallwatch._script.trial.makers import makers
    from lit_stallwatch._script.trial.randomness import randomness
    from lit_stallwatch._script.trial.timed_batches import timed_batches
    from lit_stallwatch._script.trial.training import training

    torch.manual_seed(0)
    feeding.start()
    if plan.is_live:
        feeder.start()
        training.start()
    if check := plan.check or (plan.rehearsal and Check(kept_batches=0)):
        randomness.start(other_start=check.other_start, other_draws=check.other_draws)
        epochs.start(check.kept_batches)
    if plan.is_timed:
        timed_batches.start(plan, request.steps)
    if plan.checks:
        loaders.start()
        makers.start()
        training.start()
    if plan.check and request.aside:
        learning.start(plan.check, request.aside)
    if request.is_marked(MUST_WAIT):  # last, so that none of the others times the wait
        gate.start(request)


def _choose_probes(request: Request, plan: Plan, usual: list[Any]) -> list[Any]:
    """It is called as a stage starts, by when the script has imported torch."""
    from lit_stallwatch._record.probes.pauses import PauseTimer
    from lit_stallwatch._record.probes.saves import SaveTimer
    from lit_stallwatch._record.probes.spikes import SpikeSampler
    from lit_stallwatch._record.probes.syncs.probe import SyncCounter
    from lit_stallwatch._script.steps.counter import StepCounter
    from lit_stallwatch._script.trial.recorder import Recorder
    from lit_stallwatch._script.trial.rehearser import Rehearser
    from lit_stallwatch._script.trial.switcher import Switcher
    from lit_stallwatch._script.trial.timed_batches import ShapeWatcher

    if plan.check or not plan.checks:  # the others would add to the time, and their findings aren't wanted
        usual = [PauseTimer, SaveTimer]
    elif not plan.diagnoses:  # no finding is wanted, and these slow the steps that they look at
        usual = [probe for probe in usual if probe not in (SyncCounter, SpikeSampler)]
    probes = [*usual, partial(StepCounter, request=request)]
    if plan.is_timed:
        probes.append(ShapeWatcher)
    if plan.rehearsal:
        probes.append(partial(Rehearser, request=request, plan=plan.rehearsal))
    probes.append(partial(Recorder, request=request, plan=plan, parsers=parsers))
    if plan.is_live:
        probes.append(partial(Switcher, request=request))
    return probes
