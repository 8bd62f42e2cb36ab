"""When a loop's windows open, and for how many steps."""

import math
from dataclasses import dataclass

from lit_stallwatch._config import Options

NEVER = 1 << 62  # a step that no loop reaches


@dataclass(frozen=True, slots=True)
class LoopPlan:
    """What is known of a loop's future. Steps are counted from the loop's first."""

    end: int | None = None  # the step at which the loop ends for good
    interruption: int | None = None  # the step before which something else runs, such as validation
    cycle: int = 1  # steps per optimizer step
    first_update: int | None = None  # the steps up to the first optimizer step, if `cycle` was not known before it
    other_profiler: bool = False  # the job has a profiler of its own for this loop


@dataclass(frozen=True, slots=True)
class WindowSteps:
    warm_from: int
    first: int
    end: int
    reason: str | None = None


class Schedule:
    def __init__(self, options: Options) -> None:
        self._wait = self._due = int(options.wait)
        self._warmup, self._active = int(options.warmup), int(options.active)
        self._left = int(options.repeat or NEVER) if options.active else 0
        self._opened = self._postponed = self._knows_cycle = False
        self._request: str | None = None

    def request(self, reason: str) -> None:
        if self._active:
            self._request = reason

    def check_cycle(self, plan: LoopPlan) -> None:
        """A window that was due before the cycle was known may not hold a whole one."""
        if plan.first_update and not self._knows_cycle:
            self._knows_cycle = True
            if plan.first_update > 1 and (self._opened or self._due < plan.first_update):
                self.request("the one before began before the first optimizer step")

    def next_window(self, step: int, plan: LoopPlan) -> WindowSteps | None:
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

    def done(self, window: WindowSteps, step: int) -> None:
        """`window` has closed before `step`, having recorded something."""
        if window.reason:
            self._request = None
        else:
            self._left, self._due, self._opened = self._left - 1, step + self._wait, True
        self._postponed = False

    def missed(self) -> None:
        """The loop stopped during the warm-up. It may stop as soon again, so the next try has none."""
        self._warmup = 0

    def cancel(self) -> None:
        self._left, self._active, self._request = 0, 0, None
