"""The figures that a report gives for a loop."""

import base64
import math

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.operators import OPTIMIZER
from lit_stallwatch._evidence.trace_analysis import TraceAnalysis
from lit_stallwatch._model.report import Breakdown, Loop, Series, SlowStep
from lit_stallwatch._model.steps import PART_KEYS, Array, Part
from lit_stallwatch._statistics import SLOW_RATIO, spread, standard_error

_MAX_CHART_BUCKETS, _MAX_CHART_MARKS, _MAX_MEMORY_POINTS = 10_000, 500, 80
_MAX_SLOWEST_STEPS = 5


def figures_of(
    loop: LoopTimes,
    traced: TraceAnalysis,
    compute: Compute,
    windows: list[tuple[int, int]],
    pauses: list[tuple[int, float, str]],
) -> Loop:
    """`windows` and `pauses` are as in `Series`."""
    entry, step_ms = loop.entry, loop.measured.sum(axis=1)
    has_modules = any(each.module not in (None, OPTIMIZER) for each in compute.operators)
    breakdown = breakdown_of(loop.mean(loop.measured), entry.unmarked)
    host_times_only = not (entry.device_clock or entry.device == "cpu")
    knows_hidden_wait = not host_times_only and breakdown[Part.DATA_WAIT.key] is not None
    return Loop(
        steps=loop.steps,
        step_ms=loop.step_ms,
        verdict="unknown",
        steps_from=entry.steps_from,
        hidden_data_wait_ms=float(loop.mean(loop.hidden_wait)) if knows_hidden_wait else None,
        breakdown_ms=breakdown,
        step_error_ms=standard_error(step_ms[loop.steady]),
        latency_ms=spread(step_ms[loop.timed], float(step_ms[0])),
        device_busy=traced.busy,
        host_times_only=host_times_only,
        calls=traced.calls,
        modules=compute.table(lambda operator: operator.module, loop.step_ms) if has_modules else [],
        operators=compute.table(
            lambda operator: OPTIMIZER if operator.module == OPTIMIZER else operator.short_name, loop.step_ms
        ),
        series=_series(loop, windows, pauses),
    )


def with_communication(loop: Loop, parts_ms: Array) -> Loop:
    held = {part.key: min(float(parts_ms[part]), loop.breakdown_ms[part.key] or 0) for part in Part}
    held = {key: ms for key, ms in held.items() if ms > 0}
    return replace(loop, exposed_communication_ms=sum(held.values(), 0.0), communication_ms=held)


def breakdown_of(parts_ms: Array, unmarked: tuple[str, ...]) -> Breakdown:
    """A part that the loop can't tell apart by itself is unknown, unless time was seen in it."""
    return {part.key: None if part.key in unmarked and not parts_ms[part] else float(parts_ms[part]) for part in Part}


def slowest_steps(loop: LoopTimes) -> list[SlowStep]:
    return [
        SlowStep(int(loop.numbers[step]), float(loop.measured[step].sum()), cause)
        for step, cause in _slow_steps(loop, _MAX_SLOWEST_STEPS)
    ]


def _slow_steps(loop: LoopTimes, most: int) -> list[tuple[int, str]]:
    """The slowest first, each with its cause."""
    step_ms = np.where(loop.timed, loop.measured.sum(axis=1), 0)
    usual = np.median(loop.base[loop.steady], axis=0)
    slow = np.flatnonzero(step_ms > SLOW_RATIO * np.median(step_ms[loop.steady]))
    found = []
    for step in slow[np.argsort(-step_ms[slow])[:most]].tolist():
        excess = loop.base[step] - usual
        part = int(excess.argmax())
        causes = {name: float(pause.exposed_ms[step]) for name, pause in loop.pauses.items()}
        named = [(ms[step], cost.name) for cost, ms, _ in loop.named if cost.part == part != Part.CHECKPOINT]
        name = max([(excess[part] / 2, PART_KEYS[part].replace("_", " ")), *named])[1]  # a region with over half of it
        causes["allocator retry" if loop.retries[step] else name] = float(excess[part])
        found.append((step, max(causes, key=lambda cause: causes[cause])))
    return found


def _series(loop: LoopTimes, windows: list[tuple[int, int]], pauses: list[tuple[int, float, str]]) -> Series:
    """Every step, thinned out for the page without losing a spike."""
    steps, stride = loop.steps, math.ceil(loop.steps / _MAX_CHART_BUCKETS)
    table, starts = np.column_stack([loop.measured, loop.hidden_wait]), np.arange(0, steps, stride)
    ends = np.r_[starts[1:], steps]
    mean = np.add.reduceat(table, starts) / (ends - starts)[:, None]
    totals = np.pad(loop.measured.sum(axis=1), (0, len(starts) * stride - steps), constant_values=-1)
    worst = starts + totals.reshape(-1, stride).argmax(axis=1)
    read = np.flatnonzero(loop.memory_mib.any(axis=1))
    return Series(
        stride,
        _packed(mean),
        _packed(np.c_[worst, table[worst]]) if stride > 1 else "",
        windows,
        sorted(sorted(pauses, key=lambda pause: -pause[1])[:_MAX_CHART_MARKS]),
        _packed(loop.numbers[np.c_[starts, worst, ends - 1]]),
        _slow_steps(loop, _MAX_CHART_MARKS),
        [
            (int(loop.numbers[step]), float(loop.memory_mib[step, 0]), float(loop.memory_mib[step, 2]))
            for step in read[:: math.ceil(len(read) / _MAX_MEMORY_POINTS) or 1].tolist()
        ],
        loop.start_up,
    )


def _packed(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
