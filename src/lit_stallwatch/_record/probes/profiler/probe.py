"""Opens and closes each loop's windows as its steps go by."""

import sys
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._model.journal import TracedCalls, UntracedStep, WindowEntry
from lit_stallwatch._model.steps import DEVICE, FLAGS, GAP, HOST, LOOP, OURS, PAUSE
from lit_stallwatch._record.cores import WorkerClock
from lit_stallwatch._record.graph_breaks import graph_breaks
from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.probes.profiler.call_tracer import CallTracer
from lit_stallwatch._record.probes.profiler.module_calls import ModuleCalls
from lit_stallwatch._record.probes.profiler.requests import WindowRequests
from lit_stallwatch._record.probes.profiler.window import (
    AnotherProfiler,
    InheritedWindow,
    ProfilerWindow,
    open_window,
    why_cupti_stays,
)
from lit_stallwatch._record.profile_hook import ProfileHook
from lit_stallwatch._record.schedule import NEVER, Schedule, WindowSteps
from lit_stallwatch._record.signals import signals_put_off
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._statistics import MAX_START_UP_STEPS, growth_of_steps, lasting_slowdown
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._words import counted

_MAX_SETTLING_STEPS = 10  # with many workers, a short loop would otherwise have no timed steps left
_MAX_SLOWDOWN_WINDOWS = 3
_SLOWDOWN_HISTORY_STEPS, _GROWTH_HISTORY_STEPS = 2000, 512


@dataclass(slots=True)
class _Windows:
    """What is kept of one loop's windows."""

    schedule: Schedule
    closed: int = 0
    slowdowns: int = 0
    has_repeated: bool = False  # a window that missed the GPU
    settled_from: int = 0  # the steps just after a window are not typical either
    recent_ms: deque[float] = field(default_factory=lambda: deque(maxlen=_SLOWDOWN_HISTORY_STEPS))
    history_ms: list[float] = field(default_factory=list)  # of one in every `stride` steps, since the first
    stride: int = 1

    def request_if_slower(self, step_ms: list[float]) -> None:
        """Steps that keep growing get one more window, whose samples are compared with the first one's."""
        self.recent_ms += step_ms
        self.history_ms += step_ms[:: self.stride]
        while len(self.history_ms) > _GROWTH_HISTORY_STEPS:
            self.history_ms, self.stride = self.history_ms[::2], 2 * self.stride
        if growth_of_steps(np.arange(len(self.history_ms)), np.array(self.history_ms), self.stride):
            self.slowdowns = _MAX_SLOWDOWN_WINDOWS
            self.schedule.request("the steps kept growing")
        elif lasting_slowdown(np.array(self.recent_ms)):
            self.recent_ms.clear()
            self.slowdowns += 1
            self.schedule.request("the steps had become slower")


class Profiler(Probe):
    """A rank that isn't traced goes through the same windows with no profiler, because it waits for one that is."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._requests = WindowRequests(stage.output.folder.request, stage.output.mirror)
        self._loops: dict[LoopState, _Windows] = defaultdict(lambda: _Windows(Schedule(stage.options)))
        self._loop: LoopState | None = None  # of the open window
        self._profiler: ProfilerWindow | None = None
        self._tracer: CallTracer | None = None
        self._traced_calls = TracedCalls()
        # The modules' calls in the step that is followed, and in the one before it.
        self._module_calls: ModuleCalls | None = None
        self._calls_before: ModuleCalls | None = None
        self._hook_before: ProfileHook | None = None
        self._worker_clock: WorkerClock | None = None
        self._recorded_steps = self._whole_steps = self._opened_at = 0
        self._in_step = False

    def step(self, loop: LoopState) -> NextCall:
        stage, windows = self.stage, self._loops[loop]
        windows.schedule.check_cycle(loop.plan)
        if loop.plan.other_profiler and stage.options.active:
            self._step_aside(loop)
        self._close_if_due(loop)
        window = stage.window or windows.schedule.next_window(loop.steps, loop.plan)
        if window and not stage.window and window.warm_from <= loop.steps:
            self._open(loop, window)
        if stage.window:
            self._begin_step(loop.steps, stage.window)
        elif window and loop.steps == window.warm_from - 1 and self._follows_step_before(loop, window):
            self._calls_before = ModuleCalls(stage.sites, stage.device)
            self._hook_before = ProfileHook(self._calls_before.follow)
            self._hook_before.start()
        slows = bool(stage.window or self._hook_before) or loop.steps < windows.settled_from
        return NextCall(0 if slows else window.warm_from - 1 if window else NEVER, slows)

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        self._end_step(whole=whole)
        if then is AfterStep.GAP:
            self.close()

    def drain(self, rows: TimedRows) -> None:
        """A window opens when the user asks for one, and when the steps have become slower."""
        asked, steady = self._requests.arrived(), rows.values[rows.values[:, FLAGS] == 0]
        for loop, windows in self._loops.items():
            step_ms = steady[steady[:, LOOP] == loop.number, DEVICE:HOST].sum(axis=1).tolist()
            if step_ms and windows.slowdowns < _MAX_SLOWDOWN_WINDOWS:
                windows.request_if_slower(step_ms)
            if asked:
                windows.schedule.request("it was asked for")

    def close(self) -> None:
        self._stop_following_step_before()
        if self._loop and self.stage.window:
            self._close(self._loop, self.stage.window)

    @signals_put_off()  # a profiler that is left running crashes the process as it exits
    def _close(self, loop: LoopState, window: WindowSteps) -> None:
        stage, output, profiler = self.stage, self.stage.output, self._profiler
        stage.window = self._loop = self._profiler = None
        module_calls, calls_before = self._module_calls, self._calls_before
        self._module_calls = self._calls_before = None
        windows = self._loops[loop]
        path = output.folder.exported(name := f"{loop.entry.name}_{windows.closed + 1}", output.rank)
        try:
            self._end_step(whole=False)
            if profiler:
                profiler.end_step()
                self._pause()
        finally:
            written = profiler and profiler.close(path if self._whole_steps else None)
        # Workers have filled their queues in the meantime, two batches each.
        windows.settled_from = loop.steps + min(2 + 2 * loop.entry.workers, _MAX_SETTLING_STEPS)
        if not self._whole_steps:
            windows.schedule.missed()
            if profiler and profiler.ceiling.reached:
                windows.schedule.cancel()
                output.add_call_sites(stage.sites)
                output.add(UntracedStep(loop.entry.name, self._traced_calls))
                output.caveat(
                    f"The {loop.entry.name} loop has no trace: memory grew too much in one traced step. It has too "
                    "many operations, or else the job's own memory was growing."
                )
            return
        if profiler and profiler.missed_the_gpu and not windows.has_repeated and loop.steps != loop.plan.end:
            # The first window after a profiler of the job's own does so, and the next is whole. Seen with CUDA 13.0.
            windows.has_repeated = True
            path.unlink(missing_ok=True)
            output.caveat(f"A window of the {loop.entry.name} loop recorded nothing on the GPU, so it was dropped.")
            return
        windows.schedule.done(window, loop.steps)
        windows.closed, stage.last_window = windows.closed + 1, name
        if profiler and written:
            repeats, sequences = module_calls.finish(calls_before) if module_calls else ([], [])
            calls = replace(
                self._traced_calls, repeats=repeats, sequences=sequences, graph_breaks=graph_breaks(stage.sites)
            )
            output.add_call_sites(stage.sites)
            starts, clock = profiler.sequence_starts[: self._whole_steps], self._worker_clock
            workers_ms = clock.batch_interval_ms(loop.entry.workers, loop.steps - self._opened_at) if clock else None
            output.add(
                WindowEntry(
                    loop.entry.name,
                    name,
                    window.first,
                    starts,
                    calls,
                    window.reason,
                    workers_ms,
                    profiler.began_s,
                )
            )
        elif profiler and not profiler.is_awaited:
            output.caveat(f"Window {name} left no trace: the profiler was stopped, or could not write.")

    def after_fork(self) -> None:
        self._stop_following_step_before()
        if self.stage.window:
            torch_internals.record_operations(False)  # or a worker would go on recording, and growing, for ever
            sys.setprofile(None)

    def _follows_step_before(self, loop: LoopState, window: WindowSteps) -> bool:
        """To find a module that gets the same input in every step. A short loop has no step to spare for that."""
        has_warm_up = window.warm_from < window.first
        return has_warm_up and loop.steps >= MAX_START_UP_STEPS and self.stage.options.traces(self.stage.output.rank)

    def _stop_following_step_before(self) -> None:
        if hook := self._hook_before:
            self._hook_before = None
            hook.stop()

    def _close_if_due(self, loop: LoopState) -> None:
        if self._profiler and self._profiler.is_awaited:
            self._give_way()
        if self.stage.window and (loop is not self._loop or loop.steps >= self.stage.window.end):
            self.close()
        recorded, asked = self._recorded_steps, int(self.stage.options.active)
        if self._profiler and recorded and not self._profiler.ceiling.has_room_after(recorded, asked, loop.plan.cycle):
            self.close()
            if steps := self._whole_steps:
                self.stage.output.caveat(
                    f"A window of the {loop.entry.name} loop ended after {counted(steps, 'step')}, to bound its memory."
                )

    def _open(self, loop: LoopState, window: WindowSteps) -> None:
        stage = self.stage
        if stage.events and stage.events.capturing():
            return
        self._traced_calls, self._recorded_steps, self._whole_steps, self._worker_clock = TracedCalls(), 0, 0, None
        if stage.options.traces(stage.output.rank):
            self._pause()
            try:
                self._profiler = open_window(stage.device, self._give_way)
            except AnotherProfiler:
                self._step_aside(loop)
            except InheritedWindow:
                self._loops[loop].schedule.cancel()
                stage.output.caveat("This process was forked during a window on the GPU, so it can open none itself.")
            if not self._profiler:
                return
        stage.window, self._loop, self._opened_at = window, loop, loop.steps
        stage.flush()  # nothing is written during a window
        if self._profiler and stage.events:
            # The loop pauses here and as the window closes, so at both ends the workers have done all they were asked.
            self._worker_clock = WorkerClock() if loop.entry.workers else None
            if reason := why_cupti_stays():
                stage.output.warn(
                    f"The profiler's CUDA hooks stay attached after a window, because {reason}. A launch-bound job "
                    "can stay 20 to 30% slower; active=0 avoids that."
                )

    def _begin_step(self, step: int, window: WindowSteps) -> None:
        profiler, timer, self._in_step = self._profiler, self.stage.timer, step >= window.first
        if profiler and step == window.first:
            self._pause()
            profiler.record()
        if profiler and self._in_step:
            profiler.begin_step(step)
            timer.on_switch = profiler.mark
        elif profiler and step == window.warm_from:
            self._tracer = CallTracer(self.stage.sites, lambda: timer.running[0], self.stage.device)
            self._module_calls = self._tracer.module_calls

    def _end_step(self, *, whole: bool) -> None:
        self._stop_following_step_before()
        self.stage.timer.on_switch = None
        self._recorded_steps += self._in_step
        self._whole_steps += self._in_step and whole and not (self._profiler and self._profiler.ceiling.reached)
        self._in_step = False
        if tracer := self._tracer:
            self._tracer, self._traced_calls = None, tracer.finish()
            if tracer.error:
                self.stage.output.caveat(f"The lines of some copies could not be found: {tracer.error!r}")
        if self._profiler:
            self._profiler.end_step()

    def _give_way(self) -> None:
        if loop := self._loop:
            try:
                self.close()
                self._step_aside(loop)
            except Exception as error:
                self.stage.fail(error)

    def _step_aside(self, loop: LoopState) -> None:
        self._loops[loop].schedule.cancel()
        self.stage.output.warn(
            "Another profiler is in use, so StallWatch stepped aside: it times steps, but opens no window."
        )

    def _pause(self) -> None:
        self.stage.timer.begin(0, GAP | PAUSE | OURS)
