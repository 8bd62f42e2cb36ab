"""One watched run, and the one place where our own failures are caught: everything beneath it raises."""

import atexit
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
import torch
from torch.utils.tensorboard import SummaryWriter

from lit_stallwatch._config import Options
from lit_stallwatch._model.journal import Header, LoopEntry
from lit_stallwatch._model.report import Results
from lit_stallwatch._model.steps import DEVICE, FLAGS, HOST, LOOP, Part
from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.cores import cores_per_rank
from lit_stallwatch._record.device import device_name, library_versions, tensors_in
from lit_stallwatch._record.driver import StepDriver
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.patches import Patches
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.probes.profiler.schedule import LoopPlan, Schedule
from lit_stallwatch._record.probes.syncs import cuda_warnings
from lit_stallwatch._record.ranks import Ranks
from lit_stallwatch._record.reporting.background_analysis import AnalysisRequest
from lit_stallwatch._record.reporting.log import logger, say
from lit_stallwatch._record.reporting.reporter import Reporter
from lit_stallwatch._record.reporting.tensorboard_writer import Forward, TensorBoardWriter
from lit_stallwatch._record.signals import from_signal_handler, pass_on_signals
from lit_stallwatch._record.timer import TimedRows
from lit_stallwatch._report.report import Report
from lit_stallwatch._words import plain

_P = ParamSpec("_P")
_R = TypeVar("_R")
_PEER_WAIT_S, _HURRIED_PEER_WAIT_S = 20.0, 2.0
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _running(
    method: "Callable[Concatenate[Session, StepDriver, _P], _R]",
) -> "Callable[Concatenate[Session, _P], _R | None]":
    """Calls `method` with the stage under way, if there is one, and keeps its failures from the job."""

    @functools.wraps(method)
    def guarded(session: "Session", /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        if stage := session.stage:
            try:
                return method(session, stage, *args, **kwargs)
            except Exception as error:
                session.fail(error)
        return None

    return guarded


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.stage: StepDriver | None = None
        self.patches = Patches()  # the adapter's, undone when the stage ends
        self.sites = CallSites()
        self.loops: dict[str, LoopState] = {}
        self.output: RunOutput | None = None
        self.wants_batch = False
        self._reporter: Reporter | None = None
        self._failure: str | None = None
        self._stages = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as one that comes with a copied model, has measured nothing."""
        return Session, (self.options,)

    def safely(self, action: Callable[..., _R], *args: Any, **kwargs: Any) -> _R | None:
        """For an adapter's own work."""
        if not self._failure:
            try:
                return action(*args, **kwargs)
            except Exception as error:
                self.fail(error)
        return None

    def start(
        self, base: str, device: torch.device, writer: Any = None, every: int = 50, forward: Forward | None = None
    ) -> StepDriver:
        """Call it through `safely`. With no TensorBoard `writer`, the run gets its own event file."""
        if not self.output or not self._reporter:
            ranks, saving = Ranks(), float(self.options.min_saving)
            header = Header(ranks.rank, ranks.world_size, str(torch.__version__), saving, _cores(), library_versions())
            self.output = RunOutput(base, ranks, header)
            self._reporter = Reporter(self.output, ranks)
        if self.output.mirror:
            self.output.mirror.restore()
        if not self.output.rank:
            own = None if writer else SummaryWriter(str(self.output.folder.path))
            self._reporter.open(TensorBoardWriter(writer or own, every, forward), own, getattr(writer, "log_dir", None))
        if device.type not in ("cpu", "cuda"):
            self.output.caveat(
                f"There is no device clock for {device.type}, so times are the host's: queued work is charged to "
                "the part that waits for it, and syncs are not found.",
                warn=True,
            )
        traced = self.options.traces(self.output.rank)
        self.stage = StepDriver(device, self.sites, self.output, traced=traced, deliver=self._deliver, fail=self.fail)
        self._stages += 1
        _sessions.add(self)
        atexit.register(self.stop, hurried=True)
        return self.stage

    @_running
    def loop(self, stage: StepDriver, /, name: str, plan: Callable[[int], LoopPlan], **facts: Any) -> LoopState:
        """Starts an epoch of a loop. `plan` is given the number of steps that the loop has made."""
        assert self.output
        known, options = self.loops.get(name), self.options
        if known:
            entry = msgspec.structs.replace(known.entry, **facts)
        else:
            entry = LoopEntry(name, str(self._stages), device_name(stage.device), stage.device.type == "cuda", **facts)
        schedule = Schedule(*map(int, (options.wait, options.warmup, options.active, options.repeat)))
        loop = self.loops[name] = known or LoopState(len(self.loops), entry, schedule)
        if not known or entry != known.entry:
            self.output.add(entry)
        loop.entry, loop.plan, loop.wake_at, loop.fresh = entry, plan(loop.steps), 0, True
        if not known:
            stage.census.plan(loop, simulate_gpu=options.simulate_gpu)
        return loop

    def step(self, loop: LoopState | None, axis: int | None = None, slot: int = int(Part.DATA_WAIT)) -> None:
        if loop and (stage := self.stage):  # not `_running`: this is the hot path
            try:
                stage.begin_step(loop, loop.steps if axis is None else axis, slot)
                self.wants_batch = loop.steps == 1 or bool(loop.tally and loop.tally.simulated)
            except Exception as error:
                self.fail(error)

    @_running
    def batch_ready(
        self, stage: StepDriver, batch: Any, owners: Callable[[], Iterable[Any]] = tuple, devices: Iterable[Any] = ()
    ) -> None:
        """Call it if `wants_batch`. `owners` gives what else would be on a GPU, and `devices` what would name it."""
        assert self.output
        self.wants_batch = False
        if (loop := stage.loop) and loop.entry.batch_tensors is None:
            tensors = tensors_in(batch)
            size = loop.entry.loader.batch_size if loop.entry.loader else None
            size = size or next((int(tensor.size(0)) for tensor in tensors if tensor.dim()), None)
            on_host = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
            loop.entry = msgspec.structs.replace(
                loop.entry, batch_tensors=len(tensors), batch_size=size, batch_on_host=on_host
            )
            self.output.add(loop.entry)
        stage.census.batch_ready(batch, owners, list(devices), simulate_gpu=self.options.simulate_gpu)

    @_running
    def gap(self, stage: StepDriver, *, whole: bool = True, keep_window: bool = False) -> None:
        stage.begin_gap(whole=whole, keep_window=keep_window)

    @_running
    def switch(self, stage: StepDriver, part: Part) -> None:
        stage.timer.switch(int(part))

    def region(self, part: Part, name: str | None = None) -> "Region":
        return Region(self, part, name)

    @_running
    def note_exception(self, stage: StepDriver, error: BaseException) -> None:
        """One of the job's, which is about to end the stage."""
        assert self.output
        self.output.caveat(f"The job ended in {type(error).__name__}.")

    def _request_window(self) -> None:
        for loop in self.loops.values():
            loop.schedule.request("it was asked for")
            loop.wake_at = 0

    def report(self) -> Report:
        self._analyse_so_far()
        results = (self._reporter and self._reporter.results()) or Results(caveats=["No step has been measured."])
        if self._failure and self._failure not in results.caveats:
            results = msgspec.structs.replace(results, caveats=[*results.caveats, self._failure])
        return Report(results)

    def stop(self, *, whole: bool = True, hurried: bool = False) -> None:
        """Ends the stage: puts everything back, keeps what was measured, and reports."""
        stage, self.stage = self.stage, None
        atexit.unregister(self.stop)
        with ExitStack() as steps:  # latest first, and each runs whatever became of those before it
            if self._reporter and stage:
                wait_s = _HURRIED_PEER_WAIT_S if hurried else _PEER_WAIT_S
                job = AnalysisRequest(f"end{self._stages}", wait_s, awaited=True)
                steps.callback(self._attempt, self._reporter.close, job, list(self.loops.values()))
            if stage:
                steps.callback(self._attempt, self._count_cores)
                steps.callback(self._attempt, stage.finish)
                for loop in self.loops.values():
                    steps.callback(self._attempt, stage.census.save, loop)
            steps.callback(self._attempt, self.patches.close)
            if stage:
                steps.callback(self._attempt, stage.release)
                steps.callback(self._attempt, functools.partial(stage.begin_gap, whole=whole))

    def fail(self, error: Exception) -> None:
        """An exception from one of the job's signal handlers ends the measuring too, but is raised again."""
        is_the_jobs = from_signal_handler(error)
        self._note_failure(error, quietly=is_the_jobs)
        self.stop(whole=False, hurried=True)
        if is_the_jobs:
            raise error

    def _attempt(self, action: Callable[..., Any], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            pass_on_signals(error)
            self._note_failure(error)

    def _note_failure(self, error: Exception, *, quietly: bool = False) -> None:
        if not self._failure:
            self._failure = plain(f"StallWatch stopped measuring after {type(error).__name__}: {error}")
            with suppress(Exception):
                if not quietly:
                    say(logging.WARNING, f"{self._failure}. Training goes on, and what was measured so far is kept.")
                    logger.debug("StallWatch's traceback", exc_info=error)
                if self.output:
                    self.output.caveat(self._failure)

    @_running
    def _analyse_so_far(self, stage: StepDriver) -> None:
        assert self._reporter
        if threading.get_ident() != stage.thread:
            self._reporter.analyse_now()  # of what has been written: the timer is the loop's thread's alone
            return
        with stage.untimed():
            stage.drain()
            self._save_counts(stage)
            self._reporter.analyse_now()

    def _count_cores(self) -> None:
        """Again and again, as ranks join at their own pace."""
        assert self.output and self._reporter
        try:
            if neighbours := self._reporter.ranks.neighbours():
                self.output.set_cores(_cores(*neighbours))
        except RuntimeError as error:  # the store has gone
            pass_on_signals(error)

    def _save_counts(self, stage: StepDriver) -> None:
        self._count_cores()
        for loop in self.loops.values():
            stage.census.save(loop)

    def _deliver(self, rows: TimedRows) -> None:
        assert self.output and self._reporter
        loops, stage = list(self.loops.values()), self.stage
        self.output.journal.add_rows(rows.values, rows.costs)
        self._reporter.add(rows, loops)
        if not stage:
            return
        steady = rows.values[rows.values[:, FLAGS] == 0]
        for loop in loops:
            if loop.alarm.add(steady[steady[:, LOOP] == loop.number, DEVICE:HOST].sum(axis=1)):
                loop.schedule.request("the steps had become slower")
                loop.wake_at = 0
        if self.output.requests.arrived():
            self._request_window()
        window, stage.tracer.closed = stage.tracer.closed, None
        if occasion := window or self._reporter.occasion():
            self._save_counts(stage)
            self._reporter.analyse_later(occasion)


def _cores(ranks_here: int = 1, ranks_on_these_cores: int = 1) -> int:
    return cores_per_rank(max(ranks_here, int(os.environ.get("LOCAL_WORLD_SIZE") or 1)), ranks_on_these_cores)


class Region:
    """A part of a step, as a context manager that may be entered again and again."""

    __slots__ = ("_fail", "_slot", "_timer")

    def __init__(self, session: Session, part: Part, name: str | None) -> None:
        assert session.stage
        self._fail, self._timer = session.fail, session.stage.timer
        self._slot = self._timer.slot(part, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return nullcontext, ()

    def __enter__(self) -> None:
        try:
            self._timer.switch(self._slot, True)
        except Exception as error:
            self._fail(error)

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        try:
            self._timer.switch()
        except Exception as failure:
            self._fail(failure)


_inherited: list[StepDriver] = []  # never freed: a forked child can't destroy its parent's CUDA events


def _abandon_in_child() -> None:
    for session in _sessions:
        if stage := session.stage:
            session.stage = None
            _inherited.append(stage)
            atexit.unregister(session.stop)
            cuda_warnings.forget_in_child()
            stage.abandon()
            if stage.tracer.span:
                torch_internals.record_operations(False)  # or a worker would go on recording, and growing, for ever
                sys.setprofile(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_in_child)
