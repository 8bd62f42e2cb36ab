"""Finds the lines of slow steps that come too seldom to fall in a window, such as a request in every fiftieth.

A loop with no such steps is never sampled here. Once one has been seen, coarse samples are taken until a few more
have passed, and only those from the slow parts of those steps are kept.
"""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._model.samples import SpikeSamples
from lit_stallwatch._model.steps import FLAGS, HOST, LOOP, RETRIES, Array, Part
from lit_stallwatch._record.probe import LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.sampled_lines import completed
from lit_stallwatch._record.sampling.stacks import COARSE_S, compacted
from lit_stallwatch._record.sampling.thread import SamplingThread
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._statistics import long_events

# Limits on what a job pays for this, in all: the slow steps that are sampled, and the time spent looking out for them.
_ENOUGH_SPIKES, _LONGEST_S = 8, 120.0
# Each sample holds the loop up, so there are only as many as the shortest slow step needs. Choices: enough to find its
# line, and an interval at which they cost a tenth of what coarse samples do.
_SAMPLES_OF_A_SPIKE, _LONGEST_INTERVAL_S = 16, 10 * COARSE_S
_FEWEST_STEPS, _REMEMBERED_STEPS = 5, 100  # choices: the fewest and the most that the usual step is taken from


@dataclass(slots=True)
class _Seen:
    recent_ms: Array = field(default_factory=lambda: np.zeros((0, len(Part))))
    # A row for each step since sampling began: its start and end on the clock of the samples, and by part, what it
    # took beyond the usual time if that made it slow.
    spans_s: list[Array] = field(default_factory=list)
    excess_ms: list[Array] = field(default_factory=list)


class SpikeSampler(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._loops: dict[LoopState, _Seen] = defaultdict(_Seen)
        self._thread: SamplingThread | None = None
        self._every_s, self._spikes_sampled = _LONGEST_INTERVAL_S, 0
        self._began_s, self._closed, self._done = 0.0, False, not stage.options.traces(stage.output.rank)

    def step(self, loop: LoopState) -> NextCall:
        self._loops.setdefault(loop, _Seen())
        return NextCall()

    def drain(self, rows: TimedRows) -> None:
        if self._done:
            return
        for loop in self._loops:
            spans_s, excess_ms = self._steps_in(rows, loop)
            if excess_ms.any():
                self._sample_often_enough_for(excess_ms)
            if self._thread:
                sampled = spans_s[:, 0] > self._began_s
                self._keep(loop, spans_s[sampled], excess_ms[sampled], self._thread)
        if self._thread and (self._spikes_sampled >= _ENOUGH_SPIKES or time.monotonic() > self._began_s + _LONGEST_S):
            self.close()
            self._done = True

    def close(self) -> None:
        """The last steps are drained after this."""
        if self._thread and not self._closed:
            self._thread.stop()
        self._closed = True

    def _sample_often_enough_for(self, excess_ms: Array) -> None:
        spikes_ms = excess_ms[excess_ms.any(axis=1)].max(axis=1)
        needed_s = float(spikes_ms.min()) / 1e3 / _SAMPLES_OF_A_SPIKE
        self._every_s = min(self._every_s, max(needed_s, COARSE_S))
        if self._thread:
            self._thread.sampler.every_s = self._every_s
        elif not self._closed:
            self._start()

    def _keep(self, loop: LoopState, spans_s: Array, excess_ms: Array, thread: SamplingThread) -> None:
        """Remembers steps that were sampled, and writes the loop's entry anew if any was slow."""
        seen = self._loops[loop]
        seen.spans_s.append(spans_s)
        seen.excess_ms.append(excess_ms)
        if new_spikes := int(np.count_nonzero(excess_ms.any(axis=1))):
            self._spikes_sampled += new_spikes
            self.stage.output.add(self._entry(loop, seen, thread))

    def _start(self) -> None:
        with suppress(RuntimeError):  # no thread can be started
            self._thread = SamplingThread(self.stage.timer, self.stage.pipelines, self._every_s)
        self._began_s = time.monotonic()

    def _steps_in(self, rows: TimedRows, loop: LoopState) -> tuple[Array, Array]:
        """The loop's ordinary steps, as rows for `_Seen.spans_s` and `_Seen.excess_ms`."""
        seen = self._loops[loop]
        mine = np.flatnonzero((rows.values[:, FLAGS] == 0) & (rows.values[:, LOOP] == loop.number))
        host_ms = rows.values[mine, HOST:RETRIES]
        seen.recent_ms = np.r_[seen.recent_ms, host_ms][-_REMEMBERED_STEPS:]
        if len(seen.recent_ms) < _FEWEST_STEPS or not len(mine):
            return np.zeros((0, 2)), np.zeros((0, len(Part)))
        # Checkpoints have their lines already, and a wait for workers has none in this process.
        looked_at = ~np.isin(np.arange(len(Part)), [Part.CHECKPOINT, *[Part.DATA_WAIT] * bool(loop.entry.workers)])
        long = long_events(host_ms, seen.recent_ms) & looked_at
        edges_s = rows.edges + time.monotonic() - time.perf_counter()
        return np.c_[edges_s[mine], edges_s[mine + 1]], long * (host_ms - np.median(seen.recent_ms, axis=0))

    def _entry(self, loop: LoopState, seen: _Seen, thread: SamplingThread) -> SpikeSamples:
        samples, spans_s, excess_ms = thread.sampler.samples(), np.vstack(seen.spans_s), np.vstack(seen.excess_ms)
        spikes = np.count_nonzero(excess_ms, axis=0).tolist()  # by part
        total_excess_ms = {part: float(excess_ms[:, part].sum()) for part, count in enumerate(spikes) if count}
        steps = np.searchsorted(spans_s[:, 0], [tick.at_s for tick in samples.ticks]) - 1
        slow, usual = [], []
        for tick, step in zip(samples.ticks, steps.tolist(), strict=True):
            part = samples.stacks[tick.stack].part
            # A sample from outside these steps, as from a window, may be of a slow step or of a usual one.
            if part not in total_excess_ms or step < 0 or tick.at_s > spans_s[step, 1]:
                continue
            if excess_ms[step, part]:
                slow.append(tick)
            else:
                usual.append(tick._replace(ms=tick.ms * spikes[part] / (len(spans_s) - spikes[part])))
        both = (completed(compacted(replace(samples, ticks=ticks)), self.stage.sites, {}) for ticks in (slow, usual))
        return SpikeSamples(loop.entry.name, total_excess_ms, *both)
