"""What a timed run needs of its batches: the start of an epoch, and shapes that come again.

Some costs are paid once for each shape, as by cuDNN and by the compiler, and a short run would be mostly those. So
where the batches vary in shape, the loader is given the same sample indices twice.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from lit_stallwatch._record.device import shapes_in
from lit_stallwatch._record.probe import LoopState, NextCall, Probe
from lit_stallwatch._script.trial.feeding import LOOKING_STEPS, feeding
from lit_stallwatch._script.trial.record import Plan, Shapes
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import lasting

_Function = Callable[..., Any]
_FEWEST_SHAPES = 3  # an epoch's last batch alone makes two
# For a run that goes by the clock.
_PASS_BATCHES, _FEWEST_REPEATS, _MOST_STEPS_FOR_REPEATS = 12, 10, 120
_LEAST_REPEATED_SHARE = 0.1  # of the steps. Half of them should be


class _TimedBatches:
    """A loader is known by the id of its sampler."""

    def __init__(self) -> None:
        self._is_on = False
        self.prefetched_steps = 0
        self._pass_batches = _PASS_BATCHES
        self._numbers: dict[object, int] = {}  # of the shapes
        self._by_step: dict[int, int] = {}
        self.preparing: list[int] = []  # as in `Shapes`
        self._drawn: dict[int, deque[Any]] = defaultdict(lambda: deque(maxlen=self._pass_batches))
        self._to_repeat: deque[Any] = deque()
        self._repeated: int | None = None  # the loader
        self._start_ms: dict[int, float] = {}  # of each loader's first pass
        self._has_fetched: set[int] = set()

    def start(self, plan: Plan, steps: int | None) -> None:
        self._is_on, self.prefetched_steps = True, plan.prefetched_steps
        self._pass_batches = max(steps // 2, _FEWEST_SHAPES) if steps and not plan.enough_s else _PASS_BATCHES
        lasting.around(*loader_internals.NEW_ITERATOR, self._make_iterator)
        lasting.around(*loader_internals.NEXT_INDICES, self._draw)
        lasting.around(*loader_internals.NEXT, self._next)

    @property
    def vary(self) -> bool:
        return len(self._numbers) >= _FEWEST_SHAPES

    def wants_batch(self, step: int) -> bool:
        return self.vary or step <= LOOKING_STEPS

    def note(self, step: int, batch: Any) -> None:
        self._by_step[step] = self._numbers.setdefault(shapes_in(batch), len(self._numbers))
        if self.vary and self._repeated is None:
            self._repeated = self._trained_on

    def needs_more(self, steps: int) -> bool:
        if not self.vary or steps >= _MOST_STEPS_FOR_REPEATS:
            return False
        firsts = {shape: step for step, shape in reversed(self._by_step.items())}
        repeats = len(self._by_step.keys() - firsts.values() - {*self.preparing})
        # An augmentation may give the same samples other sizes. Workers put the second pass off by what they prefetch.
        is_hopeless = len(self._by_step) - len(firsts) < steps * _LEAST_REPEATED_SHARE and steps > self._two_passes
        return repeats < _FEWEST_REPEATS and not is_hopeless

    @property
    def _two_passes(self) -> int:
        return 2 * self._pass_batches + self.prefetched_steps + LOOKING_STEPS

    @property
    def shapes(self) -> Shapes | None:
        return Shapes(self._by_step, self._pass_batches, self.preparing) if self.vary else None

    @property
    def epoch_start_ms(self) -> float | None:
        if not self._is_on:
            return None
        return 0.0 if self._trained_on is None else self._start_ms.get(self._trained_on)

    @property
    def _trained_on(self) -> int | None:
        return feed.sampler if (feed := feeding.training) else None

    def _make_iterator(self, make: _Function, loader: Any) -> Any:
        began, iterator = time.perf_counter(), make(loader)
        ms = 0.0 if loader.persistent_workers else (time.perf_counter() - began) * 1e3
        self._start_ms.setdefault(id(loader_internals.sampler_of(iterator)), ms)
        return iterator

    def _next(self, fetch: _Function, iterator: Any) -> Any:
        """With no workers, an epoch's first batch takes as long as any other."""
        if (loader := id(loader_internals.sampler_of(iterator))) in self._has_fetched:
            return fetch(iterator)
        self._has_fetched.add(loader)
        began, batch = time.perf_counter(), fetch(iterator)
        if loader in self._start_ms and loader_internals.has_workers(iterator):
            self._start_ms[loader] += (time.perf_counter() - began) * 1e3
        return batch

    def _draw(self, draw: _Function, iterator: Any) -> Any:
        """The real indices are drawn too, so that the epoch keeps its length."""
        loader = id(loader_internals.sampler_of(iterator))
        indices, drawn = draw(iterator), self._drawn[loader]
        if loader == self._repeated:
            if len(drawn) == self._pass_batches:
                self._to_repeat += drawn
                drawn.clear()
            if self._to_repeat:
                return self._to_repeat.popleft()
        drawn.append(indices)
        return indices


class ShapeWatcher(Probe):
    _step: int | None = None  # of the training, under way

    def step(self, loop: LoopState) -> NextCall:
        is_training = loop.entry.name == "train"
        is_wanted = is_training and timed_batches.wants_batch(loop.steps)
        self._step = loop.steps if is_wanted else None
        if is_training and 0 < loop.steps < timed_batches.prefetched_steps and not timed_batches.vary:
            return NextCall(loop.steps + 1, slows=True)
        return NextCall(loop.steps + 1) if is_wanted else NextCall()

    def batch(self, batch: Any, *_: Any) -> None:
        if self._step is not None:
            timed_batches.note(self._step, batch)


timed_batches = _TimedBatches()
