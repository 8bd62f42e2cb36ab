"""Samples the loop's own thread during each window."""

from typing import NamedTuple

import numpy as np

from lit_stallwatch._model.samples import Line, LoopSamples, Transform
from lit_stallwatch._model.steps import FLAGS, GAP, HOST, LOOP, RETRIES, Part
from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.sampled_lines import completed
from lit_stallwatch._record.sampling.stacks import FINE_S, SPARSE_S
from lit_stallwatch._record.sampling.switching import restore_in_child
from lit_stallwatch._record.sampling.thread import SamplingThread
from lit_stallwatch._record.timer import TimedRows

_SHORT_FETCH = 0.25  # of the host's step. A choice: a shorter one is mostly hidden behind queued work


class _Run(NamedTuple):
    loop: LoopState
    first_step: int  # of the window
    began_at: int  # the first step that is sampled
    thread: SamplingThread


class LoopSampler(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._run: _Run | None = None
        self._fetches_are_short: dict[int, bool] = {}  # by loop
        self._transforms: dict[Transform, Line | None] = {}

    def step(self, loop: LoopState) -> NextCall:
        window = self.stage.window
        if self._run and not (window and (self._run.loop, self._run.first_step) == (loop, window.first)):
            self.close()
        # The first step of the warm-up may be followed call by call, which distorts it.
        if window and not self._run and loop.steps >= min(window.warm_from + 1, window.first):
            try:
                self._run = _Run(
                    loop,
                    window.first,
                    loop.steps,
                    SamplingThread(self.stage.timer, self.stage.pipelines, self._interval_s(loop)),
                )
            except RuntimeError:
                self.stage.output.caveat("No thread could be started to sample Python, so slow lines are not named.")
        return NextCall()

    def drain(self, rows: TimedRows) -> None:
        steps = rows.values[rows.values[:, FLAGS].astype(int) & GAP == 0]
        for number in set(steps[:, LOOP].astype(int).tolist()):
            parts_ms = np.median(steps[steps[:, LOOP] == number, HOST:RETRIES], axis=0)
            self._fetches_are_short[number] = bool(parts_ms[Part.DATA_WAIT] < _SHORT_FETCH * parts_ms.sum())

    def _interval_s(self, loop: LoopState) -> float:
        """On a GPU, savings come from replaying the window, so it is disturbed only where a batch is to be split."""
        little_to_split = loop.entry.workers or self._fetches_are_short.get(loop.number)
        return SPARSE_S if self.stage.events and little_to_split else FINE_S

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
            samples = completed(run.thread.sampler.samples(), self.stage.sites, self._transforms)
            self.stage.output.add(LoopSamples(run.loop.entry.name, run.first_step, steps, samples))

    def after_fork(self) -> None:
        restore_in_child()
