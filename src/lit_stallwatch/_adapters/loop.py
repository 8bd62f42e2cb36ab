"""`Watcher`, for plain PyTorch and Fabric loops."""

import functools
import os
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_stallwatch._config import MIN_SAVING, Folder, Options, Ranks, require, switched_off
from lit_stallwatch._model.steps import PART_KEYS, Part
from lit_stallwatch._record.batches import Batch, PlainLoop, stand_in_for
from lit_stallwatch._record.device import describe_loader, device_in_use
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.probes.profiler.schedule import LoopPlan
from lit_stallwatch._record.session import Session
from lit_stallwatch._report.report import Report

_UNMARKED = (Part.TRANSFER.key, Part.CALLBACKS.key, Part.LOGGING.key, Part.CHECKPOINT.key)
_TOO_FEW_TO_FIT = 4
_LONGEST_CYCLE, _UPDATES_TO_TELL = 64, 20  # of gradient accumulation


class Watcher:
    """Finds the lines that stall a loop of your own, and what fixing each would save.

        with Watcher(dirpath="runs/a") as watch:
            for batch in watch.steps(loader):
                ...

    The options are those of `StallWatch`, and `dirpath` is `stallwatch/` by default. Two are its own:
    `log_every_n_steps`, the steps that each TensorBoard point averages, and `device`, for where the device
    that holds the job's tensors is not the one to time.
    """

    def __init__(
        self,
        *,
        wait: int = 15,
        warmup: int = 2,
        active: int = 5,
        repeat: int = 1,
        dirpath: Folder = None,
        min_saving: float = MIN_SAVING,
        trace_ranks: Ranks = (0,),
        simulate_gpu: bool = False,
        log_every_n_steps: int = 50,
        device: torch.device | str | None = None,
    ) -> None:
        self._options = Options(wait, warmup, active, repeat, dirpath, min_saving, trace_ranks, simulate_gpu)
        every = log_every_n_steps
        require("log_every_n_steps", every, type(every) is int and every > 0, "a whole number, 1 or more")
        require("device", device, device is None or _is_device(device), 'a device, such as "cuda:1", or None')
        self._every, self._device = every, device
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one that comes with a copied model, has the options and nothing that was measured."""
        return {name: getattr(self, name) for name in ("_options", "_every", "_device")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def _reset(self) -> None:
        self._session = Session(self._options)
        self._fetches = PlainLoop(self._session, self._begin_loop)
        self._accumulation = _Accumulation()

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        whole = self._fetches.finish()
        if error:
            self._session.note_exception(error)
        self._session.stop(whole=whole, hurried=error is not None)

    def steps(self, loader: Iterable[Batch], loop: str = "train") -> Iterable[Batch]:
        """`loader`, with each batch timed as a step of `loop`: "train", "validate", "test" or "predict"."""
        names = ("train", "validate", "test", "predict")
        require("loop", loop, loop in names, "one of " + ", ".join(map(repr, names)))
        require("loader", loader, hasattr(loader, "__iter__") or hasattr(loader, "__getitem__"), "an iterable")
        return stand_in_for(loader, loop, self._current_run)

    def part(self, name: str) -> AbstractContextManager[Any]:
        """Marks a part of the step, such as "logging". Any other name is timed under "callbacks", by that name."""
        if torch.compiler.is_compiling():
            return nullcontext()
        require("name", name, isinstance(name, str) and name != "", "the name of a part")
        if not self._session.stage or threading.current_thread() is not self._fetches.thread:
            return nullcontext()
        known = name in PART_KEYS
        return self._session.region(Part[name.upper()] if known else Part.CALLBACKS, None if known else name)

    def report(self) -> Report:
        """What has been found so far. It waits for the analysis."""
        return self._session.report()

    def _current_run(self) -> PlainLoop:
        if self._fetches.is_over:
            self._reset()
        return self._fetches

    def _begin_loop(self, loader: Any, name: str, length: int | None) -> LoopState | None:
        return None if switched_off() else self._session.safely(self._begin, loader, name, length)

    def _begin(self, loader: Any, name: str, length: int | None) -> LoopState | None:
        session = self._session
        if not session.output:
            self._attach()
        session.gap()
        cycle = self._accumulation.cycle if name == "train" else 1

        def plan(done: int) -> LoopPlan:
            if length is None or (done == 0 and length < _TOO_FEW_TO_FIT):
                return LoopPlan(cycle=cycle)
            # There may be no second epoch.
            return LoopPlan(interruption=done + length, cycle=cycle) if done else LoopPlan(end=length, cycle=cycle)

        return session.loop(name, plan, loader=describe_loader([loader]), unmarked=_UNMARKED)

    def _attach(self) -> None:
        session, device = self._session, torch.device(self._device or device_in_use())
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        timer = session.start(os.fspath(self._options.dirpath or "stallwatch"), device, every=self._every).timer
        session.sites.adopt_caller()
        backward, in_backward = torch.autograd.backward, session.region(Part.BACKWARD)

        @functools.wraps(backward)
        def timed_backward(*args: Any, **kwargs: Any) -> Any:
            if not self._in_step():
                return backward(*args, **kwargs)
            timer.recast(Part.OTHER, Part.FORWARD)  # whatever leads up to a backward pass is a forward pass
            try:
                with in_backward:
                    return backward(*args, **kwargs)
            finally:
                timer.recast(Part.FORWARD, Part.OTHER)

        session.patches.set(torch.autograd, "backward", timed_backward)
        session.patches.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)
        session.patches.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)

    def _in_step(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        stage = self._session.stage
        return bool(stage and stage.loop) and threading.current_thread() is self._fetches.thread

    def _before_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self._session.switch(Part.OPTIMIZER)

    def _after_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self._session.switch(Part.OTHER)
            if self._accumulation.updates < _UPDATES_TO_TELL and self._fetches.in_step_of("train"):
                self._accumulation.note_update(self._session.loops["train"])


class _Accumulation:
    """Learns how many batches go into one optimizer step, so that a window can hold whole cycles."""

    def __init__(self) -> None:
        self.cycle, self.updates = 1, 0
        self._updated_at = 0
        self._gaps: Counter[int] = Counter()

    def note_update(self, loop: LoopState) -> None:
        gap, self._updated_at = loop.steps - self._updated_at, loop.steps
        if not gap:
            return  # a second optimizer
        self.updates += 1
        if gap <= _LONGEST_CYCLE:
            self._gaps[gap] += 1
            self.cycle = self._gaps.most_common(1)[0][0]
        loop.plan, loop.wake_at = replace(loop.plan, cycle=self.cycle), 0
        if self.updates == 1 and gap > 1 and loop.schedule.began_before(loop.steps):
            loop.schedule.request("the one before began before the first optimizer step")


def _is_device(value: Any) -> bool:
    try:
        torch.device(value)
    except (RuntimeError, TypeError):
        return False
    return True
