"""The step time of a graph, as it is and with changes applied."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lit_stallwatch._model.spans import merge_spans
from lit_stallwatch._model.steps import COMPUTE, Array, Part
from lit_stallwatch._replay.changes import AS_IT_IS, READY_FETCHES, Changes, ScaleKernels, ShortenHost, removing
from lit_stallwatch._replay.graph import Graph
from lit_stallwatch._replay.host import EVENT_US_RANGE, HostTimes
from lit_stallwatch._replay.simulator import Moment, Outcome, simulate

# The weights of the calibration: how far a replayed step is expected to be off, and how far the logarithm
# of the profiler's cost is, when it is a guess and when other parts of the same step have shown it.
_STEP_SPREAD, _COST_SPREAD, _MEASURED_COST_SPREAD = 0.005, 0.5, 0.1
# These keep a bad fit from running away. A GPU's clock differs by under a tenth between steps of one run.
_STALL_SCALE_RANGE, _KERNEL_SCALE_RANGE = (0.3, 1.3), (0.9, 1.1)
_MIN_MEASURED_SHARE = 0.4  # of the kernels' time, in the parts from which the GPU's clock is worked out
_IDLE_POWER = 1 / 6  # of its limit, which an H100 was measured to draw while it waits for work at its full clock


@dataclass(frozen=True, slots=True)
class UnprofiledTimes:
    """What is known of steps with no profiler. Times are means, by part."""

    host_ms: Array  # NaN where it is not known
    device_ms: Array | None = None
    power: float | None = None  # as a share of the GPU's limit
    calm: bool = False  # the steps had no rare stall
    timing_ms: float = 0.0  # of the host's time, which the job would not spend unwatched
    workers_ms: float | None = None  # the loader's workers can't deliver batches more often than this
    window_was_sampled: bool = False  # which slows its Python more than the profiler alone does


class Replay:
    """Replays one graph.

    `weights` has the stalls that are rarer in the run than in the graph: their true rate over its rate.
    `step_ms` was measured with no profiler, on the same steps as `timed` if that is given.
    """

    def __init__(
        self, graph: Graph, weights: dict[int, float], step_ms: float | None, timed: UnprofiledTimes | None = None
    ) -> None:
        self.graph = graph
        self.times = HostTimes(graph, timed.host_ms, sampled=timed.window_was_sampled) if timed else HostTimes(graph)
        self._rare: dict[float, Changes] = defaultdict(frozenset)
        for stall, weight in weights.items():
            self._rare[round(weight, 3)] |= removing([stall])
        self._calm = removing(weights)
        self._take_off_profiler(self.times.event_us)
        self.error: float | None = None  # of the unedited replay against the measured step, as a share of it
        self._stall_scale = self._kernel_scale = 1.0
        self._shortest_at_full_clock_ms = self._workers_ms = 0.0
        self._every_stall = removing({action.stall for action in graph.actions})
        self._device_alone = self._every_stall | {ShortenHost((1.0,) * len(graph.actions))}
        if timed and timed.device_ms is not None:
            self._kernel_scale = self._measure_kernels(timed.device_ms)
        self.device_ms = self._run(self._device_alone)
        if step_ms:
            self._calibrate(step_ms, self._calm if timed and timed.calm else AS_IT_IS)
        if timed and timed.power:
            working = (min(timed.power, 1) - _IDLE_POWER) / (1 - _IDLE_POWER)
            self._shortest_at_full_clock_ms = working * self.step_ms(self._calm)
        if timed and timed.timing_ms:
            self._take_off_profiler(self.event_us, timed.timing_ms)
        if timed and timed.workers_ms:
            self._workers_ms = min(timed.workers_ms, self.step_ms())

    def step_ms(self, changes: Changes = AS_IT_IS) -> float:
        return self._never_starved_ms(changes) + self.held_by_workers_ms(changes)

    def held_by_workers_ms(self, changes: Changes) -> float:
        """What a step would wait for workers that keep up now, but not with a shorter step."""
        least_ms = max(change.least_step_ms for change in changes) if changes >= READY_FETCHES else self._workers_ms
        return max(least_ms - self._never_starved_ms(changes), 0.0)

    def throttled_ms(self, changes: Changes) -> float:
        """What the power limit takes back. The same work in less time draws more, and power goes as the clock cubed."""
        demand = self._shortest_at_full_clock_ms / max(self._at_full_clock_ms(changes), 1e-9)
        if demand > 1 and (scaled := frozenset(change for change in changes if isinstance(change, ScaleKernels))):
            demand *= self._run(scaled | self._device_alone) / max(self.device_ms, 1e-9)  # less work takes less energy
        if demand <= 1:
            return 0.0
        return self._run(changes | self._calm | {ScaleKernels(demand ** (1 / 3))}) - self._run(changes | self._calm)

    def as_traced_ms(self) -> float:
        """The replayed step with the profiler's cost left in."""
        host_us = [action.host_us for action in self.graph.actions]
        return simulate(self.graph, host_us, [1.0] * len(host_us)).lap_us / self.graph.steps / 1e3

    def gain_ms(self, changes: Changes, after: Changes = AS_IT_IS) -> float:
        return max(self.step_ms(after) - self.step_ms(changes), 0.0)

    def moments(self, changes: Changes = AS_IT_IS) -> list[Moment]:
        """When each action happens, lap after lap."""
        return self._simulate(changes, record=True).moments

    def parts_ms(self, changes: Changes = AS_IT_IS) -> Array:
        """The breakdown of a step on the device's clock."""
        clock = np.array([0.0, *(moment.clock for moment in self.moments(changes))])
        lap = np.diff(clock[-len(self.graph.actions) - 1 :])
        return np.bincount([action.part for action in self.graph.actions], lap, len(Part)) / self.graph.steps / 1e3

    def idle_gain_ms(self, changes: Changes, after: Changes = AS_IT_IS) -> float:
        """The part of the gain in which the device now stands idle. The rest is work that shrinks or overlaps."""
        return max(self.gain_ms(changes, after) - max(self._busy_ms(after) - self._busy_ms(changes), 0), 0.0)

    def _busy_ms(self, changes: Changes) -> float:
        lap = zip(self.graph.actions, self.moments(changes)[-len(self.graph.actions) :], strict=True)
        spans = np.array(sorted((moment.work_start, moment.work_end) for action, moment in lap if action.work))
        start, end = merge_spans(*spans.T)
        return float((end - start).sum()) / self.graph.steps / 1e3

    def _never_starved_ms(self, changes: Changes) -> float:
        return self._at_full_clock_ms(changes) + self.throttled_ms(changes)

    def _at_full_clock_ms(self, changes: Changes) -> float:
        calm = changes | self._calm
        ms = base = self._run(calm)
        for weight, stalls in self._rare.items():
            ms += weight * (self._run(calm - (stalls - changes)) - base)
        if self._stall_scale == 1:
            return ms
        unstalled = self._run(changes | self._every_stall)
        return unstalled + max(ms - unstalled, 0) * self._stall_scale

    def _take_off_profiler(self, event_us: float, timing_ms: float = 0.0) -> None:
        host = self.times.without_profiler(event_us)
        self.event_us = event_us
        self.host_us: Array = self.times.without_timer(host, timing_ms) if timing_ms else host  # for each action
        self._known: dict[Changes, float] = {}

    def _run(self, changes: Changes) -> float:
        if changes not in self._known:
            self._known[changes] = self._simulate(changes).lap_us / self.graph.steps / 1e3
        return self._known[changes]

    def _simulate(self, changes: Changes, *, record: bool = False) -> Outcome:
        graph, host = self.graph, self.host_us
        left = np.maximum(host - sum(change.host_us_saved(graph, host) for change in changes), 0)
        scales = np.full(len(host), self._kernel_scale) * math.prod(change.kernel_scale(graph) for change in changes)
        return simulate(graph, left.tolist(), scales.tolist(), {change.stall for change in changes}, record=record)

    def _measure_kernels(self, measured_ms: Array) -> float:
        """A GPU's clock may be another in a window. A part in which it never idles shows by how much."""
        replayed = self.parts_ms(self._calm)
        queued = self.parts_ms(self._device_alone)
        busy = [part for part in COMPUTE if abs(replayed[part] - queued[part]) < _STEP_SPREAD * queued[part]]
        if queued[busy].sum() <= _MIN_MEASURED_SHARE * queued.sum():
            return 1.0
        return float(np.clip(measured_ms[busy].sum() / replayed[busy].sum(), *_KERNEL_SCALE_RANGE))

    def _calibrate(self, step_ms: float, measured: Changes) -> None:
        """Moves the profiler's cost as far from what was expected as the measured step gives reason to."""
        expected, spread = self.event_us, _MEASURED_COST_SPREAD if self.times.cost_measured else _COST_SPREAD

        def misfit(event_us: float) -> float:
            self._take_off_profiler(event_us)
            off = (self.step_ms(measured) / step_ms - 1) / _STEP_SPREAD
            return off**2 + (math.log(event_us / expected) / spread) ** 2

        best, least = expected, misfit(expected)
        for factor in (2.0, 1.5, 1.25, 1.12, 1.06, 1.03):
            for tried in np.clip([best * factor, best / factor], *EVENT_US_RANGE).tolist():
                if (found := misfit(tried)) < least:
                    best, least = tried, found
                    break
        self._take_off_profiler(best)
        replayed = self.step_ms(measured)
        self.error = replayed / step_ms - 1
        # With no stall, a step is a sum of measured times. So what is left over is put down to the stalls.
        if replayed - (unstalled := self._run(self._every_stall)) > 1e-6:
            self._stall_scale = float(np.clip((step_ms - unstalled) / (replayed - unstalled), *_STALL_SCALE_RANGE))
