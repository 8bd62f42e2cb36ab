"""A loader's stand-in, which behaves as the loader does, and cuts a plain loop into steps at its fetches."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.device import length_of
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.session import Session
from lit_stallwatch._record.signals import raise_soon

Batch = TypeVar("Batch")
_MOST_ZIPPED = 16  # loaders in one step
_AT_ONCE_S = 0.002  # an iterator that is dropped this soon after its first batch was made only to get that batch
_NEW_ITERATORS = (
    "A new iterator is made for each batch, as by next(iter(loader)). Starting it counts as data wait, and more "
    "workers would only make that longer: keep one iterator."
)
_INTERRUPTED = (
    "Another loop starts inside most steps of the {} loop, and ends them. What follows it is missing from the step "
    "time: leave the inner loader unwrapped."
)
_OTHER_THREAD = "Some batches were fetched on another thread than the loop began on. Those steps were not watched."


class PlainLoop:
    """What the iterators of one run share: which of them began the step under way."""

    def __init__(self, session: Session, begin_loop: Callable[[Any, str, int | None], LoopState | None]) -> None:
        self.session, self.begin_loop = session, begin_loop
        self.leader: object = None  # the key of the live iterator that began the step
        self.fetched: list[object] = []  # the keys of the iterators that have given it a batch, and their loaders' ids
        self.one_batch_iterators = 0  # in a row
        self.last_batch_at = 0.0  # of such an iterator
        self._interruptions = 0
        self.thread: threading.Thread | None = None
        self.is_over = self._met_other_thread = False

    def claim_thread(self) -> bool:
        """Whether this is the loop's thread. Timers and the profiler are that thread's alone."""
        current = threading.current_thread()
        if current is not self.thread and not (self.thread and (self.thread.is_alive() or self.leader)):
            self.thread = current
        self._met_other_thread |= current is not self.thread
        return current is self.thread

    def in_step_of(self, name: str) -> bool:
        stage = self.session.stage
        return bool(stage and stage.loop and stage.loop.entry.name == name)

    def joins_step(self, name: str, fetcher: object) -> bool:
        """Zipped loaders each give a step one batch. One that is asked again has no partner, and cuts steps itself."""
        if fetcher in self.fetched or len(self.fetched) >= 2 * _MOST_ZIPPED or not self.in_step_of(name):
            return False
        return self.leader is not None or time.perf_counter() - self.last_batch_at < _AT_ONCE_S

    def end_steps(self, *, one_batch: bool) -> None:
        """After `next(iter(loader))` the step's work is still to come, so it lasts until the next one begins."""
        session, self.leader = self.session, None
        self.one_batch_iterators = self.one_batch_iterators + 1 if one_batch else 0
        if not one_batch:
            session.gap()
        elif self.one_batch_iterators == 3:
            session.safely(self._note_new_iterators)

    def finish(self) -> bool:
        """Says whether the last step has had its end."""
        leader, self.leader, self.is_over = self.leader, None, True
        if self._met_other_thread and self.session.output:
            self.session.safely(self.session.output.caveat, _OTHER_THREAD, warn=True)
        return leader is None

    def note_interruption(self) -> None:
        """Of a step, by another loop. Validation now and then is ordinary."""
        stage, output = self.session.stage, self.session.output
        self._interruptions += 1
        if stage and stage.loop and output and self._interruptions > max(stage.loop.steps / 2, 2):
            output.caveat(_INTERRUPTED.format(stage.loop.entry.name))

    def _note_new_iterators(self) -> None:
        stage, output = self.session.stage, self.session.output
        if stage and stage.loop and output:
            output.caveat(_NEW_ITERATORS)
            if loader := stage.loop.entry.loader:
                stage.loop.entry = replace(stage.loop.entry, loader=replace(loader, restarts_each_step=True))
                output.add(stage.loop.entry)


class Batches(Generic[Batch]):
    """One pass over a loader. As a generator it would start the loader late, and end at the first bad sample."""

    def __init__(self, fetches: PlainLoop, loader: Iterable[Batch], name: str) -> None:
        self._fetches, self._loader, self._name, self._length = fetches, loader, name, length_of(loader)
        self._key = object()  # stands for this iterator, without keeping it alive
        self._loop: LoopState | None = None
        self._asked = 0
        self._step_has_begun = self._interrupted_a_step = False
        self._first_batch_at = 0.0
        session = fetches.session
        if not (session.stage and fetches.claim_thread()):
            self._batches = iter(loader)
            return
        if not fetches.joins_step(name, id(loader)):
            if fetches.one_batch_iterators > 1 and fetches.in_step_of(name):
                self._loop, self._step_has_begun = session.loops[name], True
                session.step(self._loop)  # starting the loader is part of each step's fetch
            else:
                self._interrupted_a_step = fetches.leader is not None and not fetches.in_step_of(name)
                if self._interrupted_a_step:
                    session.safely(fetches.note_interruption)
                session.gap()
        self._batches = self._timed_as_data_wait(iter, loader)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        fetches, index = self._fetches, self._asked
        if fetches.is_over or not fetches.claim_thread():
            return next(self._batches)
        self._asked += 1
        if fetches.leader is self._key:
            fetches.one_batch_iterators = 0
        elif not self._step_has_begun and fetches.joins_step(self._name, self._key if index else id(self._loader)):
            fetches.fetched += [self._key, id(self._loader)]
            batch: Batch = self._timed_as_data_wait(next, self._batches)
            fetches.last_batch_at = 0.0 if fetches.leader or index else time.perf_counter()
            return batch
        self._loop = self._loop or fetches.begin_loop(self._loader, self._name, self._length)
        if not (self._loop and fetches.session.stage):
            return next(self._batches)
        # Neither starting workers nor stopping them is part of a step.
        batch = self._begin_step(self._loop, between=index == self._length or self._loop.starts_workers)
        self._first_batch_at = 0.0 if index else time.perf_counter()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __del__(self) -> None:
        """The loop has been left, as by `break`."""
        fetches = self._fetches
        if fetches.leader is not self._key or threading.current_thread() is not fetches.thread:
            return
        at_once = time.perf_counter() - self._first_batch_at < _AT_ONCE_S and not self._interrupted_a_step
        fetches.last_batch_at = self._first_batch_at * at_once
        try:
            fetches.end_steps(one_batch=at_once)
        except BaseException as error:  # Ctrl-C while a window closes, which Python would drop here
            raise_soon(error)

    def _timed_as_data_wait(self, function: Callable[[Any], Any], argument: Any) -> Any:
        if not self._fetches.session.stage:
            return function(argument)
        with self._fetches.session.region(Part.DATA_WAIT):
            return function(argument)

    def _begin_step(self, loop: LoopState, *, between: bool) -> Batch:
        """With the next batch. One that is fetched `between` steps takes none of their time."""
        fetches, session = self._fetches, self._fetches.session
        fetches.leader, fetches.fetched = self._key, [self._key, id(self._loader)]
        if self._step_has_begun:
            self._step_has_begun = between = False
        elif between:
            session.gap(keep_window=loop.fresh)
            session.switch(Part.DATA_WAIT)
        else:
            session.step(loop)
        try:
            batch = next(self._batches)
        except BaseException:  # the loader's end, or its failure: there is no step
            fetches.leader, fetches.one_batch_iterators = None, 0
            if between:
                session.switch(Part.OTHER)
            session.gap(whole=False)
            raise
        if between:
            session.step(loop, slot=Part.FORWARD)
        else:
            session.switch(Part.FORWARD)
        if session.wants_batch:
            session.batch_ready(batch)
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
