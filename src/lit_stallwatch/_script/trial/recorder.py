"""The probe of a trial: it notes where things are in the source, ends the trial, and writes its record."""

import argparse
import os
import sys
import threading
import time
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from lit_stallwatch._fixes import FIXES
from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.script_layout import Flag, Layout, Place
from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._record.source_search import users_files
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.steps.counter import stop_script
from lit_stallwatch._script.trial import record
from lit_stallwatch._script.trial.configs import configs
from lit_stallwatch._script.trial.feeding import LOOKING_STEPS, feeding
from lit_stallwatch._script.trial.footprint import footprint_on, peak_memory_bytes
from lit_stallwatch._script.trial.gate import gate
from lit_stallwatch._script.trial.imports import module_files
from lit_stallwatch._script.trial.learning import learning
from lit_stallwatch._script.trial.length import training_length, validation_steps
from lit_stallwatch._script.trial.loaders import loaders
from lit_stallwatch._script.trial.makers import makers
from lit_stallwatch._script.trial.models import TRAINERS, Models
from lit_stallwatch._script.trial.record import Behaviour, Length, Plan, TrialRecord
from lit_stallwatch._script.trial.rehearsal import rehearsal
from lit_stallwatch._script.trial.timed_batches import timed_batches
from lit_stallwatch._script.trial.training import training
from lit_stallwatch._store.folder import whole_file
from lit_stallwatch._torch import torch_internals

_MODEL_STEP = 2  # the first that is sure to be seen from its start
_FEWEST_STEPS = 24  # for a window, and some steps on each side of it


class Recorder(Probe):
    def __init__(self, stage: Stage, request: Request, plan: Plan, parsers: list[argparse.ArgumentParser]) -> None:
        super().__init__(stage)
        self._request, self._parsers, self._plan = request, parsers, plan
        self._loop: LoopState | None = None
        self._layout, self._models = Layout(), Models(stage.sites)
        self._began_s, self._warm_up_steps = 0.0, 0
        self._length: Length | None = None
        self._has_validated = False
        self._is_closed = False
        feeding.forget()

    def step(self, loop: LoopState) -> NextCall:
        feeding.begin_step(loop.steps if loop.entry.name == "train" else None)
        if loop.entry.name != "train":
            if self._length and not (self._has_validated or loop.entry.framework):
                self._has_validated = True
                self._length = replace(self._length, validation_steps=validation_steps(loop, self.stage.sites))
            return NextCall()
        self._loop = loop
        if loop.steps == _MODEL_STEP:
            self._began_s = time.monotonic()
            gate.open()
            self._models.watch()
        if self._is_warming_up(loop):
            self._began_s, self._warm_up_steps = time.monotonic(), loop.steps
            return NextCall(loop.steps + 1, slows=True)
        may_warm_up_again = self._plan.is_timed and timed_batches.wants_batch(loop.steps)
        is_wanted = loop.steps < LOOKING_STEPS or self._plan.until_update or self._plan.check or may_warm_up_again
        return NextCall(loop.steps + 1) if is_wanted else NextCall()

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        self._models.stop()
        if not self._layout.models and (models := self._models.largest_first()):
            rehearsal.model, self._layout.models = models[0][0], [model for _, model in models]
        if not (loop := self._loop) or self._is_closed:
            return
        self._length = self._length or training_length(loop, self.stage.sites)
        if not self._layout.loop:
            self._layout.loop = self._place_of_loop(stack_of(threading.get_ident()), loop.entry.framework)
        if whole and self._is_over(loop):
            self._loop = None
            self._write(loop)
            stop_script(self.stage, self._request)

    def save(self) -> None:
        if self._loop:
            self._write(self._loop)

    def close(self) -> None:
        self._is_closed = True
        self._models.stop()

    def _is_warming_up(self, loop: LoopState) -> bool:
        """As graphs are, which would count in a short run for far more than in a real one."""
        if not ((self._plan.is_timed or self._plan.diagnoses) and any(fix.is_warming_up() for fix in FIXES)):
            return False
        timed_batches.preparing.append(loop.steps - 1)
        return loop.steps < record.MOST_WARM_UP_STEPS and not timed_batches.vary

    def _place_of_loop(self, stack: list[Line], framework: str | None) -> Place | None:
        """Code of the user's that a Trainer calls is inside its loop."""
        in_trainer = [depth for depth, line in enumerate(stack) if framework and line.package in TRAINERS]
        lines = self._users_lines(stack[max(in_trainer, default=0) :])
        line = next((each for each in reversed(lines) if each.loop_line), next(iter(lines), None))
        return _place(line) if line else None

    def _is_over(self, loop: LoopState) -> bool:
        if self._plan.check:
            is_alone = self.stage.output.ranks.world_size == 1
            return learning.has_enough(time.monotonic() - self._began_s if is_alone and self._began_s else None)
        if self._plan.until_update and training.optimizers:
            return True
        enough_s = self._plan.enough_s  # ranks would not agree on the time
        is_timed = (
            enough_s and loop.steps >= self._warm_up_steps + _FEWEST_STEPS and self.stage.output.ranks.world_size == 1
        )
        is_timed = is_timed and not timed_batches.needs_more(loop.steps)
        return bool(is_timed and time.monotonic() - self._began_s > (enough_s or 0))

    def _users_lines(self, stack: list[Line]) -> list[Line]:
        sites = self.stage.sites
        lines = [line for line in stack if sites.is_users(line.module, line.file) and Path(line.file).is_file()]
        return list(map(sites.complete, lines))

    def _write(self, loop: LoopState) -> None:
        if self.stage.output.rank:
            return
        layout = self._layout
        layout.files = list(map(os.path.realpath, users_files(self.stage.sites)))
        layout.argv = list(map(str, sys.argv))
        layout.backward = next(map(_place, self._users_lines(training.backward_stack)), None)
        layout.configs = configs.read()
        layout.optimizers = list(map(makers.describe, training.optimizers))
        layout.trainers = makers.trainers.get(loop.entry.framework, [])
        if feed := feeding.training:
            loaders.describe(feed.dataset, layout)
        layout.prefetched = max((loaders.prefetched.get(each.dataset, 0) for each in feeding.feeds), default=0)
        layout.flags = {
            action.dest: _flag(names, action)
            for parser in self._parsers
            for action in reversed(parser._actions)
            if (names := _names_that_set(action))
        }
        has_ended = self._loop is not None and loop.steps < (self._request.steps or 0)
        device = self.stage.device
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        length = self._length or Length()
        if length.planned_steps and loop.steps > length.planned_steps:  # its loops were misread
            length = replace(length, planned_steps=None)
        is_alone = self._request.in_root and self.stage.output.ranks.world_size == 1
        found = TrialRecord(
            self.stage.output.location,
            loop.entry.framework,
            has_bfloat16,
            learning.read(has_ended=has_ended, length=length) if self._plan.check else Behaviour(),
            layout,
            training.read_losses(),
            training.has_optimizer,
            bool(training.optimizers),
            self._speed_settings(),
            rehearsal.checkpoint,
            length=length,
            shapes=timed_batches.shapes,
            epoch_start_ms=timed_batches.epoch_start_ms,
            peak_memory_bytes=peak_memory_bytes(device),
            footprint=footprint_on(device, self.stage.output.ranks.world_size),
            module_files=module_files() if self._plan.notes_imports and is_alone else {},
        )
        with whole_file(Path(self._request.scratch, record.FILE)) as file:
            file.write(msgspec.msgpack.encode(found))

    def _speed_settings(self) -> dict[str, str]:
        """By the words for each."""
        groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
        modules = list(rehearsal.model.modules()) if rehearsal.model is not None else []
        found = {
            "the optimizer's `fused`": {bool(group.get("fused")) for group in groups},
            "the weights' layout": {weight.is_contiguous() for each in modules[:1] for weight in each.parameters()},
            "what is compiled": {torch_internals.is_compiled(module) for module in modules},
            "the loader's settings": {loaders.settings.get(each.dataset, "") for each in feeding.feeds[:1]},
        }
        return {what: repr(sorted(values)) for what, values in found.items() if values}


def _flag(names: list[str], action: argparse.Action) -> Flag:
    choices = list(map(str, action.choices)) if isinstance(action.choices, list | tuple | set) else None
    return Flag(names, action.nargs != 0, action.type not in (int, float, bool), choices)


def _names_that_set(action: argparse.Action) -> list[str]:
    """Without those that turn the value off."""
    return [] if action.const is False else [name for name in action.option_strings if not name.startswith("--no-")]


def _place(line: Line) -> Place:
    return os.path.realpath(line.file), line.number
