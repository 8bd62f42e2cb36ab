"""Finds the lines of slow steps that come too seldom to fall in a window, such as a request in every fiftieth.

A loop with no such steps is never sampled here. Nor is one whose slow steps are too far apart to matter. Otherwise
coarse samples are taken until a few more have passed, and only those from the slow parts of those steps are kept. On a
busy machine those may all be hiccups, so sampling starts again for a step that is far slower than they were.
"""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._model.samples import Spike, SpikeSamples
from lit_stallwatch._model.steps import FLAGS, HOST, HOST_PAUSES, LOOP, RETRIES, Array, Part
from lit_stallwatch._record.probe import LoopState, Probe, Stage
from lit_stallwatch._record.sampling.stacks import COARSE_S, compacted
from lit_stallwatch._record.sampling.thread import SamplingThread
from lit_stallwatch._record.timer import RECENT_STEPS, TimedRows
from lit_stallwatch._statistics import long_events

_SPIKES_PER_STRETCH = 8
_MAX_SAMPLING_S = 120.0  # over all stretches
_MAX_GAP_TIMES_SPIKE = 100  # a slow step that comes again later than this costs under 1% of the run
_MAX_GAP_TIMES_RUN = 5  # so that what a job does once, as it starts, isn't awaited for long
_RESAMPLE_TIMES_SLOWER = 3  # than the last stretch's usual spike
# Each sample holds the loop up, so there are only as many as the shortest slow step needs.
_SAMPLES_PER_SPIKE, _MAX_INTERVAL_S = 16, 10 * COARSE_S
_MIN_RECENT_STEPS = 5
_stretches = count()  # over all stages, which share a journal


@dataclass(slots=True)
class _SampledSteps:
    """A row for each of one loop's steps in a stretch."""

    spans_s: list[Array] = field(default_factory=list)  # its start and end, on the clock of the samples
    excess_ms: list[Array] = field(default_factory=list)  # by part, its time beyond the usual if that made it slow


@dataclass(slots=True)
class _Stretch:
    """One spell of sampling."""

    number: int
    thread: SamplingThread
    began_s: float
    loops: dict[LoopState, _SampledSteps] = field(default_factory=lambda: defaultdict(_SampledSteps))
    spikes_ms: list[float] = field(default_factory=list)  # of the slow steps that it was looking out for


def _without_pauses(rows: TimedRows) -> Array:
    """The host's time by row and part. Collecting garbage, compiling and our own work have no line to be found."""
    host_ms = rows.values[:, HOST:RETRIES].copy()
    for row, name, part, ms in rows.costs:
        if name in HOST_PAUSES:
            host_ms[row, part] -= ms
    return host_ms


class SpikeSampler(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._recent_ms: dict[LoopState, Array] = {}  # by step and part
        self._stretch: _Stretch | None = None
        self._min_spike_ms = 0.0  # shorter spikes have been sampled enough
        # On a clock that runs only in ordinary steps: now, the latest spike, and until when the next is worth awaiting.
        self._now_ms = self._spike_at_ms = self._awaited_until_ms = 0.0
        self._left_s = _MAX_SAMPLING_S if stage.options.traces(stage.output.rank) else 0.0
        self._closed = False

    def step(self, loop: LoopState) -> None:
        if loop not in self._recent_ms:
            self._recent_ms[loop] = np.zeros((0, len(Part)))

    def drain(self, rows: TimedRows) -> None:
        if self._left_s <= 0:
            return
        unpaused_ms = _without_pauses(rows)
        for loop in self._recent_ms:
            spans_s, excess_ms = self._steps_in(rows, unpaused_ms, loop)
            if spikes_ms := self._frequent_spikes_ms(spans_s, excess_ms):
                self._sample_often_enough_for(min(spikes_ms))
            if self._stretch:
                sampled = spans_s[:, 0] > self._stretch.began_s
                self._keep(loop, spans_s[sampled], excess_ms[sampled], self._stretch)
        if self._stretch and not self._closed:
            self._end_if_enough(self._stretch)

    def close(self) -> None:
        """The last steps are drained after this."""
        if self._stretch and not self._closed:
            self._stretch.thread.stop()
        self._closed = True

    def _frequent_spikes_ms(self, spans_s: Array, excess_ms: Array) -> list[float]:
        """Moves the clock on over these steps. Gives the spikes that would matter if they came again at their rate."""
        ends_ms, spikes_ms = self._now_ms + np.cumsum(np.diff(spans_s) * 1e3), excess_ms.max(axis=1)
        self._now_ms, worth, wanted = float(ends_ms.max(initial=self._now_ms)), [], spikes_ms > self._min_spike_ms
        for at_ms, ms in zip(ends_ms[wanted].tolist(), spikes_ms[wanted].tolist(), strict=True):
            until_ms = at_ms + min(_MAX_GAP_TIMES_SPIKE * ms, _MAX_GAP_TIMES_RUN * at_ms)
            if at_ms - self._spike_at_ms < _MAX_GAP_TIMES_SPIKE * ms and until_ms > self._now_ms:
                self._awaited_until_ms = max(self._awaited_until_ms, until_ms)
                worth.append(ms)
            self._spike_at_ms = at_ms
        return worth

    def _sample_often_enough_for(self, spike_ms: float) -> None:
        every_s = min(max(spike_ms / 1e3 / _SAMPLES_PER_SPIKE, COARSE_S), _MAX_INTERVAL_S)
        if self._stretch:
            sampler = self._stretch.thread.sampler
            sampler.every_s = min(sampler.every_s, every_s)
        elif not self._closed:
            with suppress(RuntimeError):  # no thread can be started
                thread = SamplingThread(self.stage.timer, self.stage.pipelines, every_s)
                self._stretch = _Stretch(next(_stretches), thread, time.monotonic())

    def _keep(self, loop: LoopState, spans_s: Array, excess_ms: Array, stretch: _Stretch) -> None:
        """Remembers steps that were sampled, and writes the loop's entry anew if any was slow."""
        seen = stretch.loops[loop]
        seen.spans_s.append(spans_s)
        seen.excess_ms.append(excess_ms)
        if spikes_ms := [ms for ms in excess_ms.max(axis=1).tolist() if ms > self._min_spike_ms]:
            stretch.spikes_ms += spikes_ms
            self.stage.output.add(self._entry(loop, stretch))

    def _end_if_enough(self, stretch: _Stretch) -> None:
        took_s = time.monotonic() - stretch.began_s
        if enough := len(stretch.spikes_ms) >= _SPIKES_PER_STRETCH:
            self._min_spike_ms = _RESAMPLE_TIMES_SLOWER * float(np.median(stretch.spikes_ms))
            self._awaited_until_ms = 0.0
        if enough or self._now_ms > self._awaited_until_ms or took_s > self._left_s:
            stretch.thread.stop()
            self._stretch, self._left_s = None, self._left_s - took_s

    def _steps_in(self, rows: TimedRows, unpaused_ms: Array, loop: LoopState) -> tuple[Array, Array]:
        """The loop's ordinary steps, as rows for `_SampledSteps.spans_s` and `_SampledSteps.excess_ms`."""
        mine = np.flatnonzero((rows.values[:, FLAGS] == 0) & (rows.values[:, LOOP] == loop.number))
        host_ms = unpaused_ms[mine]
        recent_ms = self._recent_ms[loop] = np.r_[self._recent_ms[loop], host_ms][-RECENT_STEPS:]
        if len(recent_ms) < _MIN_RECENT_STEPS or not len(mine):
            return np.zeros((0, 2)), np.zeros((0, len(Part)))
        # Checkpoints have their lines already, and a wait for workers has none in this process.
        long = long_events(host_ms, recent_ms)
        long[:, [Part.CHECKPOINT, Part.DATA_WAIT] if loop.entry.workers else Part.CHECKPOINT] = False
        edges_s = rows.edges + time.monotonic() - time.perf_counter()
        return np.c_[edges_s[mine], edges_s[mine + 1]], long * (host_ms - np.median(recent_ms, axis=0))

    def _entry(self, loop: LoopState, stretch: _Stretch) -> SpikeSamples:
        seen, samples = stretch.loops[loop], stretch.thread.sampler.samples()
        spans_s, excess_ms = np.vstack(seen.spans_s), np.vstack(seen.excess_ms)
        spikes = np.count_nonzero(excess_ms, axis=0).tolist()  # by part
        total_excess_ms = {part: float(excess_ms[:, part].sum()) for part in range(len(Part)) if spikes[part]}
        steps = np.searchsorted(spans_s[:, 0], [tick.at_s for tick in samples.ticks]) - 1
        slow, usual = [], []
        for tick, step in zip(samples.ticks, steps.tolist(), strict=True):
            part = samples.stacks[tick.stack].part
            # A sample from outside these steps, as from a window, may be of a slow step or of a usual one.
            if part not in total_excess_ms or step < 0 or tick.at_s > spans_s[step, 1]:
                continue
            if excess_ms[step, part]:
                slow.append(tick._replace(at_s=float(spans_s[step, 1])))
            else:
                usual.append(tick._replace(ms=tick.ms * spikes[part] / (len(spans_s) - spikes[part])))
        in_slow = self.stage.completed(compacted(replace(samples, ticks=slow), by_time=True))
        in_usual = self.stage.completed(compacted(replace(samples, ticks=usual)))
        each_spike = [
            Spike(part, float(spans_s[step, 1]), float(excess_ms[step, part]))
            for step, part in np.argwhere(excess_ms).tolist()
        ]
        return SpikeSamples(loop.entry.name, total_excess_ms, in_slow, in_usual, stretch.number, each_spike)
