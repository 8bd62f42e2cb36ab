"""Adds samples of Python stacks up into spots: the places where the time goes."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from lit_stallwatch._model.samples import Line, Samples, Transform
from lit_stallwatch._model.steps import Part

# Fast tokenizers work on threads of their own, while the thread that called them sleeps.
_TOKENIZES = re.compile(r"tokeniz|encode_batch", re.IGNORECASE)
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "lit_stallwatch")
_ALL_COMPUTING_SHARE = 0.8  # a thread was measured to stand still for up to a sixth of its time while it is sampled
_SLEEPS_RATIO = 10  # a line that stands still for this many times its processor time does little but wait
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_NOT_THE_MODEL = ("torchmetrics", "torch.utils.tensorboard", "torch.serialization")


@dataclass(frozen=True, eq=False)
class CallStack:
    lines: tuple[Line, ...]  # innermost first
    part: int
    region: str | None = None
    transform: Transform | None = None
    image_size: tuple[int, int] | None = None
    built_at: Line | None = None  # the user's line that makes `transform`
    frees: bool = False

    @cached_property
    def users(self) -> list[Line]:
        """The user's own lines, innermost first."""
        return [line for line in self.lines if line.is_users]

    @property
    def user(self) -> Line | None:
        return self.users[0] if self.users else None

    @cached_property
    def called(self) -> list[Line]:
        """The frames inside the user's innermost line, outermost first."""
        return list(self.lines[: self.lines.index(self.user) if self.user else None])[::-1]

    @property
    def in_framework(self) -> bool:
        """Whether this is what torch or a trainer needs for the user's line: calling a module, or freeing a tensor."""
        if self.frees and not self.called:
            return True
        if any(line.module.startswith(_NOT_THE_MODEL) for line in self.called):
            return False
        in_module = any(line.module.startswith("torch.nn.modules") for line in self.called)
        return bool(self.called) and (self.called[0].package in _FRAMEWORKS or in_module)

    @property
    def is_users_work(self) -> bool:
        """Fetches, callbacks, logging and checkpoints don't count: they have findings of their own."""
        return not (self.in_framework or self.part in (Part.DATA_WAIT, Part.CALLBACKS, Part.LOGGING, Part.CHECKPOINT))

    @property
    def uses_numpy(self) -> bool:
        """Most of NumPy is C, and has no frames."""
        return self.calls("numpy", "scipy") or bool(self.user and re.search(r"\b(np|numpy)\.", self.user.text or ""))

    def calls(self, *packages: str) -> bool:
        return any(line.package in packages for line in self.called)

    @cached_property
    def tokenizes(self) -> bool:
        return any(_TOKENIZES.search(f"{line.module} {line.text}") for line in self.lines[:2])


PlaceOf = Callable[[CallStack], tuple[Line | None, str | None]]  # the line and the name of a stack's spot


class Sample(NamedTuple):
    stack: CallStack
    ms: float
    cpu_ms: float  # the part of `ms` that went on computing, or on waiting for a core to compute on
    at_s: float = 0.0
    crowding: float = 1.0  # `cpu_ms` over the processor time that was used

    def scaled(self, factor: float) -> "Sample":
        return self._replace(ms=self.ms * factor, cpu_ms=self.cpu_ms * factor)


@dataclass(frozen=True, slots=True)
class Spot:
    line: Line | None
    name: str | None  # of a transform, or of a stage of the loader
    ms: float
    cpu_ms: float
    stack: CallStack  # the one with the most time

    @property
    def waiting_ms(self) -> float:
        return self.ms - self.cpu_ms

    @property
    def sleeps(self) -> bool:
        return self.waiting_ms > _SLEEPS_RATIO * self.cpu_ms

    def scaled(self, factor: float) -> "Spot":
        return replace(self, ms=self.ms * factor, cpu_ms=self.cpu_ms * factor)


def read_samples(samples: Samples, *, alone: bool = False) -> list[Sample]:
    """A thread that is `alone` in its process, as a worker's is, is computing whenever any other thread is."""
    stacks = {
        number: CallStack(
            _without_comprehensions([samples.lines[at] for at in stack.lines if 0 <= at < len(samples.lines)]),
            stack.part,
            stack.region,
            stack.transform,
            stack.image_size,
            samples.built_at.get(stack.transform.name) if stack.transform else None,
            stack.frees,
        )
        for number, stack in enumerate(samples.stacks)
    }
    found = []
    for tick in samples.ticks:
        if stack := stacks.get(tick.stack):
            cpu_ms = tick.process_cpu_ms if alone or stack.tokenizes else tick.cpu_ms
            found.append(Sample(stack, tick.ms, cpu_ms * samples.crowding, tick.at_s, samples.crowding))
    return found


def _without_comprehensions(lines: list[Line]) -> tuple[Line, ...]:
    """A comprehension has a frame of its own, but belongs to the function around it."""
    for at in reversed(range(len(lines) - 1)):
        if lines[at].function in _COMPREHENSIONS and lines[at].file == lines[at + 1].file:
            lines[at] = structs.replace(lines[at], function=lines[at + 1].function)
    return tuple(lines)


def tally(samples: Iterable[Sample], steps: float, place_of: PlaceOf = lambda stack: (stack.user, None)) -> list[Spot]:
    """The largest first, with their times in each of `steps`. Samples that have no place are left out."""
    totals: dict[CallStack, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for sample in samples:
        totals[sample.stack][0] += sample.ms / steps
        totals[sample.stack][1] += sample.cpu_ms / steps
        totals[sample.stack][2] += sample.cpu_ms / sample.crowding / steps
    places: dict[Hashable, list[CallStack]] = defaultdict(list)
    for stack in totals:
        line, name = place_of(stack)
        if line or name:
            places[line and (line.file, line.number), name].append(stack)
    spots = []
    for stacks in places.values():
        main = max(stacks, key=lambda stack: totals[stack][0])
        ms, cpu_ms, used_ms = (sum(totals[stack][column] for stack in stacks) for column in range(3))
        spots.append(Spot(*place_of(main), ms, _computing_ms(ms, cpu_ms, used_ms), main))
    return sorted(spots, key=lambda spot: -spot.ms)


def _computing_ms(ms: float, cpu_ms: float, used_ms: float) -> float:
    """On a busy machine, a line that sleeps waits for a core each time it wakes. That only makes its sleep longer."""
    if cpu_ms > _ALL_COMPUTING_SHARE * ms:
        return ms
    return used_ms if ms - cpu_ms > _SLEEPS_RATIO * used_ms else cpu_ms


def ms_by_line(samples: Iterable[Sample]) -> dict[Line | None, float]:
    return {spot.line: spot.ms for spot in tally(samples, 1)}


def total_ms(timed: Iterable[Spot | Sample]) -> float:
    return sum(each.ms for each in timed)
