"""The interface between the step driver and the things that measure."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from lit_stallwatch._config import Options
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.samples import Line, Samples, Transform
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.device import CudaEvents
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.sampling.pipelines import Pipelines
from lit_stallwatch._record.schedule import NEVER, LoopPlan, WindowSteps
from lit_stallwatch._record.source_search import completed
from lit_stallwatch._record.timer import StepTimer, TimedRows
from lit_stallwatch._torch.patches import Patches

EARLY_STEPS = 300  # of each loop, in which syncs are counted and the GPU's power is read


@dataclass(slots=True, eq=False)
class LoopState:
    """Where one loop stands. Only the step driver writes to it."""

    number: int
    entry: LoopEntry
    plan: LoopPlan
    steps: int = 0  # begun so far
    fresh: bool = True  # the next step is the first of an epoch

    @property
    def starts_workers(self) -> bool:
        """The wait for an epoch's first batch from workers is their start-up, and no part of a step."""
        return self.fresh and self.entry.workers > 0


@dataclass(slots=True)
class Stage:
    """What the probes of one stage, such as a fit, have to work with."""

    options: Options
    device: torch.device
    events: CudaEvents | None
    timer: StepTimer
    sites: CallSites
    output: RunOutput
    flush: Callable[[], None]  # writes out the steps that have been timed
    fail: Callable[[Exception], None]  # ends the measuring
    safely: Callable[..., Any]  # calls a function, and `fail` if it raises. For a probe's code that the job calls
    thread: int = field(default_factory=threading.get_ident)  # the loop's
    patches: Patches = field(default_factory=Patches)  # undone as the stage ends, and in a forked child
    _built_at: dict[Transform, Line | None] = field(default_factory=dict)
    pipelines: Pipelines = field(default_factory=Pipelines)  # only the loader probe adds to it
    # Only the profiler probe writes these.
    window: WindowSteps | None = None  # the one that is open
    last_window: str | None = None  # the name of the latest that has closed

    def region(self, part: Part, name: str | None = None) -> AbstractContextManager[Any]:
        """A part of a step, as a context manager that may be entered again and again."""
        return _Region(self, part, name)

    def completed(self, samples: Samples) -> Samples:
        return completed(samples, self.sites, self._built_at)


class NextCall(NamedTuple):
    next_step: int = NEVER  # the probe wants to be called for this step, at the latest
    slows: bool = False  # it slows the coming step, whose time is then left out of the means


class AfterStep(Enum):
    """What follows a step."""

    STEP = auto()
    SHORT_GAP = auto()  # an epoch boundary with none of the user's code in it, which a window may span
    GAP = auto()


class Probe:
    """One way of measuring. Making it starts it, and the driver catches whatever it raises.

    Most steps are only timed. Probes are called for a step that any of them has asked for, and four times a second.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def step(self, loop: LoopState) -> NextCall | None:
        """Step number `loop.steps` is about to begin."""

    def batch(self, batch: Any, on_device: Callable[[], Iterable[Any]], devices: list[Any]) -> None:
        """The step has its batch. `on_device` gives what else would be on a GPU, and `devices` what would name it."""

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        """A step that is not `whole` had no batch, or was cut off. This may be called again during a gap."""

    def drain(self, rows: TimedRows) -> None:
        """These rows are about to be written. The probe may read them, and fill in a column of its own."""

    def save(self) -> None:
        """The journal is about to be analysed, so it should have all that the probe knows."""

    def close(self) -> None:
        """Puts back what the probe has changed, other than through `stage.patches`."""

    def after_fork(self) -> None:
        """Called in a forked child, such as a loader's worker. It may add to the journal, but not touch the device."""


class _Region:
    __slots__ = ("_fail", "_slot", "_timer")

    def __init__(self, stage: Stage, part: Part, name: str | None) -> None:
        self._fail, self._timer, self._slot = stage.fail, stage.timer, stage.timer.slot(part, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return nullcontext, ()

    def __enter__(self) -> None:
        try:
            self._timer.switch(self._slot, True)
        except Exception as error:
            self._fail(error)

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        try:
            self._timer.switch()
        except Exception as failure:
            self._fail(failure)
