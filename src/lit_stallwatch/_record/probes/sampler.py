"""Samples the loop's own thread during each window."""

from typing import NamedTuple

import numpy as np

from lit_stallwatch._model.samples import LoopSamples
from lit_stallwatch._model.steps import HOST, RETRIES, Array, Part
from lit_stallwatch._record.probe import AfterStep, LoopState, Probe, Stage
from lit_stallwatch._record.sampling.stacks import FINE_S, SPARSE_S
from lit_stallwatch._record.sampling.switching import restore_in_child
from lit_stallwatch._record.sampling.thread import SamplingThread
from lit_stallwatch._record.timer import TimedRows

_SHORT_FETCH_SHARE = 0.25  # of the host's step


class _Run(NamedTuple):
    loop: LoopState
    first_step: int  # of the window
    began_at: int  # the first step that is sampled
    thread: SamplingThread


class LoopSampler(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._run: _Run | None = None
        self._latest_steps: dict[int, Array] = {}  # by loop

    def step(self, loop: LoopState) -> None:
        window = self.stage.window
        if self._run and not (window and (self._run.loop, self._run.first_step) == (loop, window.first)):
            self.close()
        # The first step of the warm-up may be followed call by call, which distorts it.
        if window and not self._run and loop.steps >= min(window.warm_from + 1, window.first):
            try:
                thread = SamplingThread(self.stage.timer, self.stage.pipelines, self._interval_s(loop))
                self._run = _Run(loop, window.first, loop.steps, thread)
            except RuntimeError:
                self.stage.output.caveat("No thread could be started to sample Python, so slow lines are not named.")

    def drain(self, rows: TimedRows) -> None:
        self._latest_steps |= rows.steps_by_loop()

    def _interval_s(self, loop: LoopState) -> float:
        """On a GPU, savings come from replaying the window, so it is disturbed only where a batch is to be split."""
        return SPARSE_S if self.stage.events and (loop.entry.workers or self._has_short_fetches(loop)) else FINE_S

    def _has_short_fetches(self, loop: LoopState) -> bool:
        if loop.number not in self._latest_steps:
            return False
        parts_ms = np.median(self._latest_steps[loop.number][:, HOST:RETRIES], axis=0)
        return bool(parts_ms[Part.DATA_WAIT] < _SHORT_FETCH_SHARE * parts_ms.sum())

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        if then is AfterStep.GAP:
            self.close()

    def close(self) -> None:
        run, self._run = self._run, None
        if not run:
            return
        run.thread.stop()
        if error := run.thread.error:
            self.stage.output.caveat(f"Sampling Python failed, so slow lines are not named: {error!r}")
        elif steps := run.loop.steps - run.began_at:
            samples = self.stage.completed(run.thread.sampler.samples())
            self.stage.output.add(LoopSamples(run.loop.entry.name, run.first_step, steps, samples))

    def after_fork(self) -> None:
        restore_in_child()
