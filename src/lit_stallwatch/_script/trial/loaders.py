"""Notes where a trial's DataLoaders are made, and their settings."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.script_layout import Caller, Layout
from lit_stallwatch._record.device import describe_loader
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._script.trial.callers import callers_with, classes_of
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import lasting

_SETTINGS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


class MadeLoader(NamedTuple):
    loader_id: int
    dataset_id: int
    stack: list[Line]
    settings: dict[str, Any]
    given_keywords: list[str]
    callers: list[Caller]
    dataset_classes: list[str]


class _Loaders:
    """Its dictionaries go by the id of a dataset."""

    def __init__(self) -> None:
        self.prefetched: dict[int, int] = {}  # the batches that workers may make ahead
        self.settings: dict[int, str] = {}
        self._datasets: dict[int, Any] = {}  # kept, so that no id is used twice
        self._made_at: list[MadeLoader] = []
        self._latest: dict[int, int] = {}  # the id of each dataset's latest loader

    def start(self) -> None:
        lasting.around(DataLoader, "__init__", self._make_loader)
        lasting.around(*loader_internals.ITER, self._begin_pass)

    def describe(self, dataset: int, layout: Layout) -> None:
        """Fills in how that dataset's loader was made. The one in use comes first: Accelerate makes a loader again."""
        made = [each for each in self._made_at if each.dataset_id == dataset]
        if not (made := sorted(made, key=lambda each: each.loader_id != self._latest.get(dataset))):
            return
        layout.loader_callers = [each.callers for each in made if each.callers]
        layout.loaders = [callers[0].place for callers in layout.loader_callers]
        layout.made_beside = [each is made[0] for each in self._made_at if each.stack == made[0].stack]
        layout.dataset_classes, layout.loader_settings = made[0].dataset_classes, made[0].settings
        layout.given_keywords = min(made, key=self._made_at.index).given_keywords
        layout.other_loaders = {}
        for other in (each for each in self._made_at if each.dataset_classes != layout.dataset_classes):
            if all(line.package != "transformers" for line in other.stack):  # its Trainer has one setting for all
                layout.other_loaders.setdefault(other.dataset_classes[0], []).append(repr(other.settings))

    def _make_loader(self, init: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        stack, dataset = stack_of(threading.get_ident()), loader.dataset
        settings = {name: _plain(getattr(loader, name)) for name in _SETTINGS}
        given, callers = [name for name in _SETTINGS if name in kwargs], callers_with(dataset, loader)
        self._made_at.append(MadeLoader(id(loader), id(dataset), stack, settings, given, callers, classes_of(dataset)))

    def _begin_pass(self, start: Callable[[Any], Any], loader: Any) -> Any:
        dataset = id(loader.dataset)
        self._datasets[dataset], self._latest[dataset] = loader.dataset, id(loader)
        self.settings[dataset] = repr(describe_loader([loader]))
        self.prefetched[dataset] = loader.num_workers * (loader.prefetch_factor or 0)
        return start(loader)


def _plain(setting: Any) -> bool | int | None:
    """A script may give NumPy's numbers, or a string for a truth value."""
    return setting if setting is None else bool(setting) if isinstance(setting, bool | str) else int(setting)


loaders = _Loaders()
