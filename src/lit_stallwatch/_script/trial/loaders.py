"""Notes where a trial's DataLoaders are made, their settings, and how many batches they give."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.script_layout import Caller
from lit_stallwatch._record.device import describe_loader
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._script.trial.callers import callers_with, classes_of
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import lasting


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
        self.fetches: Counter[int] = Counter()
        self.prefetched: dict[int, int] = {}  # the batches that workers may make ahead
        self.settings: dict[int, str] = {}
        self._numbers: dict[int, int] = {}  # by the dataset's id
        self._datasets: list[Any] = []  # kept, so that no id is used twice
        self._made_at: list[MadeLoader] = []
        self._latest: dict[int, int] = {}  # the id of each dataset's latest loader

    def start(self) -> None:
        lasting.around(DataLoader, "__init__", self._make_loader)
        lasting.around(*loader_internals.ITER, self._begin_pass)
        lasting.around(*loader_internals.NEXT, self._next)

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
        self.settings[number] = repr(describe_loader([loader]))
        self.prefetched[number] = loader.num_workers * (loader.prefetch_factor or 0)
        return start(loader)

    def _next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        batch = fetch(iterator)
        if (number := self._numbers.get(id(loader_internals.dataset_of(iterator)))) is not None:
            self.fetches[number] += 1
        return batch


loaders = _Loaders()
