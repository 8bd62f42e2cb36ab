"""The times of one loop's steps, sorted into what is steady and what comes now and then."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_stallwatch import _statistics as statistics
from lit_stallwatch._model import steps as columns
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.steps import COMPILE, COMPUTE, GC, OWN, Array, Cost, Part, StepTable
from lit_stallwatch._statistics import MIN_MEDIAN_VALUES


@dataclass(frozen=True, slots=True)
class Pause:
    """A kind of pause, by step."""

    ms: Array
    exposed_ms: Array  # the share of it that queued work didn't cover


class LoopTimes:
    """Arrays have one row per step. Times are in milliseconds, on the device's clock unless they say host.

    `from_first_step` says that the table begins with the job's own first step, which is always start-up.
    """

    def __init__(self, table: StepTable, number: int, entry: LoopEntry, *, from_first_step: bool = True) -> None:
        self.entry = entry
        mine = table.values[:, columns.LOOP] == number
        self.rows = np.flatnonzero(mine & ~table.flagged(columns.GAP))
        self.steps = len(self.rows)
        stored = table.values[self.rows, columns.NUMBER].astype(np.int64)
        self.numbers = stored - 1 if stored.all() else np.arange(self.steps)  # as the user's own scalars have them
        self.measured = table.device_ms[self.rows]  # as it happened, less our own work
        self.host = table.host_ms[self.rows]
        self.retries = table.values[self.rows, columns.RETRIES]
        self.power = table.values[self.rows, columns.POWER]
        self.timing_ms = table.values[self.rows, columns.TIMING]
        self.memory_mib = table.values[self.rows, columns.ALLOCATED : columns.RESIDENT + 1]
        self.first = table.flagged(columns.FIRST)[self.rows]
        self.profiled = table.flagged(columns.PROFILED)[self.rows]
        self._take_out(table, OWN, self.measured)
        self.base = self.measured.copy()  # less the pauses too
        self.pauses = {name: self._take_out(table, name, self.base) for name in (COMPILE, GC)}

        self.start_up = self._start_up(at_least=int(from_first_step))
        self.past_start = np.arange(self.steps) >= self.start_up
        unslowed = self.past_start & ~self.profiled
        self.timed = next(rows for rows in (unslowed, self.past_start, np.ones(self.steps, bool)) if rows.any())
        # A checkpoint, a collection or a compile is the job's own, however seldom it comes.
        unexplained = self.base.sum(axis=1) - self.base[:, Part.CHECKPOINT]
        self.lone_pause = statistics.lone_pause(unexplained, self.timed)
        self.steady: Array = self.timed & (np.arange(self.steps) != self.lone_pause)
        self.trusted = bool(unslowed.any())
        self.bursts = statistics.spikes(self.host[:, Part.DATA_WAIT], self.host[self.steady, Part.DATA_WAIT])
        slower = statistics.lasting_slowdown(self.base[self.steady].sum(axis=1, dtype=np.float64))
        self.growth, self.grows_in_epochs = self._growth()
        self.slower_from = None if slower is None or self.growth else int(np.flatnonzero(self.steady)[slower])

        # Gaps before the loop's first step are start-up if nothing else has run yet, and then they are columns.PAUSE.
        self.gap_rows = np.flatnonzero(mine & table.flagged(columns.GAP) & ~table.flagged(columns.PAUSE))
        self.gaps = table.device_ms[self.gap_rows]
        self.gap_steps = np.searchsorted(self.rows, self.gap_rows)  # the step that follows each
        self.named = [self._by_step(cost) for cost in table.costs if not cost.is_pause]

    def mean(self, values: Array) -> Array:
        return np.asarray(values[self.steady].mean(axis=0, dtype=np.float64))

    @cached_property
    def step_ms(self) -> float:
        return float(self.mean(self.measured).sum())

    @cached_property
    def wall_ms(self) -> float:
        """The time of the loop and its gaps, had every step been a steady one. Rare costs count wherever they fell."""
        rare = sum(float(pause.exposed_ms[self.past_start].sum()) for pause in self.pauses.values())
        rare += float(self.base[self.past_start, Part.CHECKPOINT].sum())
        usual = self.mean(self.base)
        return float((usual.sum() - usual[Part.CHECKPOINT]) * self.steps + rare + self.gaps.sum())

    @property
    def hidden_wait(self) -> Array:
        """The time of each fetch that queued work covered."""
        return np.asarray(np.maximum(self.host - self.base, 0)[:, Part.DATA_WAIT])

    @property
    def first_fetch_excess(self) -> Array:
        """What the first fetch of an epoch takes beyond the others, by step."""
        wait, others = self.base[:, Part.DATA_WAIT], self.steady & ~self.first
        usual = wait[others].mean() if others.any() else np.inf
        return np.where(self.first, np.maximum(wait - usual, 0), 0)

    def calm(self, leave_out: Array | None = None) -> Array:
        """The steady steps in which nothing out of the ordinary happened."""
        eventful = self.bursts | (self.retries > 0) | (self.base[:, Part.CHECKPOINT] > statistics.SPIKE_FLOOR_MS)
        for pause in self.pauses.values():
            eventful |= pause.ms > statistics.SPIKE_FLOOR_MS
        eventful |= False if leave_out is None else leave_out
        calm = self.steady & ~eventful & ~np.r_[False, eventful[:-1]]
        return next((rows for rows in (calm, self.steady & ~eventful) if rows.sum() >= MIN_MEDIAN_VALUES), self.steady)

    def _growth(self) -> tuple[statistics.StepGrowth | None, bool]:
        """Over the whole loop, or else from the start of each epoch."""
        steps, step_ms = np.arange(self.steps), self.base[self.steady].sum(axis=1, dtype=np.float64)
        if growth := statistics.growth_of_steps(steps[self.steady], step_ms):
            return growth, False
        in_epoch = steps - np.maximum.accumulate(steps * self.first)
        return statistics.growth_of_steps(in_epoch[self.steady], step_ms) if self.first[1:].any() else None, True

    def _steps_of(self, cost: Cost) -> tuple[Array, Array]:
        at = np.minimum(np.searchsorted(self.rows, cost.rows), self.steps - 1)
        held = self.rows[at] == cost.rows
        return at[held], cost.ms[held]

    def _take_out(self, table: StepTable, name: str, device: Array) -> Pause:
        total, exposed = np.zeros(self.steps, np.float32), np.zeros(self.steps, np.float32)
        for cost in (cost for cost in table.costs if cost.is_pause and cost.name == name):
            ms = np.bincount(*self._steps_of(cost), self.steps)
            column, usual, comparable = device[:, cost.part], 0.0, (ms == 0).sum() >= MIN_MEDIAN_VALUES
            if self.entry.device_clock and cost.part in COMPUTE:
                # The part's kernels ran during the pause, so only what it took beyond its usual time was lost.
                usual = float(np.median(column[ms == 0] if comparable else column - ms))
            lost = np.clip(column - max(usual, 0), 0, ms)
            if name == COMPILE and comparable:
                # Checking guards and the first run of new code fall outside the time that the compiler reports.
                lost = np.where(ms > 0, np.maximum(column - np.median(column[ms == 0]), 0), 0)
            device[:, cost.part] -= lost
            self.host[:, cost.part] = np.maximum(self.host[:, cost.part] - ms, 0)
            total += ms
            exposed += lost
        return Pause(total, exposed)

    def _by_step(self, cost: Cost) -> tuple[Cost, Array, Array]:
        """The cost, with its time in each step, and in each of the gaps that it ran in."""
        in_steps = np.minimum(np.bincount(*self._steps_of(cost), self.steps), self.base[:, cost.part])
        return cost, in_steps, cost.ms[np.isin(cost.rows, self.gap_rows)]

    def _start_up(self, at_least: int) -> int:
        count = statistics.start_up_steps(self.base, ~self.profiled, at_least)
        # The compiler's second look at a model, once it has seen a second size, is start-up too.
        recompiles = np.flatnonzero(self.pauses[COMPILE].ms[1:]) + 1
        if len(recompiles) == 1 and recompiles[0] < min(statistics.MAX_START_UP_STEPS, self.steps - 1):
            count = max(count, int(recompiles[0]) + 1)
        return count
