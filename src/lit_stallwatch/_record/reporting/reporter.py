"""Decides when the run is analysed, and tells the user what came of it."""

import logging
import time
from contextlib import closing, nullcontext, suppress
from itertools import count
from typing import Any

from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._record.reporting.background_analysis import AnalysisRequest, BackgroundAnalysis
from lit_stallwatch._record.reporting.log import say
from lit_stallwatch._record.reporting.tensorboard_writer import TensorBoardWriter
from lit_stallwatch._record.reporting.trackers import Trackers
from lit_stallwatch._record.reporting.whereabouts import common_folder, script_command
from lit_stallwatch._record.signals import keep_exit_by_ctrl_c
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._report.finding_text import warning
from lit_stallwatch._report.markdown import to_markdown
from lit_stallwatch._report.summary import Whereabouts, closing_summary, unanalysed
from lit_stallwatch._statistics import MAX_START_UP_STEPS

_FIRST_ANALYSIS_S, _MAX_ANALYSIS_INTERVAL_S = 10.0, 900.0
_MID_RUN_PEER_WAIT_S = 5.0
_STEPS_TO_WARN = MAX_START_UP_STEPS + 2  # while the run goes on: fewer may all be start-up


class Reporter:
    def __init__(self, output: RunOutput) -> None:
        self._output, self._analysis = output, BackgroundAnalysis(output)
        self._writer: TensorBoardWriter | None = None
        self._trackers: Trackers | None = None
        self._logdir = output.location
        self._shown: Results | None = None
        self._warned: set[Any] = set()
        self._logged: dict[object, Finding] = {}  # each warning as it was last given, by identity
        self._summarised: set[str] = set()
        self._window: str | None = None  # the latest that was analysed
        self._occasions, self._stages = count(), count(1)
        self._interval_s = _FIRST_ANALYSIS_S
        self._due: float | None = None

    def open(self, writer: Any, every: int, trackers: Trackers | None) -> None:
        if self._output.mirror:
            self._output.mirror.restore()
        if not (self._output.rank or overrides.is_trial):
            self._trackers = trackers
            if trackers:
                trackers.find_runs()
            writer = None if overrides.staging else writer  # the job's own event file is put aside
            forward = trackers.add_scalars if trackers else None
            self._writer = TensorBoardWriter(writer, self._output.folder.path, every, forward)
            self._logdir = common_folder(self._output.location, getattr(writer, "log_dir", None))

    def add(self, rows: TimedRows, loops: list[LoopEntry]) -> None:
        self._show(final=False)
        if self._writer:
            self._writer.add(rows, loops)

    def occasion(self, last_window: str | None) -> str | None:
        """A name for the analysis that is due, if one is: after a window, and at ever longer intervals."""
        if overrides.is_trial:  # an analysis would take a core from it
            return None
        if last_window not in (self._window, None):
            self._window = last_window
            return last_window
        now = time.monotonic()
        self._due = self._due or now + self._interval_s
        if now < self._due:
            return None
        self._interval_s = min(2 * self._interval_s, _MAX_ANALYSIS_INTERVAL_S)
        self._due += self._interval_s
        return f"timed{next(self._occasions)}"

    @property
    def is_analysing(self) -> bool:
        return self._analysis.is_running

    def analyse_later(self, occasion: str) -> None:
        self._output.count_cores()
        self._analysis.submit(AnalysisRequest(occasion, _MID_RUN_PEER_WAIT_S))

    def analyse_now(self) -> None:
        self._analysis.submit(AnalysisRequest("asked", 0.0, awaited=True))

    def send_all(self) -> None:
        """Gives the trackers what they have not had yet, after `analyse_now`."""
        if self._writer:
            self._writer.write_open_intervals()
        if self._trackers and self._analysis.results:
            self._trackers.add_report(self._analysis.results)

    def results(self) -> Results | None:
        results, problem, folder = self._analysis.results, self._analysis.problem, self._output.location
        return (results or Results()).with_caveats(unanalysed(problem, folder)) if problem else results

    def close(self, peer_wait_s: float) -> None:
        if overrides.is_trial and self._output.ranks.world_size == 1:
            return
        try:
            with suppress(OSError):  # with a full disk, what was written before is still reported
                self._output.count_cores()
            self._analysis.submit(AnalysisRequest(f"end{next(self._stages)}", peer_wait_s, awaited=True))
            if problem := self._analysis.problem:
                say(logging.WARNING, unanalysed(problem, self._output.location))
            self._show(final=True)
        finally:
            writer, trackers, self._writer, self._trackers = self._writer, self._trackers, None, None
            with closing(trackers) if trackers else nullcontext():
                if writer:
                    writer.close()
        if self._output.mirror:
            self._output.mirror.remove()
        keep_exit_by_ctrl_c()

    def _show(self, *, final: bool) -> None:
        results = self._analysis.results
        if not results or self._output.rank or (results is self._shown and not final):
            return
        self._shown = results
        for finding in results.findings:
            is_past_start_up = final or results.loops[finding.loop].steps >= _STEPS_TO_WARN
            # A finding is worth saying again once its lines are known.
            key = finding.identity, bool(finding.sites)
            is_new = not self._warned & {key, (finding.identity, True)} and not rule_of(finding).logged_at_once
            if finding.severity == "warning" and is_past_start_up and is_new:
                self._warned.add(key)
                say(logging.WARNING, warning(finding, results, self._logged.values()))
                self._logged[finding.identity] = finding
        if final and (names := [name for name in results.loops if name not in self._summarised]):
            self._summarised.update(names)
            files = Whereabouts(self._output.location, self._logdir, script_command())
            say(logging.INFO, closing_summary(results, names, files, self._logged))
        if self._trackers:
            self._trackers.add_report(results)
        if self._writer:
            self._writer.show(to_markdown(results), results.loops)
