"""The figures that a report gives for a loop."""

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.trace_analysis import TraceAnalysis
from lit_stallwatch._model.report import Breakdown, Loop, SlowStep
from lit_stallwatch._model.steps import PART_KEYS, Array, Part
from lit_stallwatch._statistics import SLOW_RATIO, spread, standard_error

_MOST_SLOW_STEPS = 5  # a choice: as many as a reader will look at


def figures_of(loop: LoopTimes, traced: TraceAnalysis) -> Loop:
    """Those that come from the times of its steps."""
    entry, step_ms = loop.entry, loop.measured.sum(axis=1)
    return Loop(
        steps=loop.steps,
        step_ms=loop.step_ms,
        verdict="unknown",
        hidden_data_wait_ms=float(loop.mean(loop.hidden_wait)) if entry.device_clock or entry.device == "cpu" else None,
        breakdown_ms=breakdown_of(loop.mean(loop.measured), entry.unmarked),
        step_error_ms=standard_error(step_ms[loop.steady]),
        latency_ms=spread(step_ms[loop.timed], float(step_ms[0])),
        device_busy=traced.busy,
        calls=traced.calls,
    )


def breakdown_of(parts_ms: Array, unmarked: tuple[str, ...]) -> Breakdown:
    """A part that the loop can't tell apart by itself is unknown, unless time was seen in it."""
    return {
        key: ms if ms or key not in unmarked else None for key, ms in zip(PART_KEYS, parts_ms.tolist(), strict=True)
    }


def slowest_steps(loop: LoopTimes) -> list[SlowStep]:
    step_ms = np.where(loop.timed, loop.measured.sum(axis=1), 0)
    usual = np.median(loop.base[loop.steady], axis=0)
    slow = np.flatnonzero(step_ms > SLOW_RATIO * np.median(step_ms[loop.steady]))
    found = []
    for step in slow[np.argsort(-step_ms[slow])[:_MOST_SLOW_STEPS]].tolist():
        excess = loop.base[step] - usual
        part = int(excess.argmax())
        causes = {name: float(pause.exposed_ms[step]) for name, pause in loop.pauses.items()}
        named = {
            cost.name: float(ms[step])
            for cost, ms, _ in loop.named
            if cost.part == part and ms[step] > excess[part] / 2
        }
        name = (
            max(named, key=lambda each: named[each])
            if named and part != Part.CHECKPOINT
            else PART_KEYS[part].replace("_", " ")
        )
        causes["allocator retry" if loop.retries[step] else name] = float(excess[part])
        found.append(SlowStep(step, float(step_ms[step]), max(causes, key=lambda cause: causes[cause])))
    return found
