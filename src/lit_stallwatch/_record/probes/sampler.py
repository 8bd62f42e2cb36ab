"""Samples the loop's own thread during each window."""

from typing import NamedTuple

from lit_stallwatch._model.samples import Line, LoopSamples, Transform
from lit_stallwatch._record.probe import LoopState, Probe, Stage, Then, Wish
from lit_stallwatch._record.sampled_lines import completed
from lit_stallwatch._record.sampling.switching import restore_in_child
from lit_stallwatch._record.sampling.thread import SamplingThread


class _Run(NamedTuple):
    loop: LoopState
    first_step: int  # of the window
    began_at: int  # the first step that is sampled
    thread: SamplingThread


class LoopSampler(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._run: _Run | None = None
        self._transforms: dict[Transform, Line | None] = {}

    def step(self, loop: LoopState) -> Wish:
        window = self.stage.window
        if self._run and not (window and (self._run.loop, self._run.first_step) == (loop, window.first)):
            self.close()
        # The first step of the warm-up may be followed call by call, which distorts it.
        if window and not self._run and loop.steps >= min(window.warm_from + 1, window.first):
            try:
                self._run = _Run(loop, window.first, loop.steps, SamplingThread(self.stage.timer, self.stage.pipelines))
            except RuntimeError:
                self.stage.output.caveat("No thread could be started to sample Python, so slow lines are not named.")
        return Wish()

    def end_step(self, then: Then, *, whole: bool) -> None:
        if then is Then.GAP:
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
