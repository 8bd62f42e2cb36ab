"""Decides when the run is analysed, and tells the user what came of it."""

import logging
import time
from itertools import count
from typing import Any

from msgspec.structs import replace

from lit_stallwatch._model.report import Results
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.ranks import Ranks
from lit_stallwatch._record.reporting.background_analysis import AnalysisRequest, BackgroundAnalysis
from lit_stallwatch._record.reporting.log import say
from lit_stallwatch._record.reporting.tensorboard_writer import TensorBoardWriter
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._report import text
from lit_stallwatch._report.markdown import to_markdown

_FIRST_ANALYSIS_S = 10.0
_LONGEST_INTERVAL_S = 900.0
_PEER_WAIT_S = 5.0
_STEPS_TO_WARN = 12  # while the run goes on; fewer say too little


class Reporter:
    def __init__(self, output: RunOutput, ranks: Ranks) -> None:
        self.ranks, self._output, self._analyst = ranks, output, BackgroundAnalysis(output, ranks)
        self._board: TensorBoardWriter | None = None
        self._own_writer: Any = None
        self._logdir = output.location
        self._shown: Results | None = None
        self._warned: set[Any] = set()
        self._summarised: set[str] = set()
        self._occasions = count()
        self._interval_s = _FIRST_ANALYSIS_S
        self._due: float | None = None

    def open(self, board: TensorBoardWriter, own_writer: Any, logdir: str | None) -> None:
        self._board, self._own_writer = board, own_writer
        self._logdir = text.common_folder(self._output.location, logdir)

    def add(self, rows: TimedRows, loops: list[LoopState]) -> None:
        if self._board:
            self._board.add(rows, [loop.entry for loop in loops])
            self._show(final=False)

    def occasion(self) -> str | None:
        """A name for the analysis that is due, if one is: often at first, then ever more seldom."""
        now = time.monotonic()
        self._due = self._due or now + self._interval_s
        if now < self._due:
            return None
        self._interval_s = min(2 * self._interval_s, _LONGEST_INTERVAL_S)
        self._due += self._interval_s
        return f"timed{next(self._occasions)}"

    def analyse_later(self, occasion: str) -> None:
        self._analyst.submit(AnalysisRequest(occasion, _PEER_WAIT_S))

    def analyse_now(self) -> None:
        self._analyst.submit(AnalysisRequest("asked", 0.0, awaited=True))

    def results(self) -> Results | None:
        results, problem = self._analyst.results, self._analyst.problem
        if not problem:
            return results
        results = results or Results()
        return replace(results, caveats=[*results.caveats, text.unanalysed(problem, self._output.location)])

    def close(self, job: AnalysisRequest, loops: list[LoopState]) -> None:
        try:
            self._analyst.submit(job)
            if problem := self._analyst.problem:
                say(logging.WARNING, text.unanalysed(problem, self._output.location))
            if self._board:
                self._board.finish([loop.entry for loop in loops])
                self._show(final=True)
        finally:
            writer, self._board, self._own_writer = self._own_writer, None, None
            if writer:
                writer.close()
        if self._output.mirror:
            self._output.mirror.remove()

    def _show(self, *, final: bool) -> None:
        results = self._analyst.results
        if not results or not self._board or (results is self._shown and not final):
            return
        self._shown = results
        for finding in results.findings:
            ripe = final or results.loops[finding.loop].steps >= _STEPS_TO_WARN
            if finding.severity == "warning" and ripe and finding.identity not in self._warned:
                self._warned.add(finding.identity)
                say(logging.WARNING, text.warning(finding, results))
        if final and (fresh := [name for name in results.loops if name not in self._summarised]):
            self._summarised.update(fresh)
            say(logging.INFO, text.closing_summary(results, fresh, self._output.location, self._logdir))
        self._board.show(to_markdown(results), max((loop.steps for loop in results.loops.values()), default=0))
