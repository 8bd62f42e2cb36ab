"""Says where a step is stuck, while it is. It only reports, and never ends or interrupts the job."""

import logging
import threading
import time
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._findings.hang import describe
from lit_stallwatch._model.samples import Hang
from lit_stallwatch._model.steps import DEVICE, HOST, Part
from lit_stallwatch._record.probe import AfterStep, LoopState, Probe, Stage
from lit_stallwatch._record.reporting.log import logger, say
from lit_stallwatch._record.sampling import worker
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._record.timer import RECENT_STEPS, TimedRows
from lit_stallwatch._report.finding_text import warning

_STUCK_S, _STUCK_TIMES_USUAL = 60.0, 10  # a step is stuck once it has passed both
_POLL_S = 1.0
_MAX_REPORTS = 10


class HangWatch(Probe):
    """Its thread looks at which row the timer is in, so a step pays nothing for it."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._stopped = threading.Event()
        self._loop: LoopState | None = None
        self._recent_ms: dict[int, list[float]] = {}  # by loop
        self._reported: set[object] = set()
        self._open: tuple[Hang, float] | None = None  # the one that hasn't ended, and when its step began
        with suppress(RuntimeError):  # no thread can be started
            threading.Thread(target=self._watch, name="stallwatch-hang", daemon=True).start()

    def step(self, loop: LoopState) -> None:
        self._loop = loop

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        if whole and (stuck := self._open):
            self._open = None
            self.stage.output.add(replace(stuck[0], waited_ms=(time.monotonic() - stuck[1]) * 1e3, ended=True))

    def drain(self, rows: TimedRows) -> None:
        for loop, steps in rows.steps_by_loop().items():
            step_ms = steps[-RECENT_STEPS:, DEVICE:HOST].sum(axis=1).tolist()
            self._recent_ms[loop] = (self._recent_ms.get(loop, []) + step_ms)[-RECENT_STEPS:]

    def close(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        row, stuck_s, done = None, 0.0, False
        try:
            # Polls are counted, not clocked, so that a job that was suspended isn't taken to have been stuck.
            while not self._stopped.wait(_POLL_S):
                if (latest := self.stage.timer.rows[-1]) is not row:
                    row, stuck_s, done = latest, 0.0, False
                    continue
                stuck_s += _POLL_S
                if not done and stuck_s >= _STUCK_S and self._is_overdue(stuck_s):
                    done = True
                    self._report(stuck_s, row)
        except Exception as error:  # only the loop's own thread can stop the measuring
            logger.debug("StallWatch's traceback", exc_info=error)

    def _usual_ms(self) -> float | None:
        recent = self._recent_ms.get(self._loop.number) if self._loop else None
        return float(np.median(recent)) if recent else None

    def _is_overdue(self, stuck_s: float) -> bool:
        timer = self.stage.timer
        # Between the steps of a plain loop the script may do anything, for any time. A framework's loop does not.
        is_own_code = timer.in_gap and timer.running[0] is Part.OTHER
        if is_own_code and not (self._loop and self._loop.entry.framework):
            return False
        return stuck_s * 1e3 > _STUCK_TIMES_USUAL * (self._usual_ms() or 0)

    def _report(self, stuck_s: float, row: object) -> None:
        timer, output, loop, began = self.stage.timer, self.stage.output, self._loop, time.monotonic() - stuck_s
        complete, part = self.stage.sites.complete, timer.running[0]
        stack, mailboxes = list(map(complete, stack_of(self.stage.thread))), list(worker.mailboxes.values())
        for mailbox in mailboxes:
            mailbox.ask_for_stacks()
        if mailboxes and self._stopped.wait(2 * worker.LISTEN_S):
            return
        answers = [stack for mailbox in mailboxes for stack in mailbox.stacks() if stack != []]
        workers = [stack and list(map(complete, stack)) for stack in answers]
        name, step = loop.entry.name if loop else "train", None if timer.in_gap or not loop else timer.step_number
        hang = Hang(len(self._reported), name, step, stuck_s * 1e3, self._usual_ms(), int(part), stack, workers)
        finding = describe(hang, output.rank if output.ranks.world_size > 1 else None)
        if timer.rows[-1] is row and finding.identity not in self._reported and len(self._reported) < _MAX_REPORTS:
            self._reported.add(finding.identity)
            self._open = hang, began
            with suppress(OSError):  # the disk may be the very thing that has failed
                output.add(hang)
            say(logging.WARNING if finding.severity == "warning" else logging.INFO, warning(finding, None))
