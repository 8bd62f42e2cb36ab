"""Gives a live trial its batches: from a copy of the training's loader with other settings, or ready-made."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lit_stallwatch._record.device import shapes_in, tensors_in
from lit_stallwatch._script.trial.feeding import Feed, feeding
from lit_stallwatch._script.trial.record import READY_BATCHES
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import lasting
from lit_stallwatch._torch.tensors import is_plain

_Keywords = tuple[tuple[str, bool | int], ...]
_MOST_LOADERS = 2  # whose workers are kept: two forms take turns
_SMALL_TENSOR = 2**14  # elements, which are copied in a few microseconds


class _Feeder:
    def __init__(self) -> None:
        self._loaders: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by their iterators
        self._seen: dict[Feed | None, Any] = {}  # the loaders that have given batches, until the training's is known
        self._training: Any = None
        self._running: dict[_Keywords, Iterator[Any]] = {}  # the latest last
        self._ready: dict[bool, list[Any]] = {}  # by whether a fix has pinned them
        self._batches: Iterator[Any] | None = None
        self._own = threading.local()

    def start(self) -> None:
        lasting.around(*loader_internals.NEW_ITERATOR, self._note_iterator)
        lasting.around(*loader_internals.NEXT, self._next)

    def forget_fetches(self) -> None:
        self._seen.clear()
        self._training = self._batches = None
        self._running, self._ready = {}, {}

    def feed(self, keywords: dict[str, bool | int], *, is_ready: bool) -> None:
        """Ready batches start again from the first, so that two forms get the same ones."""
        if self._training is None:
            self._training = self._seen.get(feeding.training)
        if self._training is not None:
            self._batches = (self._ready_batches if is_ready else self._fresh_batches)(tuple(sorted(keywords.items())))

    def _ready_batches(self, keywords: _Keywords) -> Iterator[Any]:
        is_pinned = bool(dict(keywords).get("pin_memory"))
        if is_pinned not in self._ready:
            self._ready[is_pinned] = list(itertools.islice(self._loader_with(keywords), READY_BATCHES))
        yield from map(_copy_of, itertools.cycle(self._ready[is_pinned]))

    def _fresh_batches(self, keywords: _Keywords) -> Iterator[Any]:
        """One of another shape is waited for, and then replaced: a new shape can cost more than all else."""
        batches, workers = self._loader_with(keywords), dict(keywords).get("num_workers", self._training.num_workers)
        ready = self._ready_batches(keywords)
        first = next(ready)
        for _ in range(workers * (self._training.prefetch_factor or loader_internals.USUAL_PREFETCH)):
            next(batches)  # made while the workers were idle, so it would flatter them
        for usual in itertools.chain([first], ready):
            batch = next(batches)
            yield batch if shapes_in(batch) == shapes_in(usual) else usual

    def _loader_with(self, keywords: _Keywords) -> Iterator[Any]:
        batches = self._running.pop(keywords, None) or loader_internals.endless_batches(self._training, dict(keywords))
        self._running = dict([*self._running.items(), (keywords, batches)][-_MOST_LOADERS:])
        return batches

    def _note_iterator(self, make: Callable[[Any], Any], loader: Any) -> Any:
        iterator = make(loader)
        self._loaders[iterator] = loader
        return iterator

    def _next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if getattr(self._own, "is_fetching", False) or (loader := self._loaders.get(iterator)) is None:
            return fetch(iterator)
        if self._batches is None:
            self._seen[Feed.of(iterator)] = loader
        self._own.is_fetching = True  # a dataset may use a loader, as we do
        try:
            if self._batches is None or loader.dataset is not self._training.dataset or not torch.is_grad_enabled():
                return fetch(iterator)
            loader_internals.count_a_batch(iterator)
            return next(self._batches)
        finally:
            self._own.is_fetching = False


def _copy_of(batch: Any) -> Any:
    """The script may take a batch apart, move what it holds, or shift its labels in place. What is large is shared."""
    parts = {id(each): each for each in tensors_in(batch)}
    for key, tensor in parts.items():
        if tensor.numel() <= _SMALL_TENSOR and tensor.is_cpu and is_plain(tensor):
            parts[key] = tensor.clone().pin_memory() if tensor.is_pinned() else tensor.clone()
    return copy.deepcopy(batch, parts)


feeder = _Feeder()
