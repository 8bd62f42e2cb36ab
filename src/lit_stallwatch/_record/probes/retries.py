"""Counts the times that the allocator ran out of GPU memory and tried again."""

import time

from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage

_READ_EVERY_S = 0.1  # a reading was measured to cost 80 µs, which this keeps under 0.1% of the time


class RetryCounter(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._retries = stage.events.retries() if stage.events else 0
        self._read_at = 0.0

    def step(self, loop: LoopState) -> NextCall | None:
        return NextCall(loop.steps + 1) if self._retries else None  # once there are any, it matters in which step

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        # The steps before a gap may be the last, or the next may be another loop's.
        if self.stage.events and (self._retries or then is AfterStep.GAP or time.perf_counter() > self._read_at):
            before, self._retries = self._retries, self.stage.events.retries()
            self.stage.timer.add_retries(max(self._retries - before, 0))
            self._read_at = time.perf_counter() + _READ_EVERY_S
