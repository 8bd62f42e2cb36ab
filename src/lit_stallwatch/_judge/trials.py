"""Runs one form of the script for some steps, contained."""

import json
import math
import os
import signal
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import psutil

from lit_stallwatch._analysis.diagnose import analyse_with_evidence
from lit_stallwatch._analysis.merge import merge
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._judge.ahead import Ahead, places_for
from lit_stallwatch._judge.failures import (
    MOST_CHARACTERS,
    HeldUp,
    TimedOut,
    TrialFailed,
    end_of,
    failure_with,
    last_error,
)
from lit_stallwatch._judge.new_shapes import NewShapes, new_shapes_in
from lit_stallwatch._judge.parked import Parked
from lit_stallwatch._judge.running import Asked, Running
from lit_stallwatch._judge.terminal import streams_into
from lit_stallwatch._judge.trial_files import TrialFiles
from lit_stallwatch._model.report import Loop, Results
from lit_stallwatch._model.script_layout import Place
from lit_stallwatch._script import ending
from lit_stallwatch._script.command import is_other_program, python_command
from lit_stallwatch._script.contain import other_program
from lit_stallwatch._script.contain.aside import is_inside
from lit_stallwatch._script.contain.cut_run import (
    CutRun,
    Refused,
    keep_or_remove,
    new_aside,
    private_folder,
    remove_own,
)
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial import edited_source, record
from lit_stallwatch._script.trial.record import Stage, TrialRecord
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._store.journal import read_journal
from lit_stallwatch._store.results import read_report
from lit_stallwatch._words import listed

_WINDOW: dict[str, Any] = {"wait": 6, "warmup": 2, "active": 4}  # early, so that there are steps to time after it
_PATIENCE_TIMES, _PATIENCE_S = (
    3,
    60.0,
)  # the longest run so far, and that much more, for a timed run to start beside others


@dataclass(frozen=True, slots=True)
class Measured:
    results: Results
    record: TrialRecord
    took_s: float
    error: str | None = None  # that ended its training, as one does in the script as written
    passed: frozenset[Stage] = frozenset()  # in a rehearsal
    evidence: Evidence | None = None  # of its training, where it was diagnosed
    other_cores: float = math.inf  # that the rest of the machine kept busy meanwhile
    until_first_step_ms: float = 0.0  # from the start of its process
    spared_imports_ms: float = 0.0  # that a forked run didn't have to make
    waited_ms: float = 0.0  # for its turn, before its training
    crowded_ms: float = 0.0  # by which it got there later than the first run, which started alone
    new_shapes: NewShapes | None = None  # where those of a timed run vary, and some came twice

    @property
    def loop(self) -> Loop:
        return self.results.loops["train"]

    @property
    def step_ms(self) -> float:
        """With each step's share of the waits at the start of an epoch, which more workers make longer."""
        steady_ms = self.new_shapes.steady_ms if self.new_shapes else None
        return (steady_ms or self.loop.step_ms or 0) + self._spent_ms("epoch_boundaries") / self.loop.steps

    @property
    def step_error_ms(self) -> float:
        return (self.new_shapes.steady_error_ms if self.new_shapes else None) or self.loop.step_error_ms or 0

    @property
    def samples(self) -> int | None:
        """In a step, over all ranks."""
        run = self.results.run
        return run.batch_size and run.batch_size * (run.world_size or 1)

    @property
    def loop_place(self) -> Place | None:
        loop = self.record.layout.loop
        return loop if loop and Path(loop[0]).suffix == ".py" else None

    @property
    def is_compiled(self) -> bool:
        return "compile" in self.loop.settings_in_use

    @property
    def start_up_ms(self) -> float:
        """A Trainer's own figure leaves out all that comes before `fit`."""
        first_step_ms = (self.loop.latency_ms or {}).get("first", 0.0)
        own_ms = max(self._spent_ms("start_up"), self.until_first_step_ms + first_step_ms - self.step_ms)
        return own_ms - self.waited_ms + self.spared_imports_ms

    def _spent_ms(self, on: str) -> float:
        return (self.results.run_time_ms or {}).get(on, 0.0)


class Trials:
    """Runs the forms that have this `name`. Call `close` or `discard` after the last."""

    def __init__(
        self, script: list[str], name: str = "", *, watched: Iterable[str] = (), parked: Parked | None = None
    ) -> None:
        self.script, self.name, self._parked = script, name, parked or Parked()
        self.watched = list(watched)  # real paths
        self.read: set[str] = set()  # those of them that a run has read
        self.runs: list[Measured] = []
        self.loop: Place | None = None  # in the original source. A trial ends where that loop does
        self._aside = new_aside(private_folder(), script)
        self.files = TrialFiles(self._aside)
        self._ahead = Ahead(self._start)
        self._may_share = True  # the machine, among several runs
        self._has_run = False
        self._held_back: dict[str, None] = {}
        self._own_errors = {"StopIteration"}  # the types of those that end the training as it is written

    @property
    def has_room(self) -> bool:
        """For several runs at once."""
        return self._ahead.places > 1

    def is_overlaid(self, path: str) -> bool:
        return is_inside(path, self._aside.overlaid)

    def run(self, variant: Variant, steps: int, limit_s: float, *, left_s: float = 0.0, **asked: Any) -> Measured:
        """`asked` are the keywords of `Asked.of`. Its wait for others counts only in `left_s`, where that is longer.

        A run that fails beside others is made again alone, and the script as written afresh if it fails when forked.
        """
        end_s = time.monotonic() + (left_s := max(left_s, limit_s))
        with self.started(variant, steps, left_s, **asked) as running:
            deadline = min(time.monotonic() + limit_s, end_s)
            try:
                return self.finish(running, deadline - time.monotonic())
            except TrialFailed as failure:
                may_be_the_fork = running.spared_imports_ms and not variant.differs
                if not running.has_had_company and (isinstance(failure, TimedOut) or not may_be_the_fork):
                    raise
                why = f"when forked, the script {failure}"
        before_s = time.monotonic()
        self._ahead.make_way(min(deadline - before_s, (end_s - before_s) / 2))
        deadline = min(deadline + time.monotonic() - before_s, end_s)
        if running.has_had_company:
            return self._run_alone(variant, steps, deadline - time.monotonic(), **asked)
        with self._start(replace(running.asked, may_fork=False), waits=False) as running:
            measured = self.finish(running, deadline - time.monotonic())
        self._parked.give_up(why)
        return measured

    def _run_alone(self, variant: Variant, steps: int, limit_s: float, **asked: Any) -> Measured:
        """Where that helps, or may have helped, all later runs are made alone too."""
        try:
            if limit_s <= 0:
                raise TimedOut("had not ended in time")
            measured = self.run(variant, steps, limit_s, **asked)
        except TimedOut as failure:
            self._ahead.places, self._may_share = 1, False
            raise HeldUp(*failure.args) from None
        if not measured.error:
            self._ahead.places, self._may_share = 1, False
        return measured

    def expect(self, variant: Variant, steps: int, **asked: Any) -> None:
        """Where there is room, that run starts beside those before it."""
        if self.has_room:
            self._ahead.expect(Asked.of(variant, steps, **asked))

    def forget_expected(self) -> None:
        self._ahead.forget()

    def started(self, variant: Variant, steps: int, left_s: float, **asked: Any) -> Running:
        """A check that is under way may take long, as where an epoch ends with sampling, but any patch needs it."""
        start_up_s = _PATIENCE_TIMES * max((each.took_s for each in self.runs), default=0) + _PATIENCE_S
        return self._ahead.take(Asked.of(variant, steps, **asked), min(start_up_s, left_s / 2), left_s / 2)

    def _start(self, asked: Asked, waits: bool) -> Running:
        variant, plan = asked.variant, asked.plan
        with ExitStack() as stack:
            stack.callback(remove_own, scratch := Path(private_folder(is_short=True)))
            options = (_WINDOW if plan.diagnoses else {"active": 0}) | {"dirpath": str(scratch / "run")}
            options |= {"wait": record.USUAL_WARM_UP_STEPS} if plan.warms_up_slowly else {}
            request = Request(options, asked.steps, msgspec.to_builtins(plan), str(scratch))
            script, variables = variant.command(self.script), _variables_for(variant)
            forks = self._parked.before_run(variant, script, variables, request if plan.notes_imports else None)
            aside = stack.enter_context(self.files.aside_for(variant, resumes=asked.resumes))
            aside, forks = replace(aside, notes_reads=not self._has_run), forks and asked.may_fork
            run = self._parked.run_of(request, aside, script) if forks else CutRun(request, aside)
            stack.callback(self._note_end, run)
            self._write_sources(asked, scratch)
            if waits:
                request.mark(record.MUST_WAIT)
            streams = stack.enter_context(streams_into(stack.enter_context((scratch / "log").open("wb", buffering=0))))
            spared_ms = self._parked.imports_ms if forks else 0.0
            running = Running(asked, run, waits=waits, spared_imports_ms=spared_ms, others_s=self._others_processor_s())
            run.start(python_command(script), variables, **streams)
            stack.callback(run.end)
            running.push(stack.pop_all())
        return running

    def _write_sources(self, asked: Asked, scratch: Path) -> None:
        variant, step_files = asked.variant, list(asked.step_files)
        loop = self.loop and (self.loop[0], variant.line_here(*self.loop))
        texts = {path: variant.text(path) for path in (*variant.edited, *step_files, *(loop[:1] if loop else ()))}
        sources = {"texts": texts, "loop": loop, "step_files": step_files, "watched": self.watched}
        (scratch / edited_source.FILE).write_text(json.dumps(sources), encoding="ascii")

    def _note_end(self, run: CutRun) -> None:
        self._has_run = True
        self._held_back |= dict.fromkeys(run.held_back)

    def finish(self, running: Running, limit_s: float) -> Measured:
        """Waits for its end."""
        run, request = running.run, running.run.request
        try:
            status = run.wait(limit_s)
        except Refused as refusal:
            raise TrialFailed(f"was stopped, as {refusal}") from None
        if status is None:
            raise TimedOut(f"had not ended after {limit_s:.0f} s")
        if running.waits and running.has_had_company and not (running.has_waited and self._ahead.is_quiet):
            raise TrialFailed("was timed beside other runs")
        took_s, self.files.latest = running.took_s, run.aside
        others_s = self._others_processor_s() - running.others_processor_s - run.orphans_processor_s
        self.read |= {self.watched[int(number)] for number in request.notes(edited_source.READ)}
        if (stepped_ns := running.marked_ns(ending.STEPPED)) and not self._has_run:
            self.files.note_downloads(stepped_ns)
        measured = replace(
            self._measured(running, status),
            other_cores=others_s / took_s,
            until_first_step_ms=(stepped_ns - running.marked_ns(edited_source.FILE)) / 1e6,
            spared_imports_ms=running.spared_imports_ms,
            waited_ms=running.waited_ms,
            crowded_ms=max(running.until_waiting_ms - self.runs[0].until_first_step_ms, 0) if running.waits else 0,
        )
        may_lack_cuda = running.spared_imports_ms or running.has_had_company
        if may_lack_cuda and measured.results.run.device != self.runs[0].results.run.device:
            raise TrialFailed("trained on another device")
        if running.asked.plan.notes_imports:
            self._parked.learn_from(request, measured.record.module_files, took_s)
        self.runs.append(measured)
        places = places_for([each.record.footprint for each in self.runs])
        self._may_share = self._may_share and places > 1 and self.files.can_serve_several()
        self._ahead.places = places if self._may_share else 1
        return measured

    def close(self) -> list[str]:
        """Says what was kept from the user's files and from the network."""
        self._ahead.forget()
        self._parked.close()
        return list(filter(None, [*self.notes(), keep_or_remove(self._aside, "a trial")]))

    def discard(self) -> None:
        self._ahead.forget()
        self._parked.close()
        remove_own(self._aside.folder)

    def notes(self) -> list[str]:
        held_back = listed(list(self._held_back))
        notes = [f"Trials publish nothing, so they held back {held_back}."] if held_back else []
        return [*notes, *self._parked.notes]

    def _others_processor_s(self) -> float:
        """Since the machine started, of all but this process, the parked one, and those that they have waited for."""
        times = psutil.cpu_times()
        busy_s = float(times.user + times.nice + times.system + getattr(times, "steal", 0))
        return busy_s - sum(os.times()[:4]) - self._parked.processor_s

    def _measured(self, running: Running, status: int) -> Measured:
        run, variant, plan = running.run, running.asked.variant, running.asked.plan
        scratch, error = Path(run.request.scratch), next(iter(run.request.notes(record.ERROR)), None)
        has_stepped = run.request.is_marked(ending.STEPPED)
        if status == -signal.SIGKILL:
            raise TrialFailed("was killed, as happens when memory runs out")
        if is_other_program(self.script) and not has_stepped:
            for line in filter(other_program.REFUSED_WRITE.search, end_of(scratch / "log").splitlines()):
                raise TrialFailed(
                    f"failed: {line.strip()[:MOST_CHARACTERS]}. Note that {other_program.WHY_WRITES_FAIL}"
                )
        if status:
            output = end_of(scratch / "log")
            reason = last_error(output) or f"exit status {status}"
            raise failure_with(reason, output, run.held_back, has_stepped=has_stepped)
        measured = None
        if (path := scratch / record.FILE).exists():
            found = msgspec.msgpack.decode(path.read_bytes(), type=TrialRecord)
            results, training = _analysed(RunFolder(Path(found.folder)))
            if results and "train" in results.loops:
                passed = frozenset(map(Stage, run.request.notes(record.PASSED)))
                took_s, evidence = running.took_s, training if plan.diagnoses else None
                measured = Measured(results, found, took_s, error and error[:MOST_CHARACTERS], passed, evidence)
                if found.shapes and training:
                    measured = replace(measured, new_shapes=new_shapes_in(training.times, found.shapes))
        is_as_written = not (variant.differs or variant.unset or variant.name or plan.is_live)
        if error and measured and is_as_written and not running.has_had_company:
            self._own_errors.add(error.partition(":")[0])
        if error and error.partition(":")[0] not in self._own_errors:
            raise failure_with(error[:MOST_CHARACTERS], end_of(scratch / "log"), run.held_back, has_stepped=True)
        if not measured:
            raise TrialFailed("made no training step. `stallwatch run` shows what it does")
        return measured


def _analysed(folder: RunFolder) -> tuple[Results | None, Evidence | None]:
    """Several ranks make their report themselves, as the first must wait for the others anyway."""
    try:
        journal = read_journal(folder.journal(0))
        own, loops = analyse_with_evidence(journal, folder, [])
    except Exception as error:
        raise TrialFailed(f"could not be analysed ({type(error).__name__}: {error})") from error
    evidence = next((each for each in loops if each.times.entry.name == "train"), None)
    if journal.header.world_size == 1:
        return merge([own], journal.header.min_saving), evidence
    return read_report(folder.report) if folder.report.exists() else None, evidence


def _variables_for(variant: Variant) -> dict[str, str]:
    variables = {"PYTHONHASHSEED": "0", "HYDRA_FULL_ERROR": "1", **os.environ, "GIT_PAGER": "cat"}
    return {name: value for name, value in variables.items() if name not in variant.unset}
