"""One rule for each statistical idea: a spike, a one-off, start-up, a lasting slowdown, growth, and noise.

Times are in milliseconds. Traces, journals and the running job all go through these same rules.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_stallwatch._model.steps import Array, Part

# A time slice that is lost to another process adds a millisecond or two, and may double a short time.
_SPIKE_RATIO, SPIKE_FLOOR_MS = 3.0, 2.0
SLOW_RATIO = 1.5  # of a slow step to the usual one
EVENT_FLOOR_MS = 20.0  # for a cost that comes now and then: more than Lightning's own bookkeeping takes
RUN_FLOOR_MS = 100.0  # a cost that comes to less in the whole run is not mentioned
MIN_NOTED_SAVING = 0.01  # of the run: about what a saving can be off by
MIN_MEDIAN_VALUES = 3  # the fewest whose median is not one of their extremes
MIN_STEPS_FOR_ONE_OFF = 10  # among fewer, a cost that comes every few steps may well be seen only once
MAX_START_UP_STEPS = 10  # kernels are loaded and tuned in the first two or three, and workers take a few more to start
NOISE_ERRORS = 2.5  # standard errors of a difference, which chance exceeds about once in a hundred
GOLDEN_RATIO = 0.6180339887  # its multiples fall in no regular pattern, so they keep in step with no period of a job's
_MIN_PAUSE_SHARE_OF_RUN = 0.01
_USUAL_STEPS_AFTER_START = 100
# A slowdown is judged on blocks of steps, so that no spike passes for one.
_BLOCK_STEPS, _MIN_BLOCKS, _MAX_BLOCKS = 10, 3, 200
_MIN_SLOWDOWN_SHARE, _MIN_SLOWDOWN_TOTAL_MS = 0.2, 400.0  # the speed of a shared host drifts by up to a fifth
_MIN_PATCHY_SLOWDOWN_MS = 10_000.0
_GROWTH_BLOCKS = 5
_STEP_GROWTH_BLOCKS, _MIN_STEPS_IN_BLOCK = 10, 3
_MIN_STEP_GROWTH_SHARE, _MIN_STEP_GROWTH_MS, _LARGE_GROWTH_RATIO = 0.3, 0.5, 2.5


class StepGrowth(NamedTuple):
    first_ms: float  # what a step took before it had grown
    last_ms: float
    per_step_ms: float
    share: float  # of the mean step, what the growth has added


def spikes(values: Array, usual: Array) -> Array:
    """Marks the values that are several times the median of `usual`."""
    return np.asarray(values > _SPIKE_RATIO * np.median(usual) + SPIKE_FLOOR_MS)


def long_events(values: Array, usual: Array) -> Array:
    """Marks the values in which something has happened that takes long enough to be named, column by column."""
    median = np.median(usual, axis=0)
    return np.asarray(values > np.maximum(SLOW_RATIO * median, median + EVENT_FLOOR_MS))


def _stands_apart(values: Array, others: Array) -> Array:
    """Marks the values that lie twice as far above the median as all `others` do, and are a tenth larger."""
    usual, largest = np.median(others), others.max()
    return np.asarray(values > max(usual + 2 * (largest - usual), 1.1 * largest))


def without_one_off(values: Array) -> Array:
    """Any machine pauses once. If the largest value stands apart from the rest, it becomes the second largest."""
    others = np.sort(values)[:-1]
    return np.asarray(np.minimum(values, others[-1])) if len(others) and _stands_apart(values, others).any() else values


def lone_pause(step_ms: Array, timed: Array) -> int | None:
    """The one timed step that is a long one-off, as after Ctrl-Z or a breakpoint, if there is one."""
    times = step_ms[timed]
    if len(times) < MIN_STEPS_FOR_ONE_OFF:
        return None
    excess = (times - without_one_off(times)) * spikes(times, times)
    matters = excess.max() > max(RUN_FLOOR_MS, _MIN_PAUSE_SHARE_OF_RUN * times.sum())
    pause = int(np.flatnonzero(timed)[excess.argmax()])
    return pause if matters and not _recurs_untimed(step_ms, pause, timed) else None


def _recurs_untimed(step_ms: Array, pause: int, timed: Array) -> bool:
    """Whether two untimed steps were about as long, each by itself. Those that we slow come several in a row."""
    middle, ms = step_ms[1:-1], step_ms[pause]
    is_alike = (middle < SLOW_RATIO * ms) & (ms < SLOW_RATIO * middle)
    stands_out = middle > _SPIKE_RATIO * np.maximum(step_ms[:-2], step_ms[2:])
    return int((is_alike & stands_out & ~timed[1:-1]).sum()) > 1


def start_up_steps(parts_ms: Array, timed: Array, at_least: int = 0) -> int:
    """How many of the first steps are start-up. `parts_ms` has a row for each, and `timed` marks those to trust."""
    whole = parts_ms.sum(axis=1) - parts_ms[:, Part.CHECKPOINT]
    work = whole - parts_ms[:, Part.DATA_WAIT]  # a loader that stalls in bursts is not start-up
    early = min(MAX_START_UP_STEPS, len(whole) // 2)
    later = early + np.flatnonzero(timed[early:])[:_USUAL_STEPS_AFTER_START]
    if not len(later):
        return min(at_least, len(whole) - 1)
    slow = work[at_least:early] > SLOW_RATIO * np.quantile(work[later], 0.75)
    count = min(at_least + int(np.argmin(np.r_[slow, False])), len(whole) - 1)
    # Workers may still be starting, with a quick step in between. No later step is then nearly as slow.
    # With few later steps to show that, only the very first step is a candidate, and it must be a spike.
    sure = len(later) >= 2 * MIN_STEPS_FOR_ONE_OFF
    early = MAX_START_UP_STEPS // 2 + at_least if sure else min(early, 1)
    others = whole[early:][timed[early:]][:_USUAL_STEPS_AFTER_START]
    apart = _stands_apart(whole, others) & timed & (sure | spikes(whole, others))
    return int(max([count, *(np.flatnonzero(apart[:early]) + 1)]))


def lasting_slowdown(step_ms: Array) -> int | None:
    """The index from which the steps are slower for good, if there is one."""
    size = max(_BLOCK_STEPS, len(step_ms) // _MAX_BLOCKS)
    blocks = len(step_ms) // size
    if blocks < 2 * _MIN_BLOCKS:
        return None
    # A block's level is the lower of two measures, so that neither a spike nor a busy neighbour passes for a change.
    table = step_ms[: blocks * size].reshape(blocks, size)
    level = np.minimum(np.median(table, axis=1), table.mean(axis=1))
    at = int(np.argmin(np.cumsum(level - level.mean())[_MIN_BLOCKS - 2 : -_MIN_BLOCKS])) + _MIN_BLOCKS - 1
    before, after = level[:at], level[at:]
    rise = float(np.median(after) - (usual := np.median(before)))
    if rise < max(SPIKE_FLOOR_MS, _MIN_SLOWDOWN_SHARE * usual, _MIN_SLOWDOWN_TOTAL_MS / len(after) / size):
        return None
    # It has lasted if nearly all later blocks, and the last two, lie clear of nearly all earlier ones.
    if min(np.quantile(after, 0.15), after[-2:].min()) <= np.quantile(before, 0.85) + rise / 4:
        return None
    # A busy neighbour lets some steps through at full speed. Such a change must last longer to count.
    since = step_ms[at * size :]
    if since.sum() < _MIN_PATCHY_SLOWDOWN_MS and np.quantile(since[size:], 0.1) < usual + rise / 4:
        return None
    slower = step_ms[(at - 1) * size : (at + 1) * size] > usual + rise / 2
    return (at - 1) * size + int(np.argmin(np.r_[0, np.cumsum(slower - 0.5)][:-1]))


def growth_of_steps(ages: Array, step_ms: Array, stride: int = 1, *, has_cause: bool = False) -> StepGrowth | None:
    """If the steps grow all along with their `ages`, which count steps. Each of them stands for `stride` steps.

    Where the growth `has_cause`, any rise that is large enough counts, however uneven.
    """
    size = len(ages) // _STEP_GROWTH_BLOCKS
    if size < _MIN_STEPS_IN_BLOCK:
        return None
    # A block's level is one of its quickest steps, which a busy neighbour moves least.
    blocks = np.argsort(ages, kind="stable")[-size * _STEP_GROWTH_BLOCKS :].reshape(-1, size)
    at, level = (np.sort(each[blocks], axis=1)[:, size // 8].astype(np.float64) for each in (ages, step_ms))
    first, second = np.triu_indices(len(at), 1)
    slopes = (level[second] - level[first]) / np.maximum(at[second] - at[first], 1)
    slope = float(np.median(slopes))
    rise, line = slope * (at[-1] - at[0]), slope * at + np.median(level - slope * at)
    least_ms = max(_MIN_STEP_GROWTH_SHARE * level[0], 2 * _MIN_SLOWDOWN_TOTAL_MS / len(ages) / stride)
    if rise < max(least_ms, _MIN_STEP_GROWTH_MS):
        return None
    # A machine's own speed wanders, so a small rise must be smoother than a large one. And it must be no jump.
    jumps = (
        np.repeat([np.median(level[:cut]), np.median(level[cut:])], [cut, len(at) - cut]) for cut in range(1, len(at))
    )
    misfit, jump_misfit = np.abs(level - line).mean(), min(np.abs(level - jump).mean() for jump in jumps)
    is_large = level[-len(at) // 3 :].min() > _LARGE_GROWTH_RATIO * level[0]
    is_even = (slopes > 0).mean() >= (0.75 if is_large else 0.9) and misfit <= jump_misfit * (1.25 if is_large else 0.6)
    if not (is_even or has_cause):
        return None
    first_ms = max(level[0] - at[0] * min(slope, max(np.median(slopes[second < 4]), 0)), level[0] / 10)
    mean_ms = level.mean() + slope * (ages.mean() - at.mean())
    return StepGrowth(
        float(first_ms), float(level[-1] + slope * (ages.max() - at[-1])), slope / stride, float(1 - first_ms / mean_ms)
    )


def steady_growth(steps: Array, values: Array, unknown_at: Sequence[int] = ()) -> float | None:
    """The rise for each step, if the values read at those steps have risen all along and are rising still.

    The change between two readings is left out where one of the steps `unknown_at` lies between them.
    """
    steps, values = (np.cumsum(np.r_[0, each]) for each in _known_changes(steps, values, unknown_at))
    if len(steps) < _GROWTH_BLOCKS * 3:
        return None
    # The first block is left out: allocators are still filling their pools then.
    blocks = np.array_split(np.column_stack([steps, values]).astype(np.float64), _GROWTH_BLOCKS)
    middles = np.array([*(np.median(block, axis=0) for block in blocks[1:]), blocks[-1][-1]])
    slopes = np.diff(middles[:, 1]) / np.maximum(np.diff(middles[:, 0]), 1)
    usual = float(np.median(slopes))
    return usual if usual > 0 and slopes.min() > usual / 2 else None


def swing_around(growth: float, steps: Array, values: Array, unknown_at: Sequence[int] = ()) -> float:
    """How far the change between two readings strays from a `growth` for each step. One change in ten strays more."""
    passed, changes = _known_changes(steps, values, unknown_at)
    return float(np.quantile(np.abs(changes - growth * passed), 0.9))


def _known_changes(steps: Array, values: Array, unknown_at: Sequence[int]) -> tuple[Array, Array]:
    known = np.diff(np.searchsorted(np.sort(unknown_at), steps)) == 0
    return np.diff(steps)[known], np.diff(values)[known]


def spread(step_ms: Array, first_ms: float) -> dict[str, float]:
    low, median, p90, p99, high = np.quantile(step_ms, [0, 0.5, 0.9, 0.99, 1]).tolist()
    return {"first": first_ms, "min": low, "median": median, "p90": p90, "p99": p99, "max": high}


def standard_error(step_ms: Array) -> float | None:
    """The standard error of the mean step.

    Neighbouring steps are alike, so it comes from the means of ten blocks. It uses the distance from each block to the
    next, so that a lasting change is not taken for noise.
    """
    if len(step_ms) < 2:
        return None
    means = [block.mean(dtype=np.float64) for block in np.array_split(step_ms, min(len(step_ms), 10))]
    return float(np.median(np.abs(np.diff(means))) / np.sqrt(len(means)))
