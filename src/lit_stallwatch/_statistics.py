"""One rule for each statistical idea: a spike, a one-off, start-up, a lasting slowdown, growth, and noise.

Times are in milliseconds. Traces, journals and the running job all go through these same rules.
"""

from collections.abc import Sequence

import numpy as np

from lit_stallwatch._model.steps import Array, Part

# A spike is this many times the usual value, plus a floor. Both are choices: a time slice that is lost to another
# process adds a millisecond or two, and may double a short time, but a loader that runs dry adds far more.
_SPIKE_RATIO, SPIKE_FLOOR_MS = 3.0, 2.0
# A value stands apart if it lies twice as far above the median as any other, and is a tenth larger. Both are choices:
# the first suits values that scatter, and the second those that hardly do.
_APART_DISTANCE, _APART_RATIO = 2.0, 1.1
# Choices: a one-off that is shorter than a blink, or under 1% of the run, changes no figure enough to mention.
_PAUSE_MS, _PAUSE_SHARE = 100.0, 0.01
# A choice: among fewer values, a cost that comes every few steps may well be seen only once.
_STEPS_TO_TELL = 10
# A choice: kernels are loaded and tuned in the first two or three steps, and workers take a few more to start.
MAX_START_UP_STEPS = 10
SLOW_RATIO = 1.5  # a choice: a step this much longer than the others is slow, beyond the usual scatter
# A cost that comes now and then must be this long to be a finding. A choice: more than Lightning's own bookkeeping.
EVENT_FLOOR_MS = 20.0
NOISE_ERRORS = 2.5  # standard errors of a difference, which chance exceeds about once in a hundred
GOLDEN_RATIO = 0.6180339887  # its multiples fall in no regular pattern, so they keep in step with no period of a job's
_REFERENCE_STEPS = 100  # a choice: enough to know the usual step, and near enough to the start to be like it
# A slowdown is judged on blocks of steps, so that no spike passes for one. These are choices: the shortest block whose
# median is steady, the fewest blocks on each side, and the most, which bounds the work on a long run.
_BLOCK_STEPS, _MIN_BLOCKS, _MAX_BLOCKS = 10, 3, 200
# Choices: the speed of a shared host drifts by up to a fifth, and a user can't notice less than 0.4 s in all.
_SLOWDOWN_SHARE, _SLOWDOWN_TOTAL_MS = 0.2, 400.0
_GROWTH_BLOCKS = 5  # a choice: enough that a cache which has filled in the last fifth of a run is seen to have
_PATCHY_SLOWDOWN_MS = 10_000.0  # a choice: longer than most spells in which a neighbour takes the machine


def spikes(values: Array, usual: Array) -> Array:
    """Marks the values that are several times the median of `usual`."""
    return np.asarray(values > _SPIKE_RATIO * np.median(usual) + SPIKE_FLOOR_MS)


def long_events(values: Array, usual: Array) -> Array:
    """Marks the values in which something has happened that takes long enough to be named, column by column."""
    median = np.median(usual, axis=0)
    return np.asarray(values > np.maximum(SLOW_RATIO * median, median + EVENT_FLOOR_MS))


def _stands_apart(values: Array, others: Array) -> Array:
    usual, largest = np.median(others), others.max()
    return np.asarray(values > max(usual + _APART_DISTANCE * (largest - usual), _APART_RATIO * largest))


def without_one_off(values: Array) -> Array:
    """Any machine hiccups once. If the largest value stands apart from the rest, it becomes the second largest."""
    others = np.sort(values)[:-1]
    return np.asarray(np.minimum(values, others[-1])) if len(others) and _stands_apart(values, others).any() else values


def lone_pause(step_ms: Array, timed: Array) -> int | None:
    """The one timed step that is a long one-off, as after Ctrl-Z or a breakpoint, if there is one."""
    times = step_ms[timed]
    if len(times) < _STEPS_TO_TELL:
        return None
    excess = (times - without_one_off(times)) * spikes(times, times)
    matters = excess.max() > max(_PAUSE_MS, _PAUSE_SHARE * times.sum())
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
    later = early + np.flatnonzero(timed[early:])[:_REFERENCE_STEPS]
    if not len(later):
        return min(at_least, len(whole) - 1)
    slow = work[at_least:early] > SLOW_RATIO * np.quantile(work[later], 0.75)
    count = min(at_least + int(np.argmin(np.r_[slow, False])), len(whole) - 1)
    # Workers may still be starting, with a quick step in between. No later step is then nearly as slow.
    # With few later steps to show that, only the very first step is a candidate, and it must be a spike.
    sure = len(later) >= 2 * _STEPS_TO_TELL
    early = MAX_START_UP_STEPS // 2 + at_least if sure else min(early, 1)
    others = whole[early:][timed[early:]][:_REFERENCE_STEPS]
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
    if rise < max(SPIKE_FLOOR_MS, _SLOWDOWN_SHARE * usual, _SLOWDOWN_TOTAL_MS / len(after) / size):
        return None
    # It has lasted if nearly all later blocks, and the last two, lie clear of nearly all earlier ones.
    if min(np.quantile(after, 0.15), after[-2:].min()) <= np.quantile(before, 0.85) + rise / 4:
        return None
    # A busy neighbour lets some steps through at full speed. Such a change must last longer to count.
    since = step_ms[at * size :]
    if since.sum() < _PATCHY_SLOWDOWN_MS and np.quantile(since[size:], 0.1) < usual + rise / 4:
        return None
    slower = step_ms[(at - 1) * size : (at + 1) * size] > usual + rise / 2
    return (at - 1) * size + int(np.argmin(np.r_[0, np.cumsum(slower - 0.5)][:-1]))


def steady_growth(steps: Array, values: Array, unknown_at: Sequence[int] = ()) -> float | None:
    """The rise for each step, if the values read at those steps have risen all along and are rising still.

    The change between two readings is left out where one of the steps `unknown_at` lies between them.
    """
    known = np.diff(np.searchsorted(np.sort(unknown_at), steps)) == 0
    steps, values = (np.cumsum(np.r_[0, np.diff(each)[known]]) for each in (steps, values))
    if len(steps) < _GROWTH_BLOCKS * 3:
        return None
    # The first block is left out: allocators are still filling their pools then.
    blocks = np.array_split(np.column_stack([steps, values]).astype(np.float64), _GROWTH_BLOCKS)
    middles = np.array([*(np.median(block, axis=0) for block in blocks[1:]), blocks[-1][-1]])
    slopes = np.diff(middles[:, 1]) / np.maximum(np.diff(middles[:, 0]), 1)
    usual = float(np.median(slopes))
    return usual if usual > 0 and slopes.min() > usual / 2 else None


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
