"""`Watcher`, for plain PyTorch and Fabric loops."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice
from typing import Any, Generic, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_stallwatch._capture.device import describe_loader, device_in_use, length_of
from lit_stallwatch._capture.schedule import Plan
from lit_stallwatch._config import MIN_SAVING, Folder, Options, Ranks, require, switched_off
from lit_stallwatch._live.session import Session
from lit_stallwatch._live.state import LoopState
from lit_stallwatch._model.steps import PART_KEYS, Part
from lit_stallwatch._report.report import Report

Batch = TypeVar("Batch")
_UNMARKED = (Part.TRANSFER.key, Part.CALLBACKS.key, Part.LOGGING.key, Part.CHECKPOINT.key)
_TOO_FEW_TO_FIT = 4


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
        self._session = Session(self._options)
        self._ended = False
        self._thread = 0
        self._first = 0  # what the latest loop's count of steps was during its first batch
        self._running: list[LoopState] = []  # a loop inside another's step comes after it

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._session.stop(whole=not self._running, hurried=error is not None)  # a step that is still open has no end
        self._ended = True
        self._running.clear()

    def steps(self, loader: Iterable[Batch], loop: str = "train") -> Iterable[Batch]:
        """`loader`, with each batch timed as a step of `loop`: "train", "validate", "test" or "predict"."""
        names = ("train", "validate", "test", "predict")
        require("loop", loop, loop in names, "one of " + ", ".join(map(repr, names)))
        require("loader", loader, hasattr(loader, "__iter__") or hasattr(loader, "__getitem__"), "an iterable")
        kind = _Steps if length_of(loader) is None else _SizedSteps
        return kind(loader, functools.partial(self._iterate, loader, loop))

    def part(self, name: str) -> AbstractContextManager[Any]:
        """Marks a part of the step, such as "logging". Any other name is timed under "callbacks", by that name."""
        if torch.compiler.is_compiling():
            return nullcontext()
        require("name", name, isinstance(name, str) and name != "", "the name of a part")
        if not self._session.stage or threading.get_ident() != self._thread:
            return nullcontext()
        known = name in PART_KEYS
        return self._session.region(Part[name.upper()] if known else Part.CALLBACKS, None if known else name)

    def report(self) -> Report:
        """What has been found so far. It waits for the analysis."""
        return self._session.report()

    def _iterate(self, loader: Iterable[Batch], name: str) -> Iterator[Batch]:
        if self._ended:
            self._session, self._ended = Session(self._options), False
        session, length = self._session, length_of(loader)
        if (
            session.stage
            and self._running
            and (self._running[-1].entry.name, self._running[-1].steps) == (name, self._first)
        ):
            yield from _timed(
                iter(loader), session.region(Part.DATA_WAIT)
            )  # zipped with the loader that cuts the steps
            return
        loop = None if switched_off() else session.safely(self._begin, loader, name, length)
        if not loop or not session.stage:
            yield from loader
            return
        self._running.append(loop)
        self._first = loop.steps + 1
        starting, whole = session.region(Part.DATA_WAIT), True
        try:
            with starting:
                batches = iter(loader)
            for index in count():
                # Neither starting workers nor stopping them is part of a step.
                between = (index == 0 and loop.starts_workers) or index == length
                if between:
                    session.gap(keep_window=index == 0)
                    starting.__enter__()
                else:
                    session.step(loop)
                whole = False
                try:
                    batch = next(batches)
                except StopIteration:
                    if between:
                        starting.__exit__()
                    return
                whole = True
                if between:
                    session.step(loop, slot=Part.FORWARD)
                else:
                    self._session.switch(Part.FORWARD)
                if session.wants_batch:
                    session.batch_ready(batch)
                yield batch
                del batch  # the loop's own variable decides how long it lives
        finally:
            if loop in self._running:
                self._running.remove(loop)
                if session.stage and session.stage.loop in (loop, None):
                    session.gap(whole=whole)

    def _begin(self, loader: Any, name: str, length: int | None) -> LoopState | None:
        session = self._session
        if not session.output:
            self._attach()
        session.gap()

        def plan(done: int) -> Plan:
            if length is None or (done == 0 and length < _TOO_FEW_TO_FIT):
                return Plan()
            return Plan(interruption=done + length) if done else Plan(end=length)  # there may be no second epoch

        return session.loop(name, plan, loader=describe_loader([loader]), unmarked=_UNMARKED)

    def _attach(self) -> None:
        session, device = self._session, torch.device(self._device or device_in_use())
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        timer = session.start(os.fspath(self._options.dirpath or "stallwatch"), device, every=self._every).timer
        session.sites.adopt_caller()
        self._thread = threading.get_ident()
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
        return not torch.compiler.is_compiling() and bool(self._running) and threading.get_ident() == self._thread

    def _before_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self._session.switch(Part.OPTIMIZER)

    def _after_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self._session.switch(Part.OTHER)


def _timed(batches: Iterator[Batch], fetching: AbstractContextManager[Any]) -> Iterator[Batch]:
    while True:
        with fetching:
            batch = list(islice(batches, 1))
        if not batch:
            return
        yield batch.pop()


class _Steps(Generic[Batch]):
    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Batch]]) -> None:
        self._loader, self._iterate = loader, iterate

    def __iter__(self) -> Iterator[Batch]:
        return self._iterate()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)


class _SizedSteps(_Steps[Batch]):
    def __len__(self) -> int:
        return len(self._loader)


def _is_device(value: Any) -> bool:
    try:
        torch.device(value)
    except (RuntimeError, TypeError):
        return False
    return True
