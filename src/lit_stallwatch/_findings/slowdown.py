"""How the steps differ from each other: the first, the slowest, and a lasting change."""

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.report import Finding, SlowStep
from lit_stallwatch._model.steps import PART_KEYS, Array, Part
from lit_stallwatch._words import counted, duration, percent

_SLOW_RATIO, _SLOWEST = 1.5, 5
_WARM_UP_FLOOR_MS = 50.0
_BLOCK, _MIN_BLOCKS = 10, 3
_SHIFT_RATIO, _SHIFT_MS, _SHIFT_TOTAL_MS = 1.2, 2.0, 400.0
_PATCHY_SHIFT_MS = 10_000.0
_FIXES = {
    Part.DATA_WAIT: "Look at the storage and at other users of the machine's cores, and at what the dataset "
    "reaches then.",
    Part.CALLBACKS: "Look for a callback whose work grows, such as one that goes through all that it has gathered.",
    Part.LOGGING: "Look for a logger whose work grows, or whose server has become slow.",
    Part.OTHER: "Look for a list that grows at each step, and at other users of the machine.",
}
_COMPUTE_FIX = (
    "Look for larger inputs, layers that were unfrozen or a graph that is kept from step to step, and check "
    "nvidia-smi for throttling or another process."
)


def spread(step_ms: Array, first_ms: float) -> dict[str, float]:
    low, median, p90, p99, high = np.quantile(step_ms, [0, 0.5, 0.9, 0.99, 1]).tolist()
    return {"first": first_ms, "min": low, "median": median, "p90": p90, "p99": p99, "max": high}


def standard_error(step_ms: Array) -> float | None:
    """Of the mean. Steps in a row are alike, so it comes from blocks; and from how far each is from the next, so that
    a lasting change is not taken for noise."""
    if len(step_ms) < 2:
        return None
    means = [block.mean(dtype=np.float64) for block in np.array_split(step_ms, min(len(step_ms), 10))]
    return float(np.median(np.abs(np.diff(means))) / np.sqrt(len(means)))


def find_warm_up(step_ms: Array, start_up: int, steady: Array, causes: str = "") -> list[Finding]:
    if not start_up or not len(steady):
        return []
    excess = float(step_ms[:start_up].sum() - start_up * steady.mean())
    if excess < max(_WARM_UP_FLOOR_MS, 2 * float(steady.mean())):
        return []
    latency = spread(steady, float(step_ms[0]))
    return [
        Finding(
            kind="warm_up",
            title=f"Start-up took {duration(excess)}, once",
            message=f"The first {counted(start_up, 'step').removeprefix('1 ')} took "
            f"{duration(float(step_ms[:start_up].sum()))}"
            f"{causes or ': kernels are loaded, tuned or compiled and memory is allocated on first use'}. After that a "
            f"step takes {duration(latency['median'])} (from {duration(latency['min'])} to {duration(latency['max'])}; "
            f"nine in ten are under {duration(latency['p90'])}).",
            fix="Nothing, for a long job. Before you serve or time requests, run a few of each size first.",
        )
    ]


def find_live_warm_up(loop: LoopTimes) -> list[Finding]:
    excess = loop.measured[: loop.start_up].sum(axis=0) - loop.start_up * loop.mean(loop.measured)
    fetching = float(excess[Part.DATA_WAIT])
    causes = f", which includes {duration(fetching)} waiting for data" if fetching > excess.sum() / 2 > 0 else ""
    step_ms = loop.measured.sum(axis=1)
    return find_warm_up(step_ms, loop.start_up, step_ms[loop.steady], causes)


def slowest_steps(loop: LoopTimes) -> list[SlowStep]:
    step_ms = np.where(loop.timed, loop.measured.sum(axis=1), 0)
    usual = np.median(loop.base[loop.steady], axis=0)
    slow = np.flatnonzero(step_ms > _SLOW_RATIO * np.median(step_ms[loop.steady]))
    found = []
    for step in slow[np.argsort(-step_ms[slow])[:_SLOWEST]].tolist():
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


def find_shift(loop: LoopTimes) -> int | None:
    """The step from which the loop is slower for good."""
    steps = np.flatnonzero(loop.steady)
    step_ms = loop.base[steps].sum(axis=1, dtype=np.float64)
    size = max(_BLOCK, len(steps) // 200)
    blocks = len(steps) // size
    if blocks < 2 * _MIN_BLOCKS:
        return None
    # The lower of two measures, so that neither a spike nor a busy neighbour passes for a change.
    table = step_ms[: blocks * size].reshape(blocks, size)
    level = np.minimum(np.median(table, axis=1), table.mean(axis=1))
    at = int(np.argmin(np.cumsum(level - level.mean())[_MIN_BLOCKS - 2 : -_MIN_BLOCKS])) + _MIN_BLOCKS - 1
    before, after = level[:at], level[at:]
    rise = float(np.median(after) - np.median(before))
    lasting = min(np.quantile(after, 0.15), after[-2:].min()) > np.quantile(before, 0.85) + rise / 4
    if (
        not lasting
        or rise < max(_SHIFT_MS, (_SHIFT_RATIO - 1) * np.median(before))
        or rise * len(after) * size < _SHIFT_TOTAL_MS
    ):
        return None
    # A busy neighbour lets some steps through at full speed. Such a change must last longer to count.
    since = step_ms[at * size :]
    if since.sum() < _PATCHY_SHIFT_MS and np.quantile(since[size:], 0.1) < np.median(before) + rise / 4:
        return None
    near = slice((at - 1) * size, (at + 1) * size)
    slower = step_ms[near] > np.median(before) + rise / 2
    return int(steps[near][np.argmin(np.r_[0, np.cumsum(slower - 0.5)][:-1])])


def find_slowdown(loop: LoopTimes, shift: int | None) -> list[Finding]:
    if shift is None:
        return []
    later = np.arange(loop.steps) >= shift
    before, after = (loop.base[loop.steady & rows].mean(axis=0, dtype=np.float64) for rows in (~later, later))
    part, rise = Part(int((after - before).argmax())), float(after.sum() - before.sum())
    if rise <= 0:
        return []
    return [
        Finding(
            kind="slowdown",
            saved_ms=rise * int(later.sum()) / loop.steps,
            basis="measured",
            subject=part.key,
            title=f"The {loop.entry.name} loop has been slower since step {shift}",
            message=f"At step {shift} a step went from {duration(before.sum())} to {duration(after.sum())} "
            f"(+{percent(rise / before.sum())}), and stayed there. Most of that is {part.key}, which went from "
            f"{duration(before[part])} to {duration(after[part])}.",
            fix=_FIXES.get(part, _COMPUTE_FIX),
            changes="nothing",
        )
    ]
