"""Times every DataLoader that the loop fetches from as data wait, and profiles the slowest during each window.

It also looks for state in their datasets, which decides whether workers may be advised.
"""

import functools
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace

from lit_stallwatch._model.samples import DatasetStates, Line, LoaderProfile, Transform
from lit_stallwatch._model.steps import OWN, Part
from lit_stallwatch._record.datasets.watch import MAX_DATASETS, DatasetWatch
from lit_stallwatch._record.device import length_of, tensors_in
from lit_stallwatch._record.machine import describe_machine
from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.sampled_lines import completed
from lit_stallwatch._record.sampling.worker import Mailbox, mailboxes
from lit_stallwatch._record.signals import SignalErrorsKept
from lit_stallwatch._record.source_search import find_calls
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import Patches

_SETS_AFFINITY = ("sched_setaffinity", "cpu_affinity")
_FEEDS_THE_LOOP = 0.5  # of the steps. A choice: a loader that fewer steps fetch from serves an evaluation inside them
_UNREACHED = (
    "A DataLoader's workers could not be sampled, so its slow lines are not named. Workers are reached only if they "
    "start after StallWatch does: give watch.steps() the loader itself, not an iterator of it."
)


@dataclass(slots=True)
class _Use:
    """How one dataset's loaders were used during a window."""

    seconds: float = 0.0
    fetches: int = 0
    first_fetches: int = 0  # in a step, from an iterator that had given nothing yet
    followed: bool = False  # a sample has been followed, to learn its transforms
    mailboxes: list[Mailbox] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # fields of its `LoaderProfile`


class LoaderProbe(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._thread, self._patches = threading.get_ident(), Patches()
        self._window: tuple[str, int] | None = None  # the loop and first step of the one that is open
        self._steps = 0  # of that window, with its warm-up
        self._uses: dict[int, _Use] = defaultdict(_Use)  # by the id of the dataset
        self._profiles: dict[str, tuple[LoaderProfile, list[Mailbox]]] = {}  # each loop's latest
        self._transforms: dict[Transform, Line | None] = {}
        self._loop: LoopState | None = None  # the latest to make a step
        self._watches: dict[object, DatasetWatch] = {}  # by the id of the dataset, while that lasts
        self._datasets: dict[int, weakref.ref[Any]] = {}
        self._looks_at_datasets = self._has_new_iterator = True  # so that a long epoch's later fetches cost nothing
        self._states: dict[str, DatasetStates] = {}  # each loop's latest
        self._patches.wrap(*loader_internals.ITER, functools.partial(self._as_data_wait, noted=False))
        self._patches.wrap(*loader_internals.NEXT, functools.partial(self._as_data_wait, noted=True))

    def step(self, loop: LoopState) -> NextCall:
        self._loop = loop
        self._looks_at_datasets = self._has_new_iterator or not all(each.is_done for each in self._watches.values())
        window = (loop.entry.name, self.stage.window.first) if self.stage.window else None
        if window != self._window:
            self._end_window()
            self._window, self._steps = window, 0
        self._steps += 1
        return NextCall()

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        if then is AfterStep.GAP:
            self._end_window()

    def save(self) -> None:
        """A slow batch may be finished long after its window has closed, so the answers are read again and again."""
        for name, (profile, boxes) in list(self._profiles.items()):
            workers = [worker for mailbox in boxes for worker in mailbox.samples()]
            if sum(each.batches for each in workers) > sum(each.batches for each in profile.workers):
                sites, known = self.stage.sites, self._transforms
                workers = [replace(each, samples=completed(each.samples, sites, known)) for each in workers]
                self._profiles[name] = replace(profile, workers=workers), boxes
                self.stage.output.add(self._profiles[name][0])
        self._save_states()

    def close(self) -> None:
        self._patches.close()
        self._end_window()

    def after_fork(self) -> None:
        self._patches.close()

    def _as_data_wait(self, original: Callable[[Any], Any], *, noted: bool) -> Callable[[Any], Any]:
        timer, region = self.stage.timer, self.stage.region(Part.DATA_WAIT)

        @functools.wraps(original)
        def timed(loader: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
                return original(loader)
            if not noted:
                self._looks_at_datasets = self._has_new_iterator = True
            is_noted = noted and (self._looks_at_datasets or self._window)
            call = functools.partial(self._fetch, original) if is_noted else original
            if timer.running[0] is Part.DATA_WAIT or timer.in_gap:
                return call(loader)
            with region:
                return call(loader)

        return timed

    def _watch_of(self, dataset: Any) -> DatasetWatch | None:
        key = id(dataset)
        if key in self._datasets and self._datasets[key]() is not dataset:  # a new one has the id of one that has gone
            self._watches[object()] = self._watches.pop(key)
            del self._datasets[key]
        if key not in self._watches and len(self._watches) < MAX_DATASETS:
            self._watches[key] = DatasetWatch(self.stage.sites)
            with suppress(TypeError):  # a plain list or dictionary
                self._datasets[key] = weakref.ref(dataset)
        return self._watches.get(key)

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        watch, self._has_new_iterator = self._watch_of(loader_internals.dataset_of(iterator)), False
        if is_due := watch and watch.is_due(iterator):
            self._as_own_time(watch.before_fetch, iterator)
        batch = self._fetch_in_window(fetch, iterator) if self._window else fetch(iterator)
        if watch:
            watch.count_fetch(self._loop)
            if is_due:
                self._as_own_time(watch.after_fetch, iterator, batch)
        return batch

    def _as_own_time(self, action: Callable[..., None], *args: Any) -> None:
        began = time.perf_counter()
        self._guarded(action, *args)
        self._guarded(self.stage.timer.add_pause, OWN, began, time.perf_counter())

    def _save_states(self) -> None:
        for name in {name for watch in self._watches.values() for name in watch.steps}:
            most = max(watch.steps[name] for watch in self._watches.values())
            feeding = [watch for watch in self._watches.values() if watch.steps[name] >= _FEEDS_THE_LOOP * most]
            entry = DatasetStates(name, list(dict.fromkeys(state for watch in feeding for state in watch.states())))
            if entry != self._states.get(name):
                self._states[name] = entry
                self.stage.output.add(entry)

    def _fetch_in_window(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        use, began = self._guarded(self._note_use, iterator), time.monotonic()
        learns = use and not (use.followed or use.mailboxes or sys.getprofile())
        with self.stage.pipelines.learning() if learns else nullcontext():
            batch = fetch(iterator)
        if use:
            use.followed |= bool(learns)
            use.seconds += time.monotonic() - began
            if not use.facts:
                use.facts = self._guarded(_facts_of, iterator, batch) or {}
        return batch

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            with SignalErrorsKept():
                return action(*args)
        except Exception as error:
            self.stage.fail(error)

    def _note_use(self, iterator: Any) -> _Use:
        use = self._uses[id(loader_internals.dataset_of(iterator))]
        use.fetches += 1
        use.first_fetches += loader_internals.is_unused(iterator) and not self.stage.timer.in_gap
        if (mailbox := mailboxes.get(iterator)) and mailbox not in use.mailboxes:
            use.mailboxes.append(mailbox)
            mailbox.ask_for_samples(wanted=True)
        return use

    def _end_window(self) -> None:
        window, uses, self._window, self._uses = self._window, list(self._uses.values()), None, defaultdict(_Use)
        for mailbox in (mailbox for use in uses for mailbox in use.mailboxes):
            mailbox.ask_for_samples(wanted=False)
        use = max((use for use in uses if use.facts), key=lambda use: use.seconds, default=None)
        if not (window and use):
            return
        if use.first_fetches == use.fetches > 1 and use.facts["batches"] != 1:
            use.facts["loader"] = replace(use.facts["loader"], restarts_each_step=True)
        if use.facts["loader"].workers and not use.mailboxes:
            self.stage.output.caveat(_UNREACHED)
        machine = describe_machine(*self.stage.output.count_ranks())
        profile = LoaderProfile(*window, machine=machine, per_step=use.fetches / self._steps, **use.facts)
        if machine.cores < machine.unpinned_cores:
            calls = (call for name in _SETS_AFFINITY for call in find_calls(name, self.stage.sites))
            profile = replace(
                profile, affinity_lines=sorted((line for line, _ in calls), key=lambda at: (at.file, at.number))
            )
        self._profiles[profile.loop] = profile, use.mailboxes
        self.stage.output.add(profile)


def _facts_of(iterator: Any, batch: Any) -> dict[str, Any]:
    loader, prefetch, sampler = loader_internals.settings_of(iterator)
    dense = [tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested]
    return {
        "loader": loader,
        "prefetch": prefetch,
        "batches": None if loader.iterable else length_of(sampler),
        "batch_bytes": sum(tensor.nbytes for tensor in dense),
        "tensor_rows": loader_internals.fetches_tensor_rows(iterator),
    }
