"""Counts a loop's syncs by line over its first steps, and marks them in any open window."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from lit_stallwatch._model.journal import Operand
from lit_stallwatch._model.steps import OWN, PROFILED
from lit_stallwatch._model.trace import LOOKUP_MARK, SITE_MARK
from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.device import tensors_in
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.probe import LoopState, Tally
from lit_stallwatch._record.probes.syncs import cuda_warnings
from lit_stallwatch._record.probes.syncs.cpu_emulator import SyncEmulator
from lit_stallwatch._record.probes.syncs.placement import Placement
from lit_stallwatch._record.probes.syncs.read_observer import CAN_OBSERVE, ReadObserver
from lit_stallwatch._record.timer import StepTimer

_STEPS = 300
_CROWD = 12  # syncs in a step
_GOLDEN = 0.6180339887
_SIMULATED_STEPS = 110
_BUDGET_S = 1.0  # a job that syncs hundreds of times a step is counted over fewer steps


class SyncCounter:
    def __init__(
        self,
        device: torch.device,
        timer: StepTimer,
        sites: CallSites,
        output: RunOutput,
        fail: Callable[[Exception], None],
    ) -> None:
        self.on_count: Callable[[bool], None] | None = None  # told when counting starts and stops
        self._timer, self._sites, self._output, self._fail = timer, sites, output, fail
        self._real, self._on_cpu = device.type == "cuda", device.type == "cpu"
        self._thread = threading.get_ident()
        self._loop: LoopState | None = None
        self._simulator: SyncEmulator | ReadObserver | None = None
        self._spent_s = 0.0
        self._in_step = 0  # syncs so far
        if self._real and cuda_warnings.in_use_by_user():
            self._real = False
            output.caveat("torch's sync debug mode was already on, so syncs could not be traced to their lines.")

    def plan(self, loop: LoopState, *, simulate_gpu: bool) -> None:
        if self._real:
            loop.tally = Tally(loop.steps, loop.steps + _STEPS, simulated=False)
        elif self._on_cpu and simulate_gpu:
            loop.tally = Tally(loop.steps, loop.steps + _SIMULATED_STEPS, simulated=True)
        elif self._on_cpu and CAN_OBSERVE and loop.entry.name == "train":
            # Past the first step's one-off work, and with an optimizer step in it.
            step = min(max(loop.plan.cycle - 1, 1), (loop.plan.end or _STEPS) - 1)
            loop.tally = Tally(step, step + 1, simulated=True)

    def cover(self, loop: LoopState, end: int) -> None:
        """Makes sure of counting up to `end`, as a window needs for its lines."""
        if self._real:
            loop.tally = loop.tally or Tally(loop.steps, end, simulated=False)
            loop.tally.end = max(loop.tally.end, end)

    def begin_step(self, loop: LoopState, *, in_window: bool) -> bool:
        """Says whether counting will slow the step."""
        self.end_step()
        tally = loop.tally
        if tally and self._loop is loop and self._real:
            tally.crowded = self._in_step >= _CROWD
        if tally and (loop.steps >= tally.end or (self._spent_s > _BUDGET_S and not in_window)):
            self.save(loop)
            tally = loop.tally = None
        if not tally or loop.steps < tally.first_step:
            self.pause()
            return False
        if tally.crowded and not in_window:
            # Hearing of that many syncs slows a step by more than can be measured and taken off. So half the
            # steps, in no regular pattern, are timed, and the others are counted.
            if loop.steps * _GOLDEN % 1 < 0.5:
                self.pause()
                return False
        tally.steps += 1
        self._in_step = 0
        if self._loop is None and self.on_count:
            self.on_count(True)
        self._loop = loop
        if self._real:
            cuda_warnings.listen(self._on_sync)
        return tally.crowded

    def batch_ready(
        self, batch: Any, owners: Callable[[], Iterable[Any]], devices: list[Any], *, simulate_gpu: bool
    ) -> None:
        """Fetching is over: from here on, with no GPU, tensors are followed."""
        if not (self._loop and self._on_cpu):
            return
        if not self._simulator:
            report = self._on_simulated
            self._simulator = (
                SyncEmulator(Placement(all_parameters=True), report) if simulate_gpu else ReadObserver(report)
            )
        placement = self._simulator.placement
        placement.devices[1:] = devices
        placement.adopt([batch, *owners()])
        if not self._loop.entry.framework:
            for tensor in tensors_in(batch):
                placement.unmoved[tensor] = True
        self._timer.relabel(flags=PROFILED)
        self._simulator.stop()
        self._simulator.start()

    def end_step(self) -> None:
        if self._simulator:
            self._simulator.stop()
            if self._simulator.error:
                self._output.caveat(f"Some tensors could not be followed on the CPU: {self._simulator.error!r}")

    def drop_step(self, loop: LoopState) -> None:
        if self._loop and loop.tally:
            loop.tally.steps -= 1

    def pause(self) -> None:
        counting, self._loop = self._loop, None
        cuda_warnings.unlisten(self._on_sync)
        self.end_step()
        if counting and self.on_count:
            self.on_count(False)

    def save(self, loop: LoopState) -> None:
        if loop.tally and loop.tally.steps:
            self._output.add_locations(self._sites)
            self._output.add(loop.tally.census(loop.entry.name))

    def _on_sync(self, frame: FrameType, op: str | None) -> AbstractContextManager[Any] | None:
        if not self._loop or self._timer.in_gap:
            return None  # closing a window synchronises
        if threading.get_ident() != self._thread and not torch_internals.in_backward():
            return None  # another thread's wait doesn't hold up the loop, unless it is autograd's
        try:
            began = time.perf_counter()
            with torch_internals.fast_mark(LOOKUP_MARK):
                mark = torch_internals.fast_mark(f"{SITE_MARK}{self._count(frame, op)}")
            self._spent_s += (ended := time.perf_counter()) - began
            self._timer.add_pause(OWN, began, ended)
        except Exception as error:
            self._fail(error)
            return None
        return mark

    def _on_simulated(self, frame: FrameType, op: str, operand: Operand | None) -> None:
        if operand:
            self._sites.note_operand(frame, operand)
        self._count(frame, op)

    def _count(self, frame: FrameType, op: str | None) -> int:
        part, region = self._timer.running
        self._in_step += 1
        location = self._sites.find(frame, op, region)
        self._sites.keep_source(location)
        if self._loop and self._loop.tally:
            self._loop.tally.counts[location, int(part)][self._loop.steps - 1] += 1
        return location
