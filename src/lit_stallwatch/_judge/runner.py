"""Says how many steps a run gets, and keeps all runs within one limit of time."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from lit_stallwatch._judge.failures import HeldUp, TimedOut, TrialFailed
from lit_stallwatch._judge.trials import Measured, Trials
from lit_stallwatch._script.trial.record import USUAL_WARM_UP_STEPS
from lit_stallwatch._source.variant import Variant

FEWEST_STEPS = 8  # with fewer, start-up is most of what is timed
_USUAL_STEPS, _MOST_STEPS = 40, 2000
_RUN_MS = 3000  # of steps. A few seconds even out a host's hiccups
_LONGEST_RUN_SHARE = 1 / 40  # of the limit, for a run's steps
_STEPS_FOR_A_PREFETCHED_BATCH = 8  # workers' batches come in rounds, and a run must span many
_HANG_TIMES, _HANG_S = 5, 30.0  # a run that takes that many times as long as usual, and that much more, has hung


class OutOfTime(Exception):
    pass


class Runner:
    """`trials` runs the original, and every form whose name is not that of one of the `others`."""

    def __init__(
        self,
        trials: Trials,
        limit_s: float,
        clock: Callable[[], float] = time.monotonic,
        *,
        others: Iterable[Trials] = (),
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.trials, self._limit_s, self._clock, self._announce = trials, limit_s, clock, announce
        self._others = {each.name: each for each in others}
        self.latest = Variant()  # the form whose run was asked for last
        self._deadline = clock() + limit_s
        self.steps = _USUAL_STEPS  # of a trial
        self.usual_s: list[float] = []  # what such a run takes, for each form that is known to work
        self.reserved_s = 0.0  # for the runs that must follow

    @property
    def left_s(self) -> float:
        return self._deadline - self._clock()

    def trials_of(self, form: Variant) -> Trials:
        return self._others.get(form.name, self.trials)

    def find_loop(self, form: Variant, *, may_be_slow: bool = False) -> Measured:
        """From a run of one step, which can't get to the code after the training. It shows what to import ahead."""
        run = self.run(form, steps=1, may_be_slow=may_be_slow, diagnoses=False, notes_imports=True)
        self.trials_of(form).loop = run.loop_place
        return run

    def expect_runs_like(self, one_step: Measured) -> None:
        self.usual_s = [one_step.took_s, one_step.took_s + self.steps * one_step.step_ms / 1e3]

    def first_run(self, original: Variant, **plan: Any) -> Measured:
        """Slow steps are cut short. Where gradients are accumulated, it goes on until it has an update."""
        run = self.run(original, enough_s=self._limit_s * _LONGEST_RUN_SHARE, **plan)
        if run.record.has_optimizer and not run.record.has_updated:
            longer = self.run(original, steps=_MOST_STEPS, until_update=True, enough_s=self._limit_s / 4, **plan)
            run = longer if longer.record.has_updated else run
        if run.error and run.loop.steps < FEWEST_STEPS:
            raise TrialFailed(f"failed: {run.error}")
        self.steps, self.usual_s = run.loop.steps, [run.took_s]
        return run

    def trial(self, form: Variant, step_ms: float, *, may_be_slow: bool = False) -> Measured:
        """With findings, and some seconds of steps that take about that long."""
        steps = max(_steps_that_fill_a_run(step_ms), self.steps) + (USUAL_WARM_UP_STEPS if form.warms_up_slowly else 0)
        enough_s = None if may_be_slow else 2 * _RUN_MS / 1e3
        return self.run(
            form, steps=steps, may_be_slow=may_be_slow, enough_s=enough_s, warms_up_slowly=form.warms_up_slowly
        )

    @property
    def spare_s(self) -> float:
        return self.left_s - self.reserved_s

    @property
    def hang_s(self) -> float:
        return _HANG_TIMES * max(self.usual_s, default=math.inf) + _HANG_S

    def run(self, form: Variant, *, steps: int = 0, may_be_slow: bool = False, **plan: Any) -> Measured:
        self.latest, left_s, hang_s = form, self.spare_s, math.inf if may_be_slow else self.hang_s
        may_be_under_way = self.trials_of(form).has_room
        if left_s < (0 if may_be_under_way else min(self.usual_s, default=0)):
            raise OutOfTime
        purpose = (
            "finding its loop" if steps == 1 else "checking its training" if plan.get("checks", True) else "timing"
        )
        self._announce(f"{form.name}: {purpose}")
        try:
            return self.trials_of(form).run(form, steps or self.steps, min(left_s, hang_s), left_s=left_s, **plan)
        except TimedOut as failure:
            if left_s < hang_s:
                raise OutOfTime from None
            if not isinstance(failure, HeldUp):
                raise
        return self.run(form, steps=steps, may_be_slow=may_be_slow, **plan)

    def expect(self, form: Variant, *, steps: int = 0, **plan: Any) -> None:
        """Such a run will probably be asked for soon."""
        self.trials_of(form).expect(form, steps or self.steps, **plan)

    def timed_run(self, form: Variant, earlier: Measured, *, times_parts: bool = False) -> Measured:
        """Only timed, as the script would run by itself. `earlier` is a run of the same form."""
        self.reserved_s = 0.0
        return self.run(form, may_be_slow=True, **self._timed_plan(earlier, times_parts=times_parts))

    def expect_timed_run(self, form: Variant, earlier: Measured) -> None:
        self.expect(form, **self._timed_plan(earlier, times_parts=False))

    def _timed_plan(self, earlier: Measured, *, times_parts: bool) -> dict[str, Any]:
        prefetched = earlier.record.layout.prefetched
        plan: dict[str, Any] = {"diagnoses": False, "checks": False, "is_timed": True, "times_parts": times_parts}
        # Where the time is short, a shorter run is better than none.
        steps_s = self._timed_s(earlier) if self.left_s > self.timed_run_s(earlier) else _RUN_MS / 1e3
        if (earlier.results.run.world_size or 1) > 1:  # ranks would not agree on the time
            plan["steps"] = max(min(round(steps_s * 1e3 / earlier.step_ms), _MOST_STEPS), self.steps)
        else:  # `earlier` may have been slowed by its checks
            plan |= {"steps": _MOST_STEPS, "enough_s": steps_s}
        is_long = steps_s * 1e3 > 2 * prefetched * earlier.step_ms
        return plan | {"prefetched_steps": prefetched if is_long else 0}

    def timed_run_s(self, earlier: Measured) -> float:
        return earlier.took_s + max(self._timed_s(earlier) - earlier.loop.steps * earlier.step_ms / 1e3, 0)

    def _timed_s(self, earlier: Measured) -> float:
        prefetch_ms = _STEPS_FOR_A_PREFETCHED_BATCH * earlier.record.layout.prefetched * earlier.step_ms
        return max(_RUN_MS / 1e3, min(prefetch_ms / 1e3, self._limit_s * _LONGEST_RUN_SHARE))


def _steps_that_fill_a_run(step_ms: float) -> int:
    return min(round(_RUN_MS / step_ms), _MOST_STEPS)
