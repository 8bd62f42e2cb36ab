"""Finds the lines of slow steps that come too seldom to fall in a window, such as a request in every fiftieth.

A loop with no such steps is never sampled here. Once one has been seen, coarse samples are taken until a few more
have passed, and only those from the slow parts of those steps are kept.
"""

import time
from collections import Counter, defaultdict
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
class _Spike:
    began_s: float  # of its step, on the clock of the samples
    ended_s: float
    excess_ms: dict[int, float]


@dataclass(slots=True)
class _Seen:
    recent_ms: Array = field(default_factory=lambda: np.zeros((0, len(Part))))
    spikes: list[_Spike] = field(default_factory=list)
    sampled_from: int = 0  # a step


class SpikeSampler(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._loops: dict[LoopState, _Seen] = defaultdict(_Seen)
        self._thread: SamplingThread | None = None
        self._every_s = _LONGEST_INTERVAL_S
        self._began_s, self._closed, self._done = 0.0, False, not stage.options.traces(stage.output.rank)

    def step(self, loop: LoopState) -> NextCall:
        self._loops.setdefault(loop, _Seen())
        return NextCall()

    def drain(self, rows: TimedRows) -> None:
        if self._done:
            return
        spikes = {loop: self._spikes_in(rows, loop) for loop in self._loops}
        for spike in (spike for found in spikes.values() for spike in found):
            needed_s = max(spike.excess_ms.values()) / 1e3 / _SAMPLES_OF_A_SPIKE
            self._every_s = min(self._every_s, max(needed_s, COARSE_S))
        if not self._thread:
            if any(spikes.values()) and not self._closed:
                self._start()
            return
        self._thread.sampler.every_s = self._every_s
        for loop, seen in self._loops.items():
            if new := [spike for spike in spikes[loop] if spike.began_s > self._began_s]:
                seen.spikes += new
                self.stage.output.add(self._entry(loop, seen, self._thread))
        caught = sum(len(seen.spikes) for seen in self._loops.values())
        if caught >= _ENOUGH_SPIKES or time.monotonic() > self._began_s + _LONGEST_S:
            self.close()
            self._done = True

    def close(self) -> None:
        """The last steps are drained after this."""
        if self._thread and not self._closed:
            self._thread.stop()
        self._closed = True

    def _start(self) -> None:
        for loop, seen in self._loops.items():
            seen.sampled_from = loop.steps
        with suppress(RuntimeError):  # no thread can be started
            self._thread = SamplingThread(self.stage.timer, self.stage.pipelines, self._every_s)
        self._began_s = time.monotonic()

    def _spikes_in(self, rows: TimedRows, loop: LoopState) -> list[_Spike]:
        seen = self._loops[loop]
        mine = np.flatnonzero((rows.values[:, FLAGS] == 0) & (rows.values[:, LOOP] == loop.number))
        host_ms = rows.values[mine, HOST:RETRIES]
        seen.recent_ms = np.r_[seen.recent_ms, host_ms][-_REMEMBERED_STEPS:]
        if len(seen.recent_ms) < _FEWEST_STEPS or not len(mine):
            return []
        # Checkpoints have their lines already, and a wait for workers has none in this process.
        looked_at = ~np.isin(np.arange(len(Part)), [Part.CHECKPOINT, *[Part.DATA_WAIT] * bool(loop.entry.workers)])
        long = long_events(host_ms, seen.recent_ms) & looked_at
        excess, edges = host_ms - np.median(seen.recent_ms, axis=0), rows.edges + time.monotonic() - time.perf_counter()
        return [
            _Spike(
                edges[mine[at]],
                edges[mine[at] + 1],
                {part: float(excess[at, part]) for part in np.flatnonzero(long[at]).tolist()},
            )
            for at in np.flatnonzero(long.any(axis=1))[:_ENOUGH_SPIKES]
        ]

    def _entry(self, loop: LoopState, seen: _Seen, thread: SamplingThread) -> SpikeSamples:
        samples, excess_ms = thread.sampler.samples(), Counter[int]()
        for spike in seen.spikes:
            excess_ms.update(spike.excess_ms)
        scale = len(seen.spikes) / max(loop.steps - seen.sampled_from - len(seen.spikes), 1)
        slow, usual = [], []
        for tick in samples.ticks:
            part = samples.stacks[tick.stack].part
            if any(spike.began_s < tick.at_s < spike.ended_s and part in spike.excess_ms for spike in seen.spikes):
                slow.append(tick)
            elif part in excess_ms:
                usual.append(tick._replace(ms=tick.ms * scale))
        both = (completed(compacted(replace(samples, ticks=ticks)), self.stage.sites, {}) for ticks in (slow, usual))
        return SpikeSamples(loop.entry.name, dict(excess_ms), *both)
