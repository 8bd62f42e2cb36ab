"""Times every DataLoader that the loop fetches from as data wait, and profiles the slowest during each window.

It also looks for state in their datasets, which decides whether workers may be advised.
"""

import functools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils.data import get_worker_info

from lit_stallwatch._model.samples import DatasetStates, LoaderProfile
from lit_stallwatch._model.steps import OWN, Part
from lit_stallwatch._record.checksums import checksum_of_dataset
from lit_stallwatch._record.datasets.watch import MAX_DATASETS, DatasetWatch
from lit_stallwatch._record.device import length_of, tensors_in
from lit_stallwatch._record.machine import describe_machine
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._record.probe import AfterStep, LoopState, Probe, Stage
from lit_stallwatch._record.sampling.worker import Mailbox, mailboxes
from lit_stallwatch._record.source_search import find_calls
from lit_stallwatch._torch import loader_internals

_SETS_AFFINITY = ("sched_setaffinity", "cpu_affinity")
_MIN_SHARE_OF_STEPS = 0.5  # a loader that fewer steps fetch from is taken to serve an evaluation inside them
_WORKERS_NOT_SAMPLED = (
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
        self._window: tuple[str, int] | None = None  # the loop and first step of the one that is open
        self._steps = 0  # of that window, with its warm-up
        self._uses: dict[int, _Use] = defaultdict(_Use)  # by the id of the dataset
        self._profiles: dict[str, tuple[LoaderProfile, list[Mailbox]]] = {}  # each loop's latest
        self._loop: LoopState | None = None  # the latest to make a step
        self._region = stage.region(Part.DATA_WAIT)
        self._watches: dict[object, DatasetWatch] = {}  # by the id of the dataset, while that lasts
        self._looks_at_datasets = self._has_new_iterator = True  # so that a long epoch's later fetches cost nothing
        self._states: dict[str, DatasetStates] = {}  # each loop's latest
        stage.patches.around(*loader_internals.ITER, self._start_loader)
        stage.patches.wrap(*loader_internals.NEXT, self._timed_fetch)

    def step(self, loop: LoopState) -> None:
        self._loop = loop
        self._looks_at_datasets = self._has_new_iterator or not all(each.is_done for each in self._watches.values())
        window = (loop.entry.name, self.stage.window.first) if self.stage.window else None
        if window != self._window:
            self._end_window()
            self._window, self._steps = window, 0
        self._steps += 1

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        if then is AfterStep.GAP:
            self._end_window()

    def save(self) -> None:
        """A slow batch may be finished long after its window has closed, so the answers are read again and again."""
        for name, (profile, boxes) in list(self._profiles.items()):
            workers = [worker for mailbox in boxes for worker in mailbox.samples()]
            if sum(each.batches for each in workers) > sum(each.batches for each in profile.workers):
                workers = [replace(each, samples=self.stage.completed(each.samples)) for each in workers]
                self._profiles[name] = replace(profile, workers=workers), boxes
                self.stage.output.add(self._profiles[name][0])
        self._save_states()

    def close(self) -> None:
        self._end_window()

    def _start_loader(self, start: Callable[[Any], Any], loader: Any) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() != self.stage.thread:
            return start(loader)
        self._looks_at_datasets = self._has_new_iterator = True
        with self._region if self.stage.timer.is_past_fetch() else nullcontext():
            return start(loader)

    def _timed_fetch(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        thread, is_past_fetch = self.stage.thread, self.stage.timer.is_past_fetch

        @functools.wraps(fetch)
        def timed(iterator: Any) -> Any:
            if torch.compiler.is_compiling():
                return fetch(iterator)
            if threading.get_ident() != thread:  # a prefetcher's. Outside a trial, it may be that of another job
                return (
                    self._noted_fetch(fetch, iterator)
                    if overrides.is_trial and not get_worker_info()
                    else fetch(iterator)
                )
            is_noted = self._looks_at_datasets or self._window
            if not is_past_fetch():
                return self._noted_fetch(fetch, iterator) if is_noted else fetch(iterator)
            with self._region:
                return self._noted_fetch(fetch, iterator) if is_noted else fetch(iterator)

        return timed

    def _noted_fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        dataset, is_first = loader_internals.dataset_of(iterator), loader_internals.is_unused(iterator)
        watch, self._has_new_iterator = self._watches.get(id(dataset)), False
        if is_first or not watch:
            watch = self._watch_of(dataset)
        if is_due := watch and (watch.fetches + 1 == watch.due_fetch or (is_first and watch.wants_new_epoch)):
            self._as_own_time(watch.before_fetch, iterator)
        batch = self._fetch_in_window(fetch, iterator) if self._window else fetch(iterator)
        if watch:
            watch.count_fetch(self._loop)
            if is_due:
                self._as_own_time(watch.after_fetch, iterator, batch)
        return batch

    def _watch_of(self, dataset: Any) -> DatasetWatch | None:
        key = id(dataset)
        if key in self._watches and not self._watches[key].is_of(dataset):  # it has the id of one that has gone
            self._watches[object()] = self._watches.pop(key)
        if key not in self._watches and len(self._watches) < MAX_DATASETS:
            self._watches[key] = DatasetWatch(dataset, self.stage.sites, self.stage.thread)
        return self._watches.get(key)

    def _as_own_time(self, action: Callable[..., None], *args: Any) -> None:
        began = time.perf_counter()
        self.stage.safely(action, *args)
        if threading.get_ident() == self.stage.thread:
            self.stage.safely(self.stage.timer.add_pause, OWN, began, time.perf_counter())

    def _save_states(self) -> None:
        watches = list(self._watches.values())  # a prefetcher's thread may add to these
        for name in {name for watch in watches for name in list(watch.steps)}:
            most = max(watch.steps[name] for watch in watches)
            feeding = [watch for watch in watches if watch.steps[name] >= _MIN_SHARE_OF_STEPS * most]
            entry = DatasetStates(name, list(dict.fromkeys(state for watch in feeding for state in watch.states())))
            if entry != self._states.get(name):
                self._states[name] = entry
                self.stage.output.add(entry)

    def _fetch_in_window(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        use, began = self.stage.safely(self._note_use, iterator), time.monotonic()
        learns = use and not (use.followed or use.mailboxes or sys.getprofile())
        with self.stage.pipelines.learning() if learns else nullcontext():
            batch = fetch(iterator)
        if use:
            use.followed |= bool(learns)
            use.seconds += time.monotonic() - began
            if not use.facts:
                use.facts = self.stage.safely(_facts_of, iterator, batch, self.stage.output.ranks.world_size) or {}
        return batch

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
            self.stage.output.caveat(_WORKERS_NOT_SAMPLED)
        machine = describe_machine(*self.stage.output.count_ranks())
        profile = LoaderProfile(*window, machine=machine, per_step=use.fetches / self._steps, **use.facts)
        if machine.cores < machine.unpinned_cores:
            calls = (call for name in _SETS_AFFINITY for call in find_calls(name, self.stage.sites))
            lines = sorted((line for line, _ in calls), key=lambda at: (at.file, at.number))
            profile = replace(profile, affinity_lines=lines)
        self._profiles[profile.loop] = profile, use.mailboxes
        self.stage.output.add(profile)


def _facts_of(iterator: Any, batch: Any, ranks: int) -> dict[str, Any]:
    length = loader_internals.length_if_whole(iterator) if ranks > 1 else None
    loader, prefetch, sampler = loader_internals.settings_of(iterator)
    dense = [tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested]
    return {
        "loader": loader,
        "prefetch": prefetch,
        "batches": None if loader.iterable else length_of(sampler),
        "batch_bytes": sum(tensor.nbytes for tensor in dense),
        "tensor_rows": loader_internals.fetches_tensor_rows(iterator),
        "whole_dataset": checksum_of_dataset(loader_internals.dataset_of(iterator), length) if length else None,
    }
