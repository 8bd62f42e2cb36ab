"""Notes what a trial's DataLoaders give, and makes that independent of their settings.

A loader's workers change which random numbers go where, and so would hide any real change in the training. So the
first batches are drawn and made with random streams of their own, seeded by their place in the run.
"""

import pickle
import random
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.script_layout import Caller
from lit_stallwatch._record.device import describe_loader, tensors_in
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._script.trial.callers import callers_with, classes_of
from lit_stallwatch._torch import loader_internals

_MOST_VALUES = 256  # of each tensor. A choice: enough to notice a change, and it takes microseconds


@contextmanager
def _own_random_numbers(*seed_from: object) -> Iterator[None]:
    seed, states = zlib.crc32(repr(seed_from).encode()), (random.getstate(), np.random.get_state())
    state = torch.get_rng_state()
    # A dataset's `torch.manual_seed` seeds the GPU's dropout too, but only while there are no workers.
    gpu_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(state)
        if gpu_state is not None:
            torch.cuda.set_rng_state(gpu_state)


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _MOST_VALUES + 1].double().cpu()


def is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized)


class MadeLoader(NamedTuple):
    loader_id: int
    dataset_id: int
    stack: list[Line]
    given_workers: int | None
    callers: list[Caller]
    dataset_classes: list[str]


class _Loaders:
    """Datasets are numbered in the order of their first pass."""

    def __init__(self) -> None:
        self.indices: dict[str, list[int]] = defaultdict(list)
        self.batches: dict[int, list[float]] = defaultdict(list)
        self.fetches: Counter[int] = Counter()
        self.prefetched: dict[int, int] = {}  # the batches that workers may make ahead
        self.settings: dict[int, str] = {}
        self._numbers: dict[int, int] = {}  # by the dataset's id
        self._datasets: list[Any] = []  # kept, so that no id is used twice
        self._passes: Counter[int] = Counter()
        self._made: Counter[int] = Counter()  # batches, by the dataset's id
        self._made_at: list[MadeLoader] = []
        self._latest: dict[int, int] = {}  # the id of each dataset's latest loader

    def start(self, seeded_batches: int) -> None:
        self.seeded_batches = seeded_batches
        for (owner, name), around in (
            ((DataLoader, "__init__"), self._make_loader),
            (loader_internals.ITER, self._begin_pass),
            (loader_internals.NEXT_INDICES, self._draw),
            (loader_internals.NEXT, self._next),
        ):
            setattr(owner, name, _wrapped(getattr(owner, name), around))
        loader_internals.wrap_fetch(self._make_batch)

    def made_for(self, number: int) -> list[MadeLoader]:
        """The loader in use comes first, and then others with its dataset: Accelerate makes a loader again."""
        dataset = id(self._datasets[number])
        made = [each for each in self._made_at if each.dataset_id == dataset]
        return sorted(made, key=lambda each: each.loader_id != self._latest[dataset])

    def made_beside(self, made: MadeLoader) -> list[bool]:
        """For each loader that was made at the same line, whether it is this one."""
        return [each is made for each in self._made_at if each.stack == made.stack]

    def _make_loader(self, init: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        workers = int(loader.num_workers) if "num_workers" in kwargs else None
        stack, dataset = stack_of(threading.get_ident()), loader.dataset
        self._made_at.append(
            MadeLoader(id(loader), id(dataset), stack, workers, callers_with(dataset), classes_of(dataset))
        )

    def _begin_pass(self, start: Callable[[Any], Any], loader: Any) -> Any:
        if id(loader.dataset) not in self._numbers:
            self._numbers[id(loader.dataset)] = len(self._datasets)
            self._datasets.append(loader.dataset)
        number, self._latest[id(loader.dataset)] = self._numbers[id(loader.dataset)], id(loader)
        self._passes[number] += 1
        self.settings[number] = repr(describe_loader([loader]))
        self.prefetched[number] = loader.num_workers * (loader.prefetch_factor or 0)
        with _own_random_numbers("start", number, self._passes[number]):
            return start(loader)

    def _draw(self, draw: Callable[[Any], Any], iterator: Any) -> Any:
        if (number := self._numbers.get(id(loader_internals.dataset_of(iterator)))) is None:
            return draw(iterator)
        drawn = self.indices[name := f"{number}.{self._passes[number]}"]
        # A later pass needs it only for its first batch, with which a shuffle is drawn.
        is_seeded = len(drawn) < (self.seeded_batches if self._passes[number] == 1 else 1)
        with _own_random_numbers(name, len(drawn)) if is_seeded else nullcontext():
            indices = draw(iterator)
        drawn.append(_checksum(indices))
        return indices

    def _make_batch(self, make: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        self._made[id(fetcher.dataset)] += 1
        with _own_random_numbers(indices) if self._made[id(fetcher.dataset)] <= self.seeded_batches else nullcontext():
            return make(fetcher, indices)

    def _next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        batch = fetch(iterator)
        if (number := self._numbers.get(id(loader_internals.dataset_of(iterator)))) is not None:
            self.fetches[number] += 1
            if self.fetches[number] <= self.seeded_batches:
                tensors = [each for each in tensors_in(batch) if is_plain(each) and each.is_cpu]
                self.batches[number].append(float(sum(sample_of(each).nan_to_num().sum() for each in tensors)))
        return batch


def _checksum(indices: Any) -> int:
    """The text of a thousand numbers takes 0.3 ms to write, which would show in a short step."""
    are_numbers = type(indices) is list and set(map(type, indices)) == {int}
    return zlib.crc32(pickle.dumps(indices) if are_numbers else repr(indices).encode())


def _wrapped(method: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))


loaders = _Loaders()
