"""Drafts a faster form of the script, has it checked as a whole, tries compiling on top, and confirms the gain."""

import math
from collections.abc import Callable
from dataclasses import replace

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.judge import Judge
from lit_stallwatch._judge.live_trial import LiveTrial
from lit_stallwatch._judge.runner import FEWEST_STEPS, OutOfTime, Runner
from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._model.report import Effect
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.acceptance import Acceptance
from lit_stallwatch._tune.candidates import Candidate
from lit_stallwatch._tune.draft import Draft
from lit_stallwatch._tune.drafting import Drafting
from lit_stallwatch._tune.found import Best, Found
from lit_stallwatch._words import duration

_RUNS_TO_CHECK = 6  # a draft's training, and to rehearse it, as the original's are recorded too
_RUNS_TO_CHECK_WITH_ROOM = 3  # as long as those take, where they run beside each other
_RESERVE_TIMES = 1.3  # the time of the runs that must follow, as the host may have slowed down by then
_COMPILING_MS = 30_000  # the least that it takes
_MOST_COMPILED_GAIN = 0.5  # compiling seldom halves a step
# Where graphs save more, the compiler's fused kernels add little, and only if the GPU has come to set the pace.
_GRAPHS_SUFFICE_GAIN, _LEAST_BUSY_WITH_GRAPHS, _LEAST_RUN_WITH_GRAPHS_MS = 0.25, 0.8, 600_000


def search(runner: Runner, tell: Callable[[str], None], *, exact: bool) -> Found:
    """At the time limit and at Ctrl-C, it returns what has been found so far."""
    try:
        found = _start(runner, tell)
    except BaseException:
        for note in runner.trials.close():
            tell(note)
        raise
    try:
        if runner.steps >= FEWEST_STEPS:
            _Search(runner, found, tell, exact=exact).run()
    except (TrialFailed, OutOfTime, KeyboardInterrupt) as stop:
        found.stops.append(stop)
    finally:
        found.notes += runner.trials.close()
    return found


def _start(runner: Runner, tell: Callable[[str], None]) -> Found:
    original = Variant()
    try:
        tell("running the script for one step, to find its loop")
        runner.find_loop(original)
        tell("timing it as written")
        LiveTrial(runner, original).expect()
        as_written = Best(variant=original, run=runner.first_run(original))
    except OutOfTime:
        raise StallWatchError("The script made too few steps in the time allowed. Raise --minutes.") from None
    except TrialFailed as failure:
        raise StallWatchError(f"The script {str(failure).rstrip('.')}.") from None
    tell(f"as written: {duration(as_written.run.step_ms)} a step")
    return Found(runner.trials.script, as_written, as_written)


class _Search:
    def __init__(self, runner: Runner, found: Found, tell: Callable[[str], None], *, exact: bool) -> None:
        self._runner, self._found, self._tell = runner, found, tell
        self._judge = Judge(runner, found.original.variant)
        self._acceptance = Acceptance(runner, self._judge, found, tell)
        allowed: tuple[Effect, ...] = ("nothing",) if exact else ("nothing", "numerics")
        self._drafting = Drafting(runner, self._judge, found, tell, allowed, self._acceptance.expect_original)

    def run(self) -> None:
        try:
            while self._improve(self._drafting.add_all_but_compiling):
                pass
            self._compile()
        except Exception as stop:  # an error of our own must not cost the patch that has been checked
            self._found.stops.append(stop)
        if self._found.best.fixes:
            self._confirm()

    def _improve(self, add_fixes: Callable[[], None]) -> bool:
        """Says whether a fix has been barred, in whose place others may now pay."""
        found, drafting = self._found, self._drafting
        self._reserve(_RUNS_TO_CHECK)
        try:
            add_fixes()
        except OutOfTime as stop:
            found.stops.append(stop)
        if found.best.fixes:
            self._reserve(0)
        else:  # a patch with no confirmed figure is worth more than none
            self._runner.reserved_s = 0.0
        if {*drafting.draft.fixes} <= {*found.best.fixes} or not (fault := self._acceptance.accept(drafting.draft)):
            return False
        self._drop(fault.candidate, fault.why)
        for candidate in drafting.draft.fixes:
            if candidate not in found.best.fixes and found.trials[candidate].kept:  # it gets another trial
                found.drop(candidate, "it was tried only beside a fix that has been dropped")
        drafting.start_again(found.best)
        return True

    def _compile(self) -> None:
        """It takes the place of graphs."""
        found, drafting = self._found, self._drafting
        graphs = next((each for each in found.best.fixes if each.has("graphed")), None)
        if found.stops or not self._may_compiling_pay(graphs, _MOST_COMPILED_GAIN):
            return
        self._reserve(_RUNS_TO_CHECK)
        base = self._without(graphs) if graphs else found.best
        # Beside graphs that gain much, only the most promising way to compile has a chance.
        for candidate in drafting.compiling(base)[: 1 if self._do_graphs_suffice(graphs) else None]:
            if not self._may_compiling_pay(graphs, candidate.predicted or _MOST_COMPILED_GAIN):
                continue
            drafting.start_again(found.best)
            drafting.try_fresh([candidate], onto=base)
            if candidate not in drafting.draft.fixes:
                continue
            self._reserve(0)
            if why := self._acceptance.why_not(drafting.draft):
                self._drop(candidate, why)
                continue
            if graphs:
                self._drop(graphs, "compiling gains more")
            self._improve(drafting.add_what_findings_ask_for)
            return

    def _may_compiling_pay(self, graphs: Candidate | None, most_gain: float) -> bool:
        run = self._found.best.run
        whole_ms = (run.record.length.planned_steps or math.inf) * run.step_ms
        if self._do_graphs_suffice(graphs):
            return whole_ms >= _LEAST_RUN_WITH_GRAPHS_MS and (run.loop.device_busy or 0) >= _LEAST_BUSY_WITH_GRAPHS
        return whole_ms * most_gain >= _COMPILING_MS

    def _do_graphs_suffice(self, graphs: Candidate | None) -> bool:
        return graphs is not None and (self._found.trials[graphs].measured or 0) >= _GRAPHS_SUFFICE_GAIN

    def _without(self, left_out: Candidate) -> Draft:
        best = self._found.best
        draft = best.with_only(each for each in best.fixes if each is not left_out)
        return replace(draft, run=self._runner.trial(draft.variant, best.run.step_ms))

    def _drop(self, candidate: Candidate, why: str) -> None:
        self._found.drop(candidate, why)
        self._drafting.barred.add(candidate.kind)
        self._tell(f"dropped: {candidate.title}: {why}")

    def _reserve(self, runs: int) -> None:
        """For that many runs, and one pair to confirm. Where the time is short, drafting still gets some of it."""
        runner, forms = self._runner, (self._found.original.run, self._found.best.run)
        in_a_row = min(runs, _RUNS_TO_CHECK_WITH_ROOM) if runner.trials.has_room else runs
        needed_s = _RESERVE_TIMES * (
            in_a_row * min(each.took_s for each in forms) + sum(map(runner.timed_run_s, forms))
        )
        runner.reserved_s = min(needed_s, runner.left_s * (2 / 3 if runs else 1 / 3))

    def _confirm(self) -> None:
        found = self._found
        self._tell("confirming: the original and the patched source, in turns")
        before, after = ((each.variant, each.run) for each in (found.original, found.best))
        try:
            self._judge.confirm(before, after, found.fresh)
        except OutOfTime:
            if not found.fresh.after:
                raise
        except TrialFailed:
            found.fresh = Timing()
            raise
