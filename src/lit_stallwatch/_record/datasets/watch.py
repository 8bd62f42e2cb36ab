"""Looks at a loader's dataset around a few of its fetches, and notes what changes."""

import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from lit_stallwatch._garbage import collector_paused
from lit_stallwatch._model.samples import Line, State
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.datasets.contents import Kind
from lit_stallwatch._record.datasets.fresh_workers import obstacles_to_starting
from lit_stallwatch._record.datasets.reach import Reach, look
from lit_stallwatch._record.datasets.state_finder import Observations, StateFinder
from lit_stallwatch._record.device import tensors_in
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._record.schedule import NEVER
from lit_stallwatch._record.signals import SignalErrorsKept, suppress_own
from lit_stallwatch._record.source_search import users_files
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import Patches

_DUE_FETCHES = (1, 2, 8, 32, 128, 512, 2048)  # ever more seldom, so that a long run pays nothing for them
_MAX_EPOCHS = 4  # the source shows what the loop changes later than that
_MAX_LOOKING_S = 0.2  # for one dataset, once the first two fetches have had their looks
MAX_DATASETS = 16

# Each iterator's `worker_init_fn`, and for a dataset's first iterator, the names of the files that were open.
_starts = WeakIdKeyDictionary()


def note_starts(patches: Patches, sites: CallSites) -> None:
    """Notes what each loader begins with, until `patches` is closed. Its first fetches may come before any probe."""
    datasets: set[int] = set()

    def make_and_note(make_iterator: Callable[[Any], Any], loader: Any) -> Any:
        iterator = make_iterator(loader)
        with suppress_own(Exception):  # the probe then takes every open file to have been open from the start
            open_files = None
            if id(loader.dataset) not in datasets and len(datasets) < MAX_DATASETS:
                datasets.add(id(loader.dataset))
                with SignalErrorsKept():
                    open_files = _open_files(look(loader_internals.parts_of(iterator), sites.is_users))
            _starts[iterator] = loader.worker_init_fn, open_files
        return iterator

    patches.around(*loader_internals.NEW_ITERATOR, make_and_note)


class DatasetWatch:
    """It doesn't keep the dataset alive. Call `before_fetch` and `after_fetch` around each fetch that is due."""

    def __init__(self, dataset: Any, sites: CallSites, loop_thread: int) -> None:
        self.steps: Counter[str] = Counter()  # that have fetched from it, by loop
        self.fetches, self.due_fetch = 0, 1
        self._sites, self._loop_thread = sites, loop_thread
        self._dataset = weakref.ref(dataset) if type(dataset).__weakrefoffset__ else None  # not for a plain list
        self._seen: Observations | None = None
        self._epochs, self._latest_step = 0, -1
        self._looked_after = 0  # the number of fetches at the latest look
        self._spent_s, self._written_before = 0.0, 0
        self._states: tuple[object, list[State]] = None, []
        self._against_starting: list[State] = []

    @property
    def is_done(self) -> bool:
        """No fetch is due but the first of an epoch."""
        return self.due_fetch == NEVER

    @property
    def wants_new_epoch(self) -> bool:
        return self._epochs < _MAX_EPOCHS and self._spent_s < _MAX_LOOKING_S

    def is_of(self, dataset: Any) -> bool:
        return self._dataset is None or self._dataset() is dataset

    def before_fetch(self, iterator: Any) -> None:
        is_new_epoch, has_workers = loader_internals.is_unused(iterator), loader_internals.has_workers(iterator)
        self._epochs += is_new_epoch
        if seen := self._seen:
            changed, has_fetched = self._changes(seen, iterator), self.fetches > self._looked_after
            if has_fetched and not has_workers:
                seen.at_some_time |= changed
            elif has_fetched or is_new_epoch:
                seen.between_epochs |= changed
            else:
                seen.in_steps |= changed
            if has_workers:
                seen.open_at_first |= _open_files(seen.latest)
        else:
            seen = self._seen = self._first_look(iterator)
        seen.is_beside_the_loop = threading.get_ident() != self._loop_thread
        lines = stack_of(self._loop_thread) if seen.is_beside_the_loop else _lines_of(sys._getframe())
        seen.stack = self._sites.users_lines(lines)
        if not (self.fetches or has_workers):
            self._against_starting = [*obstacles_to_starting(loader_internals.parts_of(iterator), seen.stack)]
        self._written_before = _bytes_written() or 0

    def count_fetch(self, loop: LoopState | None) -> None:
        self.fetches += 1
        if loop and loop.steps != self._latest_step:
            self.steps[loop.entry.name] += 1
            self._latest_step = loop.steps

    def after_fetch(self, iterator: Any, batch: Any) -> None:
        if (seen := self._seen) and not loader_internals.has_workers(iterator):
            if (written := _bytes_written()) is not None:
                seen.has_written = seen.has_written or written > self._written_before
            seen.gives_device_tensors |= not all(tensor.is_cpu for tensor in tensors_in(batch))
            seen.in_fetches.update(self._changes(seen, iterator))
        self._looked_after = self.fetches
        # The next fetch's look shows what the step in between has changed.
        later = (each + step for each in _DUE_FETCHES for step in (0, 1) if each + step > self.fetches)
        self.due_fetch = next(later, NEVER) if self.fetches < 2 or self._spent_s < _MAX_LOOKING_S else NEVER

    def states(self) -> list[State]:
        if not (seen := self._seen):
            return []
        changed = (seen.in_fetches, seen.in_steps, seen.between_epochs, seen.at_some_time)
        variables = seen.latest.variables.values()
        kinds = {(each.name, *each.contents.kinds) for each in variables}
        memos = [each.contents.items.bit_length() for each in variables if Kind.MEMO in each.contents.kinds]
        if (key := (list(map(set, changed)), kinds, memos, seen.has_written)) != self._states[0]:
            with collector_paused():
                found = StateFinder(seen, users_files(self._sites)).states() + self._against_starting
                self._states = key, list(map(self._completed, found))
        return self._states[1]

    def _first_look(self, iterator: Any) -> Observations:
        reach, dataset = self._look(iterator), loader_internals.dataset_of(iterator)
        init, open_files = _starts.get(iterator, (None, None))
        of_init = look({"worker_init_fn": init, "dataset": dataset}, self._sites.is_users, entries=())
        is_stream = IterableDataset in type(dataset).__mro__
        return Observations(reach, of_init, is_stream, _open_files(reach) if open_files is None else open_files)

    def _changes(self, seen: Observations, iterator: Any) -> set[str]:
        """Since the latest look, which this one replaces."""
        before, seen.latest = seen.latest, self._look(iterator)
        changed = set()
        for key, now in seen.latest.variables.items():
            if earlier := before.variables.get(key):
                if earlier.contents.checksum != now.contents.checksum:
                    changed.add(now.name)
                if earlier.contents.items < now.contents.items:
                    seen.grown.add(now.name)
            elif key[0] in before.owner_ids and Kind.OWNER not in now.contents.kinds and now.name in before.names:
                changed.add(now.name)
        return changed

    def _look(self, iterator: Any) -> Reach:
        began = time.thread_time()
        reach = look(loader_internals.parts_of(iterator), self._sites.is_users)
        self._spent_s += time.thread_time() - began
        return reach

    def _completed(self, state: State) -> State:
        line, made_at = (each and self._sites.complete(each) for each in (state.line, state.made_at))
        return State(state.kind, state.name, line, made_at)


def _lines_of(innermost: FrameType) -> Iterator[Line]:
    for frame, number in traceback.walk_stack(innermost):
        yield Line(frame.f_code.co_filename, number, frame.f_code.co_name, str(frame.f_globals.get("__name__")))


def _open_files(reach: Reach) -> set[str]:
    return {each.name for each in reach.variables.values() if Kind.FILE in each.contents.kinds}


def _bytes_written() -> int | None:
    """By this thread, to any file. Only Linux tells."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/thread-self/io").read_text().partition("wchar:")[2].split()[0])
    return None
