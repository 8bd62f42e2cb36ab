"""Turns an adapter's hooks into steps: it runs the timer, calls the probes, and passes on what they measure."""

import dataclasses
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from msgspec.structs import replace

from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.steps import FIRST, GAP, OURS, OWN, PAUSE, PROFILED, Part
from lit_stallwatch._record.cores import BusyCores
from lit_stallwatch._record.device import device_mib, device_name, tensors_in
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._record.probe import AfterStep, LoopState, Probe, Stage
from lit_stallwatch._record.probes import PROBES
from lit_stallwatch._record.reporting.reporter import Reporter
from lit_stallwatch._record.schedule import NEVER, LoopPlan
from lit_stallwatch._record.signals import signals_put_off
from lit_stallwatch._store.last_steps import LastSteps

_P = ParamSpec("_P")
_R = TypeVar("_R")
_DRAIN_S, _DRAIN_ROWS = 1.0, 512  # rows are written this often, or once there are this many
_PROBE_S = 0.25  # calling the probes takes up to 0.3 ms, which is about 0.1% at this rate
_LAST_EVENTS_WAIT_S = 5.0


def _guarded(
    method: "Callable[Concatenate[StepDriver, Stage, _P], _R]",
) -> "Callable[Concatenate[StepDriver, _P], _R | None]":
    """Calls `method` with the stage under way, if there is one, and keeps its failures from the job."""

    @functools.wraps(method)
    def guarded(driver: "StepDriver", /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        return stage.safely(method, driver, stage, *args, **kwargs) if (stage := driver.stage) else None

    return guarded


class StepDriver:
    """It lasts as long as its run. Between the run's stages, and after a failure, its hooks do nothing."""

    def __init__(self) -> None:
        self.stage: Stage | None = None
        self.loops: dict[str, LoopState] = {}
        self.loop: LoopState | None = None  # of the step under way
        self.wants_batch = False
        self._probes: list[Probe] = []
        self._stages = self._next_probed_step = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as one that comes with a copied model, has measured nothing."""
        return StepDriver, ()

    def start(self, stage: Stage, reporter: Reporter, last_steps: LastSteps | None) -> None:
        self._last_steps = last_steps
        self._began_at, self._axis = 0.0, 0  # of the step under way
        self.stage, self._reporter, self._probes = stage, reporter, []
        self._stages += 1
        self._probed = False  # the probes were called for the step under way
        self._drain_rows, self._drain_at, self._probe_at = 4, 0.0, 0.0  # drained early too, in case the job is killed
        self._busy_cores, self._uses_all_cores = BusyCores(), False
        stage.timer.begin(0, GAP | PAUSE)
        for kind in overrides.choose_probes(PROBES):
            self._probes.append(kind(stage))

    @_guarded
    def begin_epoch(
        self, stage: Stage, /, name: str, plan: Callable[[int], LoopPlan], *, resumed: bool = False, **facts: Any
    ) -> LoopState:
        """`plan` is given the number of steps that the loop has made. `facts` are fields of its `LoopEntry`."""
        if name not in self.loops:
            entry = LoopEntry(
                name,
                str(self._stages),
                device_name(stage.device),
                bool(stage.events),
                device_mib=device_mib(stage.device),
                **facts,
            )
            self.loops[name] = LoopState(len(self.loops), entry, LoopPlan())
            stage.output.add(entry)
        loop = self.loops[name]
        loop.plan, loop.fresh, self._next_probed_step = plan(loop.steps), not resumed, 0
        self.describe(loop, **facts)
        return loop

    @_guarded
    def describe(self, stage: Stage, /, loop: LoopState, **facts: Any) -> None:
        if (entry := replace(loop.entry, **facts)) != loop.entry:
            loop.entry = entry
            stage.output.add(entry)

    def replan(self, loop: LoopState, **changes: Any) -> None:
        loop.plan, self._next_probed_step = dataclasses.replace(loop.plan, **changes), 0

    def step(self, loop: LoopState | None, axis: int | None = None, slot: int = int(Part.DATA_WAIT)) -> None:
        """Ends the step under way and begins the next, in `slot`. `axis` is its place on the logger's step axis."""
        if not (loop and (stage := self.stage)):  # not `_guarded`: this is the hot path
            return
        try:
            timer, flags, now = stage.timer, FIRST if loop.fresh else 0, time.perf_counter()
            if self.loop and self._last_steps:
                self._last_steps.add(self.loop.number, self._axis, now - self._began_at)
            due = self._probed or now > self._probe_at or loop.steps >= self._next_probed_step
            if due or loop is not self.loop or len(timer.rows) > self._drain_rows:
                with signals_put_off():  # probes start the profiler and threads here
                    flags |= self._probe(stage, loop, now)
                now = time.perf_counter()
            self._began_at, self._axis = now, loop.steps if axis is None else axis
            timer.begin(loop.number, flags, self._axis, slot)
            self.loop, loop.fresh, self.wants_batch = loop, False, self._probed
            loop.steps += 1
        except Exception as error:
            stage.fail(error)

    def begin_fetch(self, loop: LoopState | None, axis: int | None = None, *, last: bool = False) -> bool:
        """A step begins with its fetch, unless that starts or stops workers. Says whether the step is put off."""
        if not (loop and (last or loop.starts_workers)):
            self.step(loop, axis)
            return False
        self.gap(AfterStep.SHORT_GAP if loop.fresh else AfterStep.GAP)
        self.switch(Part.DATA_WAIT)
        return True

    def end_fetch(self, loop: LoopState | None, then: int | None, axis: int | None = None, *, put_off: bool) -> None:
        """`then` is the part that follows, or None if there was no batch, and so is no step."""
        if put_off and then is not None:
            self.step(loop, axis, then)
        elif put_off or then is not None:
            self.switch(Part.OTHER if then is None else then)
        if then is None:
            self.gap(whole=False)

    @_guarded
    def batch_ready(
        self, stage: Stage, batch: Any, on_device: Callable[[], Iterable[Any]] = tuple, devices: Iterable[Any] = ()
    ) -> None:
        """Call it if `wants_batch`. The arguments are those of `Probe.batch`. A step with no loader has None."""
        self.wants_batch = False
        if (loop := self.loop) and loop.entry.batch_tensors is None and batch is not None:
            tensors = tensors_in(batch)
            size = loop.entry.loader.batch_size if loop.entry.loader else None
            size = size or next((int(tensor.size(0)) for tensor in tensors if tensor.dim()), None)
            on_host = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
            self.describe(loop, batch_tensors=len(tensors), batch_size=size, batch_on_host=on_host)
        for probe in self._probes:
            probe.batch(batch, on_device, list(devices))

    def switch(self, part: int) -> None:
        if stage := self.stage:  # not `_guarded`: this is the hot path
            try:
                stage.timer.switch(int(part))
            except Exception as error:
                stage.fail(error)

    @_guarded
    def leave_out(self, stage: Stage, correction_ms: float = 0.0) -> None:
        """The step or gap under way was not timed from its true start to its true end. A step still counts."""
        stage.timer.correct(correction_ms)
        if self.loop:
            stage.timer.relabel(flags=PROFILED)

    def region(self, part: Part, name: str | None = None) -> AbstractContextManager[Any]:
        return self.stage.region(part, name) if self.stage else nullcontext()

    @_guarded
    def gap(self, stage: Stage, then: AfterStep = AfterStep.GAP, *, whole: bool = True) -> None:
        """The steps stop for now. One that is not `whole` has had no batch, or was cut off, and is no step."""
        self._end_steps(stage, then, whole)

    @_guarded
    def analyse_now(self, stage: Stage) -> None:
        """The time that this takes is not the job's."""
        if threading.get_ident() != stage.thread:
            self._reporter.analyse_now()  # of what has been written: the timer is the loop's thread's alone
            return
        if self.loop:
            stage.timer.relabel(flags=PROFILED)
        else:
            stage.timer.begin(0, GAP | PAUSE | OURS)
        self._drain(stage)
        self._save()
        self._reporter.analyse_now()
        if not self.loop:
            stage.timer.begin(0, GAP)

    def flush(self) -> None:
        if self.stage:
            self._drain(self.stage)

    def ending(self, *, whole: bool) -> list[Callable[[], None]]:
        """Takes the stage off, and gives what ends it. Each of those must be called, whatever the others raise."""
        stage, self.stage, probes = self.stage, None, self._probes[::-1]
        if not stage:
            return []
        end_steps = functools.partial(self._end_steps, stage, AfterStep.GAP, whole)
        closes = [probe.close for probe in probes]
        return [end_steps, stage.patches.close, *closes, self._save, functools.partial(self._finish, stage)]

    def abandon(self) -> None:
        """In a forked child. The stage is never freed there: a child can't destroy its parent's CUDA events."""
        if stage := self.stage:
            self.stage = self.loop = None
            # Our threads vanish in the child, and what they refer to is never freed. That includes the script's
            # variables, such as an open file. Python clears those at its exit only if their module is still there.
            _inherited.extend([stage, sys.modules.get("__main__")])
            stage.sites.resolver = None  # or it would keep the Trainer and the model too
            stage.timer.detach()
            stage.patches.close()
            for probe in self._probes:
                probe.after_fork()

    def _probe(self, stage: Stage, loop: LoopState, now: float) -> int:
        """Does all that not every step needs, and gives the coming step's flags."""
        timer = stage.timer
        for probe in reversed(self._probes):
            probe.end_step(AfterStep.STEP, whole=True)
        due = now > self._drain_at or len(timer.rows) > self._drain_rows
        if len(timer.rows) >= 2 * _DRAIN_ROWS if stage.window else due:  # a window would trace it as part of a step
            if stage.events and not stage.events.capturing():
                stage.events.follow_stream()
            timer.switch(Part.OTHER)
            began = time.perf_counter()
            self._drain(stage)
            self._drain_rows = len(timer.rows) + min(2 * self._drain_rows, _DRAIN_ROWS)
            timer.add_pause(OWN, began, now := time.perf_counter())
            self._drain_at = now + _DRAIN_S
        if self.loop is not loop and timer.in_gap:
            timer.relabel(loop.number)
        self._next_probed_step, slowed = NEVER, False
        for probe in self._probes:
            if call := probe.step(loop):
                self._next_probed_step, slowed = min(self._next_probed_step, call.next_step), slowed or call.slows
        if self._uses_all_cores and self._reporter.is_analysing:
            self._next_probed_step, slowed = 0, True
        # A probe that wants the very next step is at work in this one. A loop's first batch is always looked at.
        self._probed, self._probe_at = self._next_probed_step <= loop.steps + 1 or not loop.steps, now + _PROBE_S
        timer.own_s += time.perf_counter() - now
        return PROFILED if slowed else 0

    def _end_steps(self, stage: Stage, then: AfterStep, whole: bool) -> None:
        loop, self.loop, window = self.loop, None, stage.window
        if loop and not whole:
            stage.timer.on_switch = None
            stage.timer.relabel(flags=GAP)
            stage.timer.recast(Part.DATA_WAIT, Part.OTHER)
            loop.steps -= 1
        elif loop and self._last_steps:
            self._last_steps.add(loop.number, self._axis, time.perf_counter() - self._began_at)
        for probe in reversed(self._probes):
            probe.end_step(then, whole=whole)
        if loop or stage.window is not window:
            stage.timer.begin(0, GAP)

    def _drain(self, stage: Stage) -> None:
        if (stage.events and stage.events.capturing()) or not (rows := stage.timer.drain()):
            return
        for probe in self._probes:
            probe.drain(rows)
        stage.output.journal.add_rows(rows.values, rows.costs)
        self._reporter.add(rows, [loop.entry for loop in self.loops.values()])
        if self.stage and (occasion := self._reporter.occasion(stage.last_window)):
            self._save()
            # Such a job's threads wait for each other, so a core that the analysis takes slows a step many times.
            self._uses_all_cores = stage.device.type == "cpu" and self._busy_cores.fill_all(torch.get_num_threads())
            self._reporter.analyse_later(occasion)

    def _save(self) -> None:
        for probe in self._probes:
            probe.save()

    def _finish(self, stage: Stage) -> None:
        """What follows the last step is shut-down. Its last events are polled for, never synchronised with."""
        stage.timer.relabel(flags=GAP | PAUSE)
        stage.timer.begin(0, GAP | PAUSE)
        deadline = time.monotonic() + _LAST_EVENTS_WAIT_S
        self._drain(stage)
        while len(stage.timer.rows) > 1 and time.monotonic() < deadline:
            time.sleep(0.001)
            self._drain(stage)
        stage.timer.detach()
        stage.timer.forget()
        stage.events, self._probes = None, []


_inherited: list[object] = []
