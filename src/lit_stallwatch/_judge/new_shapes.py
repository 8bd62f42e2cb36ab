"""Tells a cost that is paid once for each shape of batch from one that is paid at every step."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.steps import Part
from lit_stallwatch._script.trial.record import Shapes
from lit_stallwatch._statistics import MIN_MEDIAN_VALUES, NOISE_ERRORS, standard_error

_FIRST_STEPS = 2  # are slow whatever their shape
_LEAST_COST = 0.03  # of a step
_DEVIATIONS_PER_MEDIAN_ONE = 1.48  # of normal noise


@dataclass(frozen=True, slots=True)
class NewShapes:
    steady_ms: float  # a step whose shape has been seen
    steady_error_ms: float | None
    each_ms: float = 0.0  # what a new shape adds. 0 where only some cost anything, as until the compiler gives up
    measured: int = 0  # the shapes that came twice
    measured_ms: float = 0.0  # what those added, beyond start-up
    count: int = 0  # an estimate of all that the data has

    def total_ms(self, steps: int | None) -> float:
        return self.measured_ms + self.each_ms * max(min(self.count, steps or self.count) - self.measured, 0)


def new_shapes_in(times: LoopTimes, shapes: Shapes) -> NewShapes | None:
    """None if too few shapes came twice."""
    steps_with: dict[int, list[int]] = defaultdict(list)
    for step, shape in sorted(shapes.by_step.items()):
        steps_with[shape] += [step] if step < times.steps else []
    is_seen = np.isin(np.arange(times.steps), [step for steps in steps_with.values() for step in steps[1:]])
    is_preparing = np.isin(np.arange(times.steps), shapes.preparing)
    is_steady = is_seen & np.r_[False, is_seen[:-1]] & times.steady  # a loader that is read ahead is a step early
    is_steady &= ~is_preparing
    step_ms = times.measured.sum(axis=1)
    work_ms = step_ms - times.measured[:, Part.DATA_WAIT]
    extra_ms = {
        steps[0]: float(work_ms[steps[0]] - work_ms[later].mean())
        for steps in steps_with.values()
        if (later := [step for step in steps if is_steady[step]]) and steps[0] >= _FIRST_STEPS
    }
    if is_steady.sum() < MIN_MEDIAN_VALUES or not extra_ms:
        return None
    extras, steady_ms = np.array(list(extra_ms.values())), float(step_ms[is_steady].mean())
    if is_preparing[times.start_up :].any():  # for a few sizes, which many shapes share
        preparing_ms = float((step_ms - steady_ms)[times.start_up :][is_preparing[times.start_up :]].sum())
        return NewShapes(steady_ms, standard_error(step_ms[is_steady]), measured_ms=max(preparing_ms, 0))
    usual_ms = float(np.median(extras))
    error_ms = _DEVIATIONS_PER_MEDIAN_ONE * np.median(np.abs(extras - usual_ms)) / np.sqrt(len(extras))
    least_ms = max(NOISE_ERRORS * error_ms, _LEAST_COST * steady_ms)
    # The steady step stands either way: a cost that only some shapes have may be large, yet too scattered to show.
    if (
        extras.mean() < max(NOISE_ERRORS * (standard_error(extras) or 0), _LEAST_COST * steady_ms)
        and usual_ms < least_ms
    ):
        return NewShapes(steady_ms, standard_error(step_ms[is_steady]))
    return NewShapes(
        steady_ms,
        standard_error(step_ms[is_steady]),
        usual_ms if usual_ms > least_ms else 0.0,
        len(extras),
        max(sum(ms for step, ms in extra_ms.items() if step >= times.start_up), 0),
        _count_of([shape for step, shape in shapes.by_step.items() if step < shapes.first_pass]),
    )


def _count_of(sample: list[int]) -> int:
    """Chao's estimate of all kinds, from those that a sample has once and twice. It errs on the low side."""
    counts = Counter(sample)
    once, twice = (sum(count == times for count in counts.values()) for times in (1, 2))
    return len(counts) + once * (once - 1) // (2 * twice + 2)
