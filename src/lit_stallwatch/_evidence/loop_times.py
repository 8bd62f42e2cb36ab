"""One loop's share of the always-on record, sorted into what is steady and what comes now and then."""

from dataclasses import dataclass

import numpy as np

from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.steps import (
    COMPILE,
    COMPUTE,
    FIRST,
    GAP,
    GC,
    LOOP,
    OWN,
    PAUSE,
    POWER,
    PROFILED,
    RETRIES,
    TIMING,
    Array,
    Cost,
    Part,
    StepTable,
)
from lit_stallwatch._words import duration

_START_UP_RATIO, _UNMATCHED_RATIO = 1.5, 1.1
_MAX_START_UP_STEPS = 10
_BURST_RATIO, _BURST_MS = 3.0, 2.0
_STEPS_TO_TELL_A_PAUSE = 10
_PAUSE_MS, _PAUSE_SHARE = 100.0, 0.01  # a shorter one, or one that is lost in the run, is ordinary noise


@dataclass(frozen=True, slots=True)
class Pause:
    """A kind of pause, by step."""

    ms: Array
    exposed_ms: Array  # the share of it that queued work didn't cover


def find_bursts(fetch_ms: Array, steady: Array | slice) -> Array:
    return np.asarray(fetch_ms > _BURST_RATIO * np.median(fetch_ms[steady]) + _BURST_MS)


def find_lone_pause(step_ms: Array, timed: Array) -> int | None:
    """A step that is longer than any other by far, as after Ctrl-Z or a breakpoint. It says nothing of the others."""
    steps = np.flatnonzero(timed)
    if len(steps) < _STEPS_TO_TELL_A_PAUSE:
        return None
    second, longest = steps[np.argsort(step_ms[steps])[-2:]]
    excess = step_ms[longest] - step_ms[second]
    stands_out = step_ms[longest] > _BURST_RATIO * step_ms[second] and excess > _PAUSE_MS
    return int(longest) if stands_out and excess > _PAUSE_SHARE * step_ms[steps].sum() else None


def pause_caveat(step: int, loop: str, ms: float) -> str:
    return (
        f"Step {step} of the {loop} loop took {duration(ms)}, far longer than any other. It is taken for a pause, and "
        "is left out of the means."
    )


class LoopTimes:
    """Arrays have one row per step. Times are in milliseconds, on the device's clock unless they say host."""

    def __init__(self, table: StepTable, number: int, entry: LoopEntry) -> None:
        self.entry = entry
        mine = table.values[:, LOOP] == number
        self.rows = np.flatnonzero(mine & ~table.flagged(GAP))
        self.steps = len(self.rows)
        self.measured = table.device_ms[self.rows]  # as it happened, less our own work
        self.host = table.host_ms[self.rows]
        self.retries = table.values[self.rows, RETRIES]
        self.power = table.values[self.rows, POWER]
        self.timing_ms = table.values[self.rows, TIMING]
        self.first = table.flagged(FIRST)[self.rows]
        self.profiled = table.flagged(PROFILED)[self.rows]
        self._take_out(table, OWN, self.measured)
        self.base = self.measured.copy()  # less the pauses too
        self.pauses = {name: self._take_out(table, name, self.base) for name in (COMPILE, GC)}

        self.start_up = self._start_up()
        self.past_start = np.arange(self.steps) >= self.start_up
        unslowed = self.past_start & ~self.profiled
        self.timed = next(rows for rows in (unslowed, self.past_start, np.ones(self.steps, bool)) if rows.any())
        # A checkpoint, a collection or a compile is the job's own, however seldom it comes.
        unexplained = self.base.sum(axis=1) - self.base[:, Part.CHECKPOINT]
        self.lone_pause = find_lone_pause(unexplained, self.timed)
        self.steady: Array = self.timed & (np.arange(self.steps) != self.lone_pause)
        self.trusted = bool(unslowed.any())
        self.bursts = find_bursts(self.host[:, Part.DATA_WAIT], self.steady)

        # Gaps before the loop's first step are start-up if nothing else has run yet, and then they are PAUSE.
        self.gap_rows = np.flatnonzero(mine & table.flagged(GAP) & ~table.flagged(PAUSE))
        self.gaps = table.device_ms[self.gap_rows]
        self.gap_steps = np.searchsorted(self.rows, self.gap_rows)  # the step that follows each
        self.named = [self._by_step(cost) for cost in table.costs if not cost.is_pause]

    def mean(self, values: Array) -> Array:
        return np.asarray(values[self.steady].mean(axis=0, dtype=np.float64))

    @property
    def step_ms(self) -> float:
        return float(self.mean(self.measured).sum())

    @property
    def wall_ms(self) -> float:
        """Of the loop and its gaps, had every step been a steady one. Rare costs count wherever they fell."""
        rare = sum(float(pause.exposed_ms[self.past_start].sum()) for pause in self.pauses.values())
        rare += float(self.base[self.past_start, Part.CHECKPOINT].sum())
        usual = self.mean(self.base)
        return float((usual.sum() - usual[Part.CHECKPOINT]) * self.steps + rare + self.gaps.sum())

    @property
    def hiccup_ms(self) -> Array:
        """What each part's slowest step adds to its mean, beyond what the next slowest would."""
        steady = self.measured[self.steady]
        return np.asarray(np.ptp(np.sort(steady, axis=0)[-2:], axis=0) / len(steady))

    def calm(self, leave_out: Array | None = None) -> Array:
        """The steady steps in which nothing out of the ordinary happened."""
        eventful = self.bursts | (self.retries > 0) | (self.base[:, Part.CHECKPOINT] > _BURST_MS)
        for pause in self.pauses.values():
            eventful |= pause.ms > _BURST_MS
        eventful |= False if leave_out is None else leave_out
        calm = self.steady & ~eventful & ~np.r_[False, eventful[:-1]]
        return next(
            rows for rows in (calm, self.steady & ~eventful, self.steady) if rows.sum() >= 3 or rows is self.steady
        )

    def _steps_of(self, cost: Cost) -> tuple[Array, Array]:
        at = np.minimum(np.searchsorted(self.rows, cost.rows), self.steps - 1)
        held = self.rows[at] == cost.rows
        return at[held], cost.ms[held]

    def _take_out(self, table: StepTable, name: str, device: Array) -> Pause:
        total, exposed = np.zeros(self.steps, np.float32), np.zeros(self.steps, np.float32)
        for cost in (cost for cost in table.costs if cost.is_pause and cost.name == name):
            ms = np.bincount(*self._steps_of(cost), self.steps)
            column, usual = device[:, cost.part], 0.0
            if self.entry.device_clock and cost.part in COMPUTE:
                # The part's kernels ran during the pause, so only what it took beyond its usual time was lost.
                usual = float(np.median(column[ms == 0]) if (ms == 0).sum() >= 3 else np.median(column - ms))
            lost = np.clip(column - max(usual, 0), 0, ms)
            if name == COMPILE and (ms == 0).sum() >= 3:
                # Checking guards and the first run of new code fall outside the time that the compiler reports.
                lost = np.where(ms > 0, np.maximum(column - np.median(column[ms == 0]), 0), 0)
            device[:, cost.part] -= lost
            self.host[:, cost.part] = np.maximum(self.host[:, cost.part] - ms, 0)
            total += ms
            exposed += lost
        return Pause(total, exposed)

    def _by_step(self, cost: Cost) -> tuple[Cost, Array, Array]:
        """With its time in each step, and in each of the gaps that it ran in."""
        in_steps = np.minimum(np.bincount(*self._steps_of(cost), self.steps), self.base[:, cost.part])
        return cost, in_steps, cost.ms[np.isin(cost.rows, self.gap_rows)]

    def _start_up(self) -> int:
        """The first step, and those after it that are still slow for a reason that isn't the loader or a recompile."""
        work = (self.base.sum(axis=1) - self.base[:, [Part.DATA_WAIT, Part.CHECKPOINT]].sum(axis=1))[1:]
        timed, compiled = ~self.profiled[1:], self.pauses[COMPILE].ms[1:] > 0
        if timed.sum() < 4:
            return min(self.steps - 1, 1)
        limit = _START_UP_RATIO * np.quantile(work[timed][: 10 * _MAX_START_UP_STEPS], 0.75)
        slow = ((work > limit) & ~compiled)[: min(_MAX_START_UP_STEPS, self.steps // 4)]
        count = 1 + int(np.argmin(np.r_[slow, False]))
        # Workers may still be starting, with a quick step in between. No later step is then nearly as slow.
        early, whole = min(len(slow), _MAX_START_UP_STEPS // 2), work + self.base[1:, Part.DATA_WAIT]
        if len(later := whole[early:][timed[early:]][: 10 * _MAX_START_UP_STEPS]) >= 2 * _MAX_START_UP_STEPS:
            beyond = max(_UNMATCHED_RATIO * later.max(), 2 * later.max() - np.median(later))
            unmatched = (whole > beyond) & timed & ~compiled
            count = max([count, *(np.flatnonzero(unmatched[:early]) + 2).tolist()])
        # The compiler's second look at a model, once it has seen a second size, is start-up too.
        recompiles = np.flatnonzero(compiled) + 1
        if len(recompiles) == 1 and recompiles[0] < min(_MAX_START_UP_STEPS, self.steps - 1):
            count = max(count, int(recompiles[0]) + 1)
        return count
