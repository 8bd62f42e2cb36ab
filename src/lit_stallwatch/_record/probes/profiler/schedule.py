"""When a loop's windows open, and for how many steps."""

import math
from dataclasses import dataclass
from statistics import median

from lit_stallwatch._model.steps import Array

NEVER = 1 << 62
_MAX_SLOWDOWN_WINDOWS = 3


@dataclass(frozen=True, slots=True)
class LoopPlan:
    """What is known of a loop's future. Steps are counted from the loop's first."""

    end: int | None = None  # the step at which the loop ends for good
    interruption: int | None = None  # the step before which something else runs, such as validation
    cycle: int = 1  # steps per optimizer step


@dataclass(frozen=True, slots=True)
class WindowSteps:
    warm_from: int
    first: int
    end: int
    reason: str | None = None


class Schedule:
    def __init__(self, wait: int, warmup: int, active: int, repeat: int) -> None:
        self._wait, self._warmup, self._active = wait, warmup, active
        self._left = (repeat or NEVER) if active else 0
        self._due = wait
        self._opened = self._postponed = False
        self._request: str | None = None

    def request(self, reason: str) -> None:
        if self._active:
            self._request = reason

    def began_before(self, step: int) -> bool:
        """Whether the first window's warm-up was due before that step."""
        return self._opened or self._due < step

    def next_span(self, step: int, plan: LoopPlan) -> WindowSteps | None:
        """The next window as things stand. It opens once `step` has reached its `warm_from`."""
        if not self._left and not self._request:
            return None
        warmup, active = self._warmup, math.ceil(self._active / plan.cycle) * plan.cycle
        start = step if self._request else max(self._due, step)
        if plan.end is not None and start + warmup + active > plan.end and not self._request:
            if self._opened:
                return WindowSteps(start, start + warmup, plan.end) if start + warmup < plan.end else None
            if not self._postponed:
                # Too short for the schedule: trace its last steps, and leave most of it to be timed.
                room = plan.end - step
                active = min(active, room, max(plan.end // 3, plan.cycle))
                warmup = min(warmup, 1, room - active, max(plan.end - active - 1, 0))
                start = plan.end - active - warmup
        elif plan.interruption is not None and start < plan.interruption < start + warmup + active:
            fits_later = plan.end is not None and plan.interruption + warmup + active <= plan.end
            if fits_later and not self._postponed and start == step:
                self._postponed, self._due = True, plan.interruption
                start = plan.interruption
        if plan.interruption is not None and start < plan.interruption:
            warmup = min(warmup, max(plan.interruption - start - active, 0))
        return WindowSteps(start, start + warmup, start + warmup + active, self._request) if active > 0 else None

    def done(self, span: WindowSteps, step: int) -> None:
        """`span` has closed before `step`, having recorded something."""
        if span.reason:
            self._request = None
        else:
            self._left, self._due, self._opened = self._left - 1, step + self._wait, True
        self._postponed = False

    def missed(self) -> None:
        """The loop stopped during the warm-up. It may stop as soon again, so the next try has none."""
        self._warmup = 0

    def cancel(self) -> None:
        self._left, self._active, self._request = 0, 0, None


class SlowdownAlarm:
    """Notices that a loop's steps have become slower, and stay so."""

    _BLOCK = 20
    _BLOCKS = 3
    _RATIO = 1.25
    _MIN_RISE_MS = 2.0
    _MIN_DURATION_MS = 500.0

    def __init__(self) -> None:
        self._block: list[float] = []
        self._usual: list[float] = []
        self._slow: list[float] = []
        self._left = _MAX_SLOWDOWN_WINDOWS

    def add(self, step_ms: Array) -> bool:
        self._block += step_ms.tolist() if self._left else []
        alarm = False
        while len(self._block) >= self._BLOCK:
            alarm |= self._add_block(median(self._block[: self._BLOCK]))
            del self._block[: self._BLOCK]
        return alarm

    def _add_block(self, ms: float) -> bool:
        if len(self._usual) < 2:
            self._usual.append(ms)
            return False
        usual = max(self._usual)
        self._slow = [*self._slow, ms] if ms > max(usual * self._RATIO, usual + self._MIN_RISE_MS) else []
        if len(self._slow) < self._BLOCKS or sum(self._slow) * self._BLOCK < self._MIN_DURATION_MS or not self._left:
            return False
        self._usual, self._slow, self._left = self._slow[-2:], [], self._left - 1
        return True
