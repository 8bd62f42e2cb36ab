"""One watched run, and the one place where our own failures end up: everything beneath it raises."""

import atexit
import logging
import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

from lit_stallwatch._config import Options, switched_off
from lit_stallwatch._model.report import Results
from lit_stallwatch._model.samples import SetUp
from lit_stallwatch._record.abrupt_end import WaitingShell, shell_for
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.datasets.watch import note_starts
from lit_stallwatch._record.device import CudaEvents
from lit_stallwatch._record.driver import StepDriver
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._record.probe import Stage
from lit_stallwatch._record.reporting.log import logger, say
from lit_stallwatch._record.reporting.reporter import Reporter
from lit_stallwatch._record.reporting.trackers import Trackers
from lit_stallwatch._record.sampling.worker import reach_workers
from lit_stallwatch._record.signals import SignalErrorsKept, from_signal_handler, pass_on_signals
from lit_stallwatch._record.timer import StepTimer, WholeStepTimer
from lit_stallwatch._report.report import Report
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._words import plain

_R = TypeVar("_R")
# How long rank 0 waits for the others to analyse their traces. A failing job must not keep its scheduler waiting.
_PEER_WAIT_S, _HURRIED_PEER_WAIT_S = 20.0, 2.0
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(self, options: Options, *, by_step_finder: bool = False) -> None:
        self.options = overrides.options or options
        self.driver = StepDriver()
        self.patches = Patches()  # the adapter's, undone when the stage ends
        self.sites = CallSites()
        self.output: RunOutput | None = None
        self._reporter: Reporter | None = None
        self._shell: WaitingShell | None = None
        self._failure: str | None = None
        self.prepared_at: float | None = None  # the run's start-up is counted from here
        if not by_step_finder:
            overrides.on_new_session()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as one that comes with a copied model, has measured nothing."""
        return Session, (self.options,)

    def safely(self, action: Callable[..., _R], *args: Any, **kwargs: Any) -> _R | None:
        """For an adapter's own work."""
        if not self._failure:
            try:
                with SignalErrorsKept():
                    return action(*args, **kwargs)
            except Exception as error:
                self.fail(error)
        return None

    def prepare(self) -> None:
        """Call it through `safely`, as early as the framework allows: workers that start before it can't be sampled."""
        if self.prepared_at is None and not switched_off():
            self.prepared_at = time.perf_counter()
            self.patches.callback(setattr, self, "prepared_at", None)
            reach_workers(self.patches)
            note_starts(self.patches, self.sites)

    def hand_over(self, successor: "Session") -> None:
        """For an adapter that finds, only after it has prepared, that a new run has begun."""
        prepared_at = self.prepared_at
        self.patches.close()
        successor.prepare()
        successor.prepared_at = prepared_at or successor.prepared_at

    def start(
        self, base: str, device: torch.device, every: int, writer: Any = None, loggers: Sequence[Any] = ()
    ) -> None:
        """Starts a stage. Call it through `safely`.

        `base` is the folder for a user who has named none. Scalars are written for `every` steps, to the TensorBoard
        `writer` or else to an event file of the run's own. `loggers` are a Lightning Trainer's other loggers.
        """
        self.prepare()
        set_up = SetUp((time.perf_counter() - (self.prepared_at or 0)) * 1e3)
        if not self.output or not self._reporter:
            self.output = RunOutput(os.fspath(self.options.dirpath or base), float(self.options.min_saving))
            self._reporter = Reporter(self.output)
        trackers = Trackers(loggers, self.output.warn, self._send_all) if self.options.all_loggers else None
        self._reporter.open(writer, every, trackers)
        self.output.add(set_up)
        if device.type not in ("cpu", "cuda"):
            self.output.warn(
                f"There is no device clock for {device.type}, so times are the host's: queued work is charged to "
                "the part that waits for it, and syncs are not found."
            )
        events, driver = CudaEvents(device) if device.type == "cuda" else None, self.driver
        timer = StepTimer(events) if overrides.times_parts else WholeStepTimer(events)
        if overrides.reports_abrupt_end:
            self._shell = shell_for(self.output, sum(loop.steps for loop in driver.loops.values()))
        driver.start(
            Stage(self.options, device, events, timer, self.sites, self.output, driver.flush, self.fail, self.safely),
            self._reporter,
            self._shell.last_steps if self._shell else None,
        )
        _sessions.add(self)
        atexit.register(self.stop, hurried=True)

    def caveat(self, text: str, *, warn: bool = False) -> None:
        if self.output and self.driver.stage:
            self.safely(self.output.warn if warn else self.output.caveat, text)

    def report(self) -> Report:
        self.driver.analyse_now()
        results = (self._reporter and self._reporter.results()) or Results(caveats=["No step has been measured."])
        return Report(results.with_caveats(self._failure) if self._failure else results)

    def stop(self, error: BaseException | None = None, *, whole: bool = True, hurried: bool = False) -> None:
        """Ends the stage: puts everything back, keeps what was measured, and reports. `error` is one of the job's."""
        if error:
            self.caveat(f"The job ended in {type(error).__name__}.")
        ending = self.driver.ending(whole=whole)
        atexit.unregister(self.stop)
        shell, self._shell = self._shell, None
        # Latest first, and each runs whatever became of those before it.
        with SignalErrorsKept(), ExitStack() as steps:
            if shell:
                steps.callback(self._attempt, shell.dismiss)
            if self._reporter and ending:
                wait_s = _HURRIED_PEER_WAIT_S if hurried or error else _PEER_WAIT_S
                steps.callback(self._attempt, self._reporter.close, wait_s)
            for action in reversed([*ending, self.patches.close]):
                steps.callback(self._attempt, action)

    def fail(self, error: Exception) -> None:
        """An exception from one of the job's signal handlers ends the measuring too, but is raised again."""
        is_the_jobs = from_signal_handler(error)
        self._note_failure(error, quietly=is_the_jobs)
        self.stop(whole=False, hurried=True)
        if is_the_jobs:
            raise error
        overrides.on_failure()

    def _send_all(self) -> None:
        self.driver.analyse_now()
        if self._reporter:
            self.safely(self._reporter.send_all)

    def _attempt(self, action: Callable[..., Any], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            pass_on_signals(error)
            self._note_failure(error)

    def _note_failure(self, error: Exception, *, quietly: bool = False) -> None:
        if not self._failure:
            self._failure = plain(f"StallWatch stopped measuring after {type(error).__name__}: {error}")
            with SignalErrorsKept(), suppress(Exception):
                if not quietly:
                    say(logging.WARNING, f"{self._failure}. Training goes on, and what was measured so far is kept.")
                    logger.debug("StallWatch's traceback", exc_info=error)
                if self.output:
                    self.output.caveat(self._failure)


def stop_all(*, whole: bool = True) -> None:
    for session in list(_sessions):
        session.stop(whole=whole)


def _abandon_in_child() -> None:
    for session in _sessions:
        atexit.unregister(session.stop)
        session.driver.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_in_child)
