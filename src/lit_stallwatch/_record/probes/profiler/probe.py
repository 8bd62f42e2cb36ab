"""Opens and closes each loop's windows as its steps go by."""

from collections.abc import Callable

import torch

from lit_stallwatch._model.journal import TracedCalls, WindowEntry
from lit_stallwatch._model.steps import GAP, PAUSE
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.cores import WorkerClock
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.probes.profiler.call_tracer import CallTracer
from lit_stallwatch._record.probes.profiler.schedule import NEVER, WindowSteps
from lit_stallwatch._record.probes.profiler.window import AnotherProfiler, ProfilerWindow, open_window, why_cupti_stays
from lit_stallwatch._record.timer import StepTimer
from lit_stallwatch._words import counted

ANOTHER_PROFILER = "Another profiler is in use, so StallWatch stepped aside: it times steps, but opens no window."
_MAX_SETTLING_STEPS = 10


class Profiler:
    """A rank that isn't traced goes through the same spans with no profiler, because it waits for one that is."""

    def __init__(
        self,
        device: torch.device,
        timer: StepTimer,
        sites: CallSites,
        output: RunOutput,
        fail: Callable[[Exception], None],
    ) -> None:
        self.span: WindowSteps | None = None
        self.closed: str | None = None  # the latest window's name, until the session has taken it
        self._device, self._timer, self._sites, self._output, self._fail = device, timer, sites, output, fail
        self._loop: LoopState | None = None
        self._window: ProfilerWindow | None = None
        self._surveyor: CallTracer | None = None
        self._survey = TracedCalls()
        self._worker_clock: WorkerClock | None = None
        self._recorded_steps = self._whole_steps = 0
        self._opened_at = 0
        self._in_step = False

    def before_step(self, loop: LoopState, *, traced: bool) -> int:
        """Gives the next step at which there is something to do."""
        self.end_step()
        if self._window and self._window.wanted:
            self._give_way()
        if self.span and (loop is not self._loop or loop.steps >= self.span.end):
            self.close()
        if self._window and self._recorded_steps and not self._window.ceiling.has_room_after(self._recorded_steps):
            self._close_at_ceiling(loop)
        if not self.span:
            span = loop.schedule.next_span(loop.steps, loop.plan)
            if not span or span.warm_from > loop.steps:
                return span.warm_from if span else NEVER
            if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return loop.steps + 1
            self._open(loop, span, traced)
        if self._window and self.span and loop.steps == self.span.first:
            self._pause()
            self._window.record()
        return loop.steps + 1

    def begin_step(self, loop: LoopState) -> None:
        """Just before the timer's row begins."""
        if not self.span:
            return
        self._in_step = loop.steps >= self.span.first
        if self._window and self._in_step:
            self._window.begin_step(loop.steps)
            self._timer.on_switch = self._window.mark
        elif self._window and self._device.type == "cuda" and loop.steps == self.span.warm_from:
            self._surveyor = CallTracer(self._sites, lambda: self._timer.running[0])

    def end_step(self, *, whole: bool = True) -> None:
        self._timer.on_switch = None
        self._recorded_steps += self._in_step
        self._whole_steps += self._in_step and whole and not (self._window and self._window.ceiling.reached)
        self._in_step = False
        if surveyor := self._surveyor:
            self._surveyor, self._survey = None, surveyor.finish()
            if surveyor.error:
                self._output.caveat(f"The lines of some copies could not be found: {surveyor.error!r}")
        if self._window:
            self._window.end_step()

    def close(self) -> None:
        span, loop, window = self.span, self._loop, self._window
        if not (span and loop):
            return
        self.span = self._loop = self._window = None
        name = f"{loop.entry.name}_{loop.windows + 1}"
        try:
            self.end_step(whole=False)
            if window:
                window.end_step()
                self._pause()
        finally:
            written = window and window.close(self._output.exported(name) if self._whole_steps else None)
        # Workers have filled their queues in the meantime, two batches each.
        loop.settled_from, loop.wake_at = loop.steps + min(2 + 2 * loop.entry.workers, _MAX_SETTLING_STEPS), 0
        if not self._whole_steps:
            loop.schedule.missed()
            if window and window.ceiling.reached:
                loop.schedule.cancel()
                self._output.caveat(
                    f"The {loop.entry.name} loop has no trace: memory grew too much in one traced step. It has too "
                    "many operations, or else the job's own memory was growing."
                )
            return
        loop.schedule.done(span, loop.steps)
        loop.windows, self.closed = loop.windows + 1, name
        if window and written:
            self._output.add_locations(self._sites)
            starts = window.sequence_starts[: self._whole_steps]
            clock, batches = self._worker_clock, loop.steps - self._opened_at
            workers_ms = clock.batch_interval_ms(loop.entry.workers, batches) if clock else None
            entry = WindowEntry(loop.entry.name, name, span.first, starts, self._survey, span.reason, workers_ms)
            self._output.add(entry)
        elif window and not window.wanted:
            self._output.caveat(f"Window {name} left no trace: the profiler was stopped, or could not write.")

    def _open(self, loop: LoopState, span: WindowSteps, traced: bool) -> None:
        self._survey, self._recorded_steps, self._whole_steps, self._worker_clock = TracedCalls(), 0, 0, None
        if traced:
            self._pause()
            try:
                self._window = open_window(self._device, self._give_way)
            except AnotherProfiler:
                self._step_aside(loop)
            if not self._window:
                return
        self.span, self._loop, self._opened_at = span, loop, loop.steps
        if self._window and self._device.type == "cuda":
            # The loop pauses here and as the window closes, so at both ends the workers have done all they were asked.
            self._worker_clock = WorkerClock() if loop.entry.workers else None
            if reason := why_cupti_stays():
                self._output.caveat(
                    f"The profiler's CUDA hooks stay attached after a window, because {reason}. A launch-bound job "
                    "can stay 20 to 30% slower; active=0 avoids that.",
                    warn=True,
                )

    def _close_at_ceiling(self, loop: LoopState) -> None:
        steps = self._whole_steps
        self.close()
        if steps:
            self._output.caveat(
                f"A window of the {loop.entry.name} loop ended after {counted(steps, 'step')}, to bound its memory."
            )

    def _give_way(self) -> None:
        if self._loop:
            try:
                loop = self._loop
                self.close()
                self._step_aside(loop)
            except Exception as error:
                self._fail(error)

    def _step_aside(self, loop: LoopState) -> None:
        loop.schedule.cancel()
        self._output.caveat(ANOTHER_PROFILER, warn=True)

    def _pause(self) -> None:
        self._timer.begin(0, GAP | PAUSE)
