"""Seeds each batch by its place, and shortens long epochs to their first batches and their last.

A later epoch begins with the first one's batches again, so that it shows whether they are augmented anew.
"""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lit_stallwatch._record.device import tensors_in
from lit_stallwatch._script.trial.randomness import checksum, randomness
from lit_stallwatch._script.trial.record import Epoch
from lit_stallwatch._script.trial.training import is_plain_and_real, training
from lit_stallwatch._torch import lightning_internals, loader_internals
from lit_stallwatch._torch.patches import lasting

_Function = Callable[..., Any]
_KEPT_STEPS, _REPEATED_BATCHES = 4, 2  # at the start of an epoch
_MOST_LISTED_SAMPLES = 20_000_000  # a sampler may be as good as endless


class _Seeded(NamedTuple):
    """It goes to a worker in place of the indices."""

    indices: Any
    place: tuple[int, int]


@dataclass
class _Pass:
    number: int  # of the epochs before it
    batches: list[Any] | None  # the indices of each, unless they can't be listed
    epoch: Epoch
    repeated: Epoch | None = None  # whose first batches it begins with
    drawn: int = 0
    given: int = 0
    backwards: int | None = None  # as it gave its first batch
    is_trained_on: bool = False


class _Epochs:
    def __init__(self) -> None:
        self.trained: list[Epoch] = []
        self.steps = 0  # that the training has made
        self.kept_batches: int | None = 0  # as in `Check`
        self._passes = WeakIdKeyDictionary()  # by the loader's iterator
        self._first_cut: dict[int, _Pass] = {}  # by the id of its dataset
        self._latest: _Pass | None = None  # that has given the loop a batch
        self._gave_last_batch = False
        self.before_fetch: Callable[[], None] = lambda: None

    def start(self, kept_batches: int | None) -> None:
        self.kept_batches = kept_batches
        lasting.around(*loader_internals.ITER, self._iterate)
        lasting.around(*loader_internals.RESET, self._begin_pass)
        lasting.around(*loader_internals.NEXT_INDICES, self._draw)
        lasting.around(*loader_internals.NEXT, self._next)
        loader_internals.wrap_fetch(_make_batch)
        lightning_internals.end_epochs_early(lambda: self._gave_last_batch)

    def _iterate(self, start: _Function, loader: Any) -> Any:
        with randomness.apart("sampler", len(self.trained)):
            return start(loader)

    def _begin_pass(self, reset: _Function, iterator: Any, *args: Any, **kwargs: Any) -> None:
        """Persistent workers keep their iterator."""
        self._passes.pop(iterator, None)
        reset(iterator, *args, **kwargs)

    def _pass_of(self, iterator: Any, draw: _Function) -> _Pass:
        settings, _, sampler = loader_internals.settings_of(iterator)
        one = _Pass(len(self.trained), None, Epoch(self.steps))
        is_sized = isinstance(sampler, Sized) and isinstance(getattr(sampler, "sampler", sampler), Sized)
        if settings.iterable or not is_sized or len(sampler) * (settings.batch_size or 1) > _MOST_LISTED_SAMPLES:
            return one
        with randomness.apart("sampler", one.number):
            one.batches = list(iter(lambda: draw(iterator), object()))
        rows = [each.tolist() if hasattr(each, "tolist") else each for each in one.batches]
        order = [index for row in rows for index in (row if isinstance(row, list) else [row])]
        size = len(rows[0]) if rows and isinstance(rows[0], list) else 1
        one.epoch = Epoch(self.steps, len(order), size, checksum(order), order == list(range(len(order))))
        if (first := self._first_cut.get(id(loader_internals.dataset_of(iterator)))) and first.batches:
            one.batches[:_REPEATED_BATCHES], one.repeated = first.batches[:_REPEATED_BATCHES], first.epoch
        return one

    def _draw(self, draw: _Function, iterator: Any) -> _Seeded:
        one = self._passes[iterator] = self._passes.get(iterator) or self._pass_of(iterator, draw)
        if one.batches is not None and one.drawn == len(one.batches):
            raise StopIteration
        if one.batches is None:
            with randomness.apart("sampler", one.number, one.drawn):  # workers have it draw some steps ahead
                indices = draw(iterator)
        else:
            indices = one.batches[one.drawn]
        one.drawn += 1
        return _Seeded(indices, (one.number, one.drawn))

    def _next(self, fetch: _Function, iterator: Any) -> Any:
        self.before_fetch()
        one: _Pass | None = self._passes.get(iterator)
        if randomness.is_in_step and not (one and one is self._latest):
            randomness.begin_step(self.steps)  # so that what a validation has drawn makes no difference
        if one and not one.is_trained_on and one.backwards not in (None, training.backwards):
            one.is_trained_on = True
            self.trained.append(one.epoch)
        is_cut = bool(one and self._skip_to_last_batch(one, fetch, iterator))
        batch, self._gave_last_batch = fetch(iterator), is_cut
        one = self._passes[iterator]
        self._latest = self._latest if randomness.is_apart else one
        one.given += 1
        if one.given == 1:
            one.backwards = training.backwards
            one.epoch.first_values = float(sum(each.double().nan_to_num().sum() for each in _plain_tensors(batch)))
            one.epoch.repeats = one.repeated and one.repeated.first_values == one.epoch.first_values
        return batch

    def _skip_to_last_batch(self, one: _Pass, fetch: _Function, iterator: Any) -> bool:
        """A pass before training is left whole, as it may build a vocabulary or fill a cache."""
        if not (one.batches and one.given < len(one.batches) - 1 and self.steps > 0):
            return False
        if self.kept_batches is None and one.is_trained_on and self.steps - one.epoch.first_step >= _KEPT_STEPS:
            self.kept_batches = one.given
        if not self.kept_batches or one.given < self.kept_batches:
            return False
        last = len(one.batches) - 1
        ahead, one.drawn = min(one.drawn, last) - one.given, max(one.drawn, last)
        for _ in range(ahead):  # that workers have begun
            fetch(iterator)
        one.given, one.epoch.is_cut = last, True
        if one.is_trained_on:
            self._first_cut.setdefault(id(loader_internals.dataset_of(iterator)), one)
        return True


def _make_batch(make: _Function, fetcher: Any, asked: Any) -> Any:
    if not isinstance(asked, _Seeded):
        return make(fetcher, asked)
    with randomness.apart(*asked.place):
        return make(fetcher, asked.indices)


def _plain_tensors(batch: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(batch) if is_plain_and_real(each)]


epochs = _Epochs()
