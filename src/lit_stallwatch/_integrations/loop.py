"""`Watcher`, for plain PyTorch and Fabric loops."""

import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, count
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
_END: Any = object()
_TOO_FEW_TO_FIT = 4
_MOST_ZIPPED = 16  # loaders in one step
_AT_ONCE_S = 0.002  # an iterator that is dropped this soon after its first batch was made only to get that batch
_LONGEST_CYCLE, _UPDATES_TO_TELL = 64, 20  # of gradient accumulation
_NEW_ITERATORS = (
    "A new iterator is made for each batch, as by next(iter(loader)). Starting it counts as data wait, and more "
    "workers would only make that longer: keep one iterator."
)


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
        self._ended = False
        self._thread = 0
        self._cutter: object = None  # the live iterator that began the step under way
        self._fetched: list[object] = []  # the iterators that have given that step a batch, and their loaders' ids
        self._one_batch_iterators = 0  # in a row
        self._accumulation = _Accumulation()

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._ended, cutter, self._cutter = True, self._cutter, None
        self._session.stop(whole=cutter is None, hurried=error is not None)  # a step that is still open has no end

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
            self._reset()
        session, length, me = self._session, length_of(loader), object()
        goes_on = self._one_batch_iterators > 1 and self._step_is_of(name)
        joins = self._joins_step(name, id(loader))
        loop = session.loops.get(name) if goes_on else None
        if not (joins or goes_on or switched_off()):
            loop = session.safely(self._begin, loader, name, length)
        if not (joins or loop) or not session.stage:
            yield from chain(loader)  # so that a `break` doesn't close the user's own generator
            return
        fetching, whole, given_at = session.region(Part.DATA_WAIT), True, 0.0
        try:
            if goes_on:
                batches: Iterator[Batch] = chain.from_iterable([loader])  # it starts the loader within the step's fetch
            else:
                with fetching:
                    batches = iter(loader)
            for index in count():
                if session is not self._session:  # the run that it began in is over
                    yield from chain(batches)
                    return
                if index and not joins and self._cutter is me:
                    self._one_batch_iterators = 0
                elif index:
                    joins = self._joins_step(name, me)
                if joins:
                    self._fetched += [me, id(loader)]
                    with fetching:
                        batch = next(batches, _END)
                else:
                    loop = loop or session.safely(self._begin, loader, name, length)
                    self._cutter, self._fetched, whole = me, [me, id(loader)], False
                    # Neither starting workers nor stopping them is part of a step.
                    batch = self._fetch(loop, batches, between=index == length or bool(loop and loop.starts_workers))
                    whole = batch is not _END
                if batch is _END:
                    return
                given_at = 0.0 if index else time.perf_counter()
                yield batch
                del batch  # the loop's own variable decides how long it lives
        finally:
            if self._cutter is me:
                self._cutter = None
                self._end_steps(session, whole=whole, one_batch=time.perf_counter() - given_at < _AT_ONCE_S)

    def _fetch(self, loop: LoopState | None, batches: Iterator[Any], *, between: bool) -> Any:
        """Starts a step with the next batch. One that is fetched `between` steps takes none of their time."""
        session = self._session
        if between:
            session.gap(keep_window=bool(loop and loop.fresh))
            session.switch(Part.DATA_WAIT)
        else:
            session.step(loop)
        batch = next(batches, _END)
        if batch is _END:
            if between:
                session.switch(Part.OTHER)
        elif between:
            session.step(loop, slot=Part.FORWARD)
        else:
            session.switch(Part.FORWARD)
        if session.wants_batch and batch is not _END:
            session.batch_ready(batch)
        return batch

    def _step_is_of(self, name: str) -> bool:
        stage = self._session.stage
        return bool(stage and stage.loop and stage.loop.entry.name == name)

    def _joins_step(self, name: str, fetcher: object) -> bool:
        """Zipped loaders each give a step one batch. One that is asked again has no partner, and cuts steps itself."""
        has_room = len(self._fetched) < 2 * _MOST_ZIPPED
        return self._cutter is not None and self._step_is_of(name) and fetcher not in self._fetched and has_room

    def _end_steps(self, session: Session, *, whole: bool, one_batch: bool) -> None:
        """After `next(iter(loader))` the step's work is still to come, so it lasts until the next one begins."""
        self._one_batch_iterators = self._one_batch_iterators + 1 if one_batch and whole else 0
        if not self._one_batch_iterators:
            session.gap(whole=whole)
        elif self._one_batch_iterators > 2 and session.stage and session.output:
            session.safely(session.output.caveat, _NEW_ITERATORS)

    def _begin(self, loader: Any, name: str, length: int | None) -> LoopState | None:
        session = self._session
        if not session.output:
            self._attach()
        session.gap()
        cycle = self._accumulation.cycle if name == "train" else 1

        def plan(done: int) -> Plan:
            if length is None or (done == 0 and length < _TOO_FEW_TO_FIT):
                return Plan(cycle=cycle)
            # There may be no second epoch.
            return Plan(interruption=done + length, cycle=cycle) if done else Plan(end=length, cycle=cycle)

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
        if torch.compiler.is_compiling():
            return False
        stage = self._session.stage
        return bool(stage and stage.loop) and threading.get_ident() == self._thread

    def _before_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self._session.switch(Part.OPTIMIZER)

    def _after_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self._session.switch(Part.OTHER)
            if self._accumulation.updates < _UPDATES_TO_TELL and self._step_is_of("train"):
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
