"""A loader's stand-in, which behaves as the loader does, and cuts a plain loop into steps at its fetches."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.device import length_of
from lit_stallwatch._record.plain_loop import PlainLoop
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.signals import raise_soon

Batch = TypeVar("Batch")


class Batches(Generic[Batch]):
    """One pass over a loader. As a generator it would start the loader late, and end at the first bad sample."""

    def __init__(self, run: PlainLoop, loader: Iterable[Batch], name: str) -> None:
        self._run, self._loader, self._name, self._length = run, loader, name, length_of(loader)
        self._key = object()  # stands for this iterator, without keeping it alive
        self._loop: LoopState | None = None
        self._asked = 0
        self._step_has_begun = self._interrupted_a_step = False
        self._first_batch_at = 0.0
        if not run.is_over:
            run.session.safely(run.session.prepare)
        if not (run.driver.stage and run.claim_thread()):
            self._batches = iter(loader)
            return
        if not run.joins_step(name, id(loader)):
            if run.one_batch_iterators > 1 and run.in_step_of(name):
                self._loop, self._step_has_begun = run.driver.loops[name], True
                run.driver.step(self._loop)  # starting the loader is part of each step's fetch
            else:
                self._interrupted_a_step = run.leader is not None and not run.in_step_of(name)
                if self._interrupted_a_step:
                    run.note_interruption()
                run.driver.gap()
        self._batches = self._timed_as_data_wait(iter, loader)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        run, index = self._run, self._asked
        if run.is_over or not run.claim_thread():
            return next(self._batches)
        self._asked += 1
        if run.leader is self._key:
            run.one_batch_iterators = 0
        elif not self._step_has_begun and run.joins_step(self._name, self._key if index else id(self._loader)):
            run.fetched += [self._key, id(self._loader)]
            batch: Batch = self._timed_as_data_wait(next, self._batches)
            run.last_batch_at = 0.0 if run.leader or index else time.perf_counter()
            return batch
        self._loop = self._loop or run.enter_loop(self._name, self._loader, "watcher", begins_epoch=True)
        if not (self._loop and run.driver.stage):
            return next(self._batches)
        batch = self._begin_step(self._loop, last=index == self._length)
        self._first_batch_at = 0.0 if index else time.perf_counter()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __del__(self) -> None:
        """The loop has been left, as by `break`."""
        run = self._run
        if run.leader is not self._key or threading.current_thread() is not run.thread:
            return
        at_once = run.is_at_once(self._first_batch_at) and not self._interrupted_a_step
        run.last_batch_at = self._first_batch_at if at_once else 0.0
        try:
            run.end_steps(one_batch=at_once)
        except BaseException as error:  # Ctrl-C while a window closes, which Python would drop here
            raise_soon(error)

    def _timed_as_data_wait(self, function: Callable[[Any], Any], argument: Any) -> Any:
        with self._run.driver.region(Part.DATA_WAIT):
            return function(argument)

    def _begin_step(self, loop: LoopState, *, last: bool) -> Batch:
        """Fetches the next batch, and begins a step with it. The `last` fetch is expected to find none."""
        run, driver, begun, self._step_has_begun = self._run, self._run.driver, self._step_has_begun, False
        run.leader, run.fetched = self._key, [self._key, id(self._loader)]
        put_off = not begun and driver.begin_fetch(loop, last=last)
        try:
            batch = next(self._batches)
        except BaseException:  # the loader's end, or its failure: there is no step
            run.leader, run.one_batch_iterators = None, 0
            driver.end_fetch(loop, None, put_off=put_off)
            raise
        run.end_fetch(self._name, batch, put_off=put_off)
        return batch


class _SizedBatches(Batches[Batch]):
    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]


class _Steps(Generic[Batch]):
    _loader: Any
    _name: str
    _current_run: Callable[[], PlainLoop]

    def __init__(self, loader: Any, name: str, current_run: Callable[[], PlainLoop]) -> None:
        vars(self).update(_loader=loader, _name=name, _current_run=current_run)

    def __iter__(self) -> Iterator[Batch]:
        batches: Batches[Batch] = Batches(self._current_run(), self._loader, self._name)
        if hasattr(batches._batches, "__len__"):
            batches.__class__ = _SizedBatches
        return batches

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class _SizedSteps(_Steps[Batch]):
    def __len__(self) -> int:
        return len(self._loader)


def stand_in_for(loader: Iterable[Batch], name: str, current_run: Callable[[], PlainLoop]) -> Iterable[Batch]:
    kind = _Steps if length_of(loader) is None else _SizedSteps
    return kind(loader, name, current_run)
