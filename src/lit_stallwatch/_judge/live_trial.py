"""Keeps one process of a script running, and has it time blocks of steps. If the script ends, it is started again."""

import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lit_stallwatch._judge.failures import TimedOut, TrialFailed
from lit_stallwatch._judge.runner import OutOfTime, Runner
from lit_stallwatch._judge.running import Running
from lit_stallwatch._script.trial import record
from lit_stallwatch._script.trial.record import Block
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._store.folder import whole_file

_ENDLESS_STEPS = 10**9
_PLAN = {"diagnoses": False, "checks": False, "is_live": True}
_POLL_S = 0.002
_BLOCKS_IN_A_SHORT_SCRIPT = 4


class LiveTrial(ExitStack):
    """Closing it ends the process."""

    def __init__(self, runner: Runner, form: Variant) -> None:
        super().__init__()
        self._runner, self._form = runner, form
        self._running: Running | None = None
        self._blocks = 0  # that this process has timed
        self._most_steps = _ENDLESS_STEPS  # of a block

    def expect(self) -> None:
        self._runner.expect(self._form, steps=_ENDLESS_STEPS, **_PLAN)

    def step_ms(self, block: Block, *, cold_steps: int) -> float:
        """A new process needs `cold_steps` to warm up. Raises `TrialFailed` and `OutOfTime`."""
        while True:
            if not self._running:
                running = self._runner.trials.started(self._form, _ENDLESS_STEPS, self._runner.spare_s, **_PLAN)
                self._running = self.enter_context(running)
                self._blocks, block = 0, replace(block, warm_up_steps=cold_steps)
            block = replace(block, steps=min(block.steps, self._most_steps))
            try:
                if (step_ms := self._time(self._running, block)) is not None:
                    return step_ms
                steps = self._runner.trials.finish(self._running, self._runner.hang_s).loop.steps
                if not self._blocks and block.steps <= max(steps // _BLOCKS_IN_A_SHORT_SCRIPT, 1):
                    raise TrialFailed("ends too soon to be timed")
                self._most_steps = max(steps // _BLOCKS_IN_A_SHORT_SCRIPT, 1)
            except BaseException:
                self.close()
                raise
            self.close()

    def close(self) -> None:
        self._running = None
        super().close()

    def _time(self, running: Running, block: Block) -> float | None:
        """None if the script has ended."""
        scratch, hung_at_s = Path(running.run.request.scratch), time.monotonic() + self._runner.hang_s
        with whole_file(scratch / record.BLOCK.format(self._blocks)) as file:
            file.write(msgspec.msgpack.encode(block))
        while not (answer := scratch / record.STEP_MS.format(self._blocks)).exists():
            if running.run.is_over:
                return None
            if self._runner.spare_s < 0:
                raise OutOfTime
            if time.monotonic() > hung_at_s:
                raise TimedOut(f"had not made {block.steps} steps after {self._runner.hang_s:.0f} s")
            time.sleep(_POLL_S)
        self._blocks += 1
        return msgspec.msgpack.decode(answer.read_bytes(), type=float)
