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
from lit_stallwatch._record.probe import LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.sampled_lines import completed
from lit_stallwatch._record.sampling.stacks import COARSE_S, compacted
from lit_stallwatch._record.sampling.thread import SamplingThread
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._statistics import long_events

# Limits on what a job pays for this: the slow steps in a stretch, and all the time spent looking out for them.
_ENOUGH_SPIKES, _LONGEST_S = 8, 120.0
# A slow step that comes again only after this many times its own length costs under 1% of the run. A choice.
_TOO_RARE = 100
# Nor is the next awaited for more than this many times the run so far, so that what a job does once, as it starts,
# costs little. A choice.
_OVERDUE = 5
_FAR_SLOWER = 3  # times the last stretch's usual spike. A choice: beyond the scatter of one cause
# Each sample holds the loop up, so there are only as many as the shortest slow step needs. Choices: enough to find its
# line, and an interval at which they cost a tenth of what coarse samples do.
_SAMPLES_OF_A_SPIKE, _LONGEST_INTERVAL_S = 16, 10 * COARSE_S
_FEWEST_STEPS, _REMEMBERED_STEPS = 5, 100  # choices: the fewest and the most that the usual step is taken from
_stretches = count()  # over all stages, which share a journal


@dataclass(slots=True)
class _Seen:
    """A row for each of one loop's steps in a stretch.

    It has the step's start and end on the clock of the samples, and by part, what it took beyond the usual time if that
    made it slow.
    """

    spans_s: list[Array] = field(default_factory=list)
    excess_ms: list[Array] = field(default_factory=list)


@dataclass(slots=True)
class _Stretch:
    """One spell of sampling."""

    number: int
    thread: SamplingThread
    began_s: float
    loops: dict[LoopState, _Seen] = field(default_factory=lambda: defaultdict(_Seen))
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
        self._least_ms = 0.0  # shorter spikes have been sampled enough
        # On a clock that runs only in ordinary steps: now, the latest spike, and until when the next is worth awaiting.
        self._now_ms = self._spike_at_ms = self._awaited_until_ms = 0.0
        self._left_s = _LONGEST_S if stage.options.traces(stage.output.rank) else 0.0
        self._closed = False

    def step(self, loop: LoopState) -> NextCall:
        if loop not in self._recent_ms:
            self._recent_ms[loop] = np.zeros((0, len(Part)))
        return NextCall()

    def drain(self, rows: TimedRows) -> None:
        if self._left_s <= 0:
            return
        unpaused_ms = _without_pauses(rows)
        for loop in self._recent_ms:
            spans_s, excess_ms = self._steps_in(rows, unpaused_ms, loop)
            if spikes_ms := self._worth_awaiting(spans_s, excess_ms):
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

    def _wanted(self, excess_ms: Array) -> list[float]:
        return [ms for ms in excess_ms.max(axis=1).tolist() if ms > self._least_ms]

    def _worth_awaiting(self, spans_s: Array, excess_ms: Array) -> list[float]:
        """Moves the clock on over these steps. Gives the spikes that would matter if they came again at their rate."""
        ends_ms, spikes_ms = self._now_ms + np.cumsum(np.diff(spans_s) * 1e3), excess_ms.max(axis=1)
        self._now_ms, worth, wanted = float(ends_ms.max(initial=self._now_ms)), [], spikes_ms > self._least_ms
        for at_ms, ms in zip(ends_ms[wanted].tolist(), spikes_ms[wanted].tolist(), strict=True):
            until_ms = at_ms + min(_TOO_RARE * ms, _OVERDUE * at_ms)
            if at_ms - self._spike_at_ms < _TOO_RARE * ms and until_ms > self._now_ms:
                self._awaited_until_ms = max(self._awaited_until_ms, until_ms)
                worth.append(ms)
            self._spike_at_ms = at_ms
        return worth

    def _sample_often_enough_for(self, spike_ms: float) -> None:
        every_s = min(max(spike_ms / 1e3 / _SAMPLES_OF_A_SPIKE, COARSE_S), _LONGEST_INTERVAL_S)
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
        if spikes_ms := self._wanted(excess_ms):
            stretch.spikes_ms += spikes_ms
            self.stage.output.add(self._entry(loop, stretch))

    def _end_if_enough(self, stretch: _Stretch) -> None:
        took_s = time.monotonic() - stretch.began_s
        if enough := len(stretch.spikes_ms) >= _ENOUGH_SPIKES:
            self._least_ms, self._awaited_until_ms = _FAR_SLOWER * float(np.median(stretch.spikes_ms)), 0.0
        if enough or self._now_ms > self._awaited_until_ms or took_s > self._left_s:
            stretch.thread.stop()
            self._stretch, self._left_s = None, self._left_s - took_s

    def _steps_in(self, rows: TimedRows, unpaused_ms: Array, loop: LoopState) -> tuple[Array, Array]:
        """The loop's ordinary steps, as rows for `_Seen.spans_s` and `_Seen.excess_ms`."""
        mine = np.flatnonzero((rows.values[:, FLAGS] == 0) & (rows.values[:, LOOP] == loop.number))
        host_ms = unpaused_ms[mine]
        recent_ms = self._recent_ms[loop] = np.r_[self._recent_ms[loop], host_ms][-_REMEMBERED_STEPS:]
        if len(recent_ms) < _FEWEST_STEPS or not len(mine):
            return np.zeros((0, 2)), np.zeros((0, len(Part)))
        # Checkpoints have their lines already, and a wait for workers has none in this process.
        looked_at = ~np.isin(np.arange(len(Part)), [Part.CHECKPOINT, *[Part.DATA_WAIT] * bool(loop.entry.workers)])
        long = long_events(host_ms, recent_ms) & looked_at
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
        in_slow = completed(compacted(replace(samples, ticks=slow), by_time=True), self.stage.sites, {})
        in_usual = completed(compacted(replace(samples, ticks=usual)), self.stage.sites, {})
        each_spike = [
            Spike(part, float(spans_s[step, 1]), float(excess_ms[step, part]))
            for step, part in np.argwhere(excess_ms).tolist()
        ]
        return SpikeSamples(loop.entry.name, total_excess_ms, in_slow, in_usual, stretch.number, each_spike)
