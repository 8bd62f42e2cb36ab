"""The capture of one stage, such as a fit: from its first step to its last."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lit_stallwatch._model.steps import FIRST, GAP, OWN, PAUSE, POWER, PROFILED, Part
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.device import CudaEvents
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.probes.pauses import PauseTimer
from lit_stallwatch._record.probes.power import PowerMeter
from lit_stallwatch._record.probes.profiler.probe import Profiler
from lit_stallwatch._record.probes.syncs.probe import SyncCounter
from lit_stallwatch._record.timer import StepTimer, TimedRows

_DRAIN_ROWS = 512
_DRAIN_S = 1.0
_RETRY_POLL_S = 0.1  # a poll costs 80 µs
_LAST_EVENTS_S = 5.0


class StepDriver:
    def __init__(
        self,
        device: torch.device,
        sites: CallSites,
        output: RunOutput,
        *,
        traced: bool,
        deliver: Callable[[TimedRows], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self.device, self.thread = device, threading.get_ident()
        self._events = CudaEvents(device) if device.type == "cuda" else None
        self.timer = StepTimer(self._events)
        self.timer.begin(0, GAP | PAUSE)
        self.census = SyncCounter(device, self.timer, sites, output, fail)
        self.tracer = Profiler(device, self.timer, sites, output, fail)
        self.loop: LoopState | None = None  # of the step under way
        self._traced, self._deliver = traced, deliver
        self._meter = PowerMeter(device) if self._events and traced else None
        self._near_window = False
        self._retries = self._events.retries() if self._events else 0
        self._drain_rows = 4  # early on too, in case the job is killed
        self._drain_at = self._poll_at = 0.0
        self._pauses = PauseTimer(self.timer.add_pause)

    def begin_step(self, loop: LoopState, axis: int, slot: int) -> None:
        timer, flags = self.timer, FIRST if loop.fresh else 0
        now = time.perf_counter()
        if now > self._drain_at or len(timer.rows) > self._drain_rows:
            self._tidy_up()
            now = time.perf_counter()  # that was a pause of its own
        if self._events and now > self._poll_at:
            self._poll_retries(now)
        if self.loop is not loop:
            loop.wake_at = 0
            if timer.in_gap:
                timer.relabel(loop.number)
        if loop.steps >= loop.wake_at:
            flags |= self._wake(loop)
        timer.own_s += time.perf_counter() - now
        timer.begin(loop.number, flags, axis, slot)
        self.loop, loop.fresh = loop, False
        loop.steps += 1

    def begin_gap(self, *, whole: bool = True, keep_window: bool = False) -> None:
        """The steps stop for now. One that is not `whole` has had no batch, or was cut off, and is no step."""
        loop, self.loop = self.loop, None
        if loop:
            self.tracer.end_step(whole=whole)
            if not whole:
                self.timer.relabel(flags=GAP)
                self.timer.recast(Part.DATA_WAIT, Part.OTHER)
                self.census.drop_step(loop)
                loop.steps -= 1
        self.census.pause()
        if self.tracer.span and not keep_window:
            self.tracer.close()
        elif not loop:
            return
        self.timer.begin(0, GAP)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """For our own work, when the user has asked for it in the middle of the run."""
        if self.loop:
            self.timer.relabel(flags=PROFILED)
            yield
        else:
            self.timer.begin(0, GAP | PAUSE)
            yield
            self.timer.begin(0, GAP)

    def drain(self) -> None:
        self._pauses.report_collections()
        if not (self._events and self._events.capturing()) and (rows := self.timer.drain()):
            if self._meter and self._near_window:
                rows.values[:, POWER] = self._meter.shares(rows.edges)
            self._deliver(rows)

    def release(self) -> None:
        """Puts back all that was changed, whatever fails on the way."""
        try:
            try:
                self._pauses.close()
                self.census.pause()
            finally:
                self.tracer.close()
        finally:
            self.timer.on_switch = None

    def abandon(self) -> None:
        """In a forked child, which must not touch the device."""
        self._pauses.close()
        self.timer.detach()
        self.census.end_step()

    def finish(self) -> None:
        """What follows the last step is shut-down. Its last events are polled for, never synchronised with."""
        self.timer.relabel(flags=GAP | PAUSE)
        self.timer.begin(0, GAP | PAUSE)
        deadline = time.monotonic() + _LAST_EVENTS_S
        self.drain()
        while len(self.timer.rows) > 1 and time.monotonic() < deadline:
            time.sleep(0.001)
            self.drain()
        self.timer.detach()
        self.timer.forget()
        self._events = None

    def _wake(self, loop: LoopState) -> int:
        self.census.end_step()
        wake_at = self.tracer.before_step(loop, traced=self._traced)
        if span := self.tracer.span:
            self.census.cover(loop, span.end)
            self._near_window = True
            if loop.steps == span.warm_from:
                self.drain()  # nothing is written during a window
        crowded = self.census.begin_step(loop, in_window=bool(span))
        self.tracer.begin_step(loop)
        self._near_window = bool(loop.tally)
        slowed = crowded or bool(span) or loop.steps < loop.settled_from
        loop.wake_at = loop.steps + 1 if slowed or loop.tally else wake_at
        return PROFILED if slowed else 0

    def _poll_retries(self, now: float) -> None:
        assert self._events
        before, self._retries = self._retries, self._events.retries()
        self.timer.add_retries(max(self._retries - before, 0))
        # Where there are retries, it matters in which step.
        self._poll_at = now + _RETRY_POLL_S * (not self._retries)

    def _tidy_up(self) -> None:
        if self.tracer.span and len(self.timer.rows) < 2 * _DRAIN_ROWS:
            return  # it would be traced as part of a step
        self.census.end_step()
        self._pauses.renew()
        if self._events and not self._events.capturing():
            self._events.follow_stream()
        self.timer.switch(Part.OTHER)
        began = time.perf_counter()
        self.drain()
        self._drain_rows = len(self.timer.rows) + min(2 * self._drain_rows, _DRAIN_ROWS)
        self._drain_at = time.perf_counter() + _DRAIN_S
        self.timer.add_pause(OWN, began, time.perf_counter())
