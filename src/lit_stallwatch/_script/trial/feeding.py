"""Tells which DataLoader is the training's: the one that the most of its first steps take a batch from."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import lasting

LOOKING_STEPS = 8


class Feed(NamedTuple):
    """By their ids. A loader may be gone while its iterator is in use, and one dataset may have two loaders."""

    dataset: int
    sampler: int

    @staticmethod
    def of(iterator: Any) -> "Feed":
        return Feed(id(loader_internals.dataset_of(iterator)), id(loader_internals.sampler_of(iterator)))


class _Feeding:
    def __init__(self) -> None:
        self._step: int | None = None  # of the training, while it is looked at
        self._steps: dict[Feed, set[int]] = defaultdict(set)

    def start(self) -> None:
        lasting.around(*loader_internals.NEXT, self._next)

    def forget(self) -> None:
        """A script may fit several times."""
        self._step, self._steps = None, defaultdict(set)

    def begin_step(self, step: int | None) -> None:
        """None for one of another loop."""
        self._step = step if step is not None and step < LOOKING_STEPS else None

    @property
    def feeds(self) -> list[Feed]:
        """The training's first, and then any that are read about as often, as zipped ones are."""
        counts = {feed: len(steps) for feed, steps in list(self._steps.items())}
        often = (feed for feed, count in counts.items() if 2 * count > max(counts.values()))
        return sorted(often, key=lambda feed: -counts[feed])

    @property
    def training(self) -> Feed | None:
        return next(iter(self.feeds), None)

    def _next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if (step := self._step) is not None:
            self._steps[Feed.of(iterator)].add(step)
        return fetch(iterator)


feeding = _Feeding()
