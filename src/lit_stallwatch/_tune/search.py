"""Tries fixes best first, each on top of those kept, and keeps what is faster beyond the noise and trains the same."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from msgspec.structs import replace

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._judge import sameness
from lit_stallwatch._judge.rehearsals import Rehearsals, not_rehearsed
from lit_stallwatch._judge.trials import Measured, TimedOut, TrialFailed, Trials
from lit_stallwatch._model.tuning import Trial, Tuning
from lit_stallwatch._script.trial.record import SEEDED_BATCHES, Behaviour, Stage
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._statistics import NOISE_ERRORS
from lit_stallwatch._tune.candidates import LEAST_GAIN, Candidate, candidates
from lit_stallwatch._tune.editor import Editor
from lit_stallwatch._tune.left import left_to_do, place_of
from lit_stallwatch._tune.patch import write_patch
from lit_stallwatch._words import counted, duration

# Choices. A run has steps for about this long, within these bounds, as a few seconds even out a host's hiccups.
_RUN_MS, _USUAL_STEPS, _MOST_STEPS = 3000, 40, 2000
_FEWEST_STEPS = 8  # a choice: with fewer, start-up is most of what is timed
_RUNS_IN_THE_LIMIT = 40  # a choice: slow steps are cut short, so that there is time for about ten fixes
# Workers get ahead while the first step starts up, and the steps that use those batches wait for nothing. So a last run
# has this many steps for each such batch. A choice: they are then at most 5% of it.
_STEPS_FOR_A_PREFETCHED_BATCH = 20
_PAST_ANY_DRIFT = 0.3  # a choice: the speed of a shared host drifts by up to a fifth
_MOST_TURNS = 3  # a choice: a gain that three runs of each form can't show is not worth more of the time
_PRECISE = 0.02  # a choice: the last runs go on until the speed-up's standard error is this share of it
# Choices. Processes of one script differ by up to a tenth where the host sets the pace, and two often agree by chance.
_FEWEST_LAST_PAIRS, _MOST_LAST_PAIRS = 3, 5
_TIMING_MS = 0.1  # measured: about what timing adds to each step of a last run
_PROMISING = 0.15  # of a step. A choice: a fix that should save this much is not dropped on one run's word
_SPARE = 1.3  # a choice: the time that is kept back for the last runs allows for a host that has slowed down
_HANG_TIMES, _HANG_S = 5, 30.0  # choices: a run that takes that many times as long, and that much more, has hung
# Choices: start-up differs from run to run by a second or so, and where imports are slow by up to half of itself.
_ONCE_MS, _ONCE_SHARE = 2000, 0.5


class _OutOfTime(Exception):
    pass


def gain_of(before: list[Measured], after: list[Measured]) -> float:
    return 1 - fmean(run.step_ms for run in after) / fmean(run.step_ms for run in before)


def clears_noise(before: list[Measured], after: list[Measured]) -> bool:
    """A run's time is as unsure as its steps' own scatter makes it, or as runs of one form differ, if that is more."""
    errors_ms = []
    for runs in (before, after):
        scatter_ms = stdev(run.step_ms for run in runs) if len(runs) > 1 else 0.0
        errors_ms.append(max(scatter_ms, fmean(run.loop.step_error_ms or 0 for run in runs)) / math.sqrt(len(runs)))
    noise = NOISE_ERRORS * math.hypot(*errors_ms) / fmean(run.step_ms for run in before)
    return gain_of(before, after) > max(noise, LEAST_GAIN)


class Search:
    def __init__(self, trials: Trials, limit_s: float, tell: Callable[[str], None], *, exact: bool) -> None:
        self._trials, self._limit_s, self._tell = trials, limit_s, tell
        self._allowed = ("nothing",) if exact else ("nothing", "numerics")
        self._deadline = time.monotonic() + limit_s
        self._original = self._best = Variant()
        self._steps = _USUAL_STEPS
        self._first: Measured | None = None  # of the original, with as many steps as all later runs
        self._latest: Measured  # of the best form so far
        self._reruns: list[Behaviour] = []
        self._with_other_dropout: list[Behaviour] = []  # of the original with other random numbers, once that is needed
        self._changes_rounding = False  # a fix that has been kept changes rounding
        self._tried: list[tuple[Candidate, Trial]] = []
        self._gained_nothing_on: dict[object, Variant] = {}  # by the key of a fix that has had one trial
        self._checked: list[str] = []
        self._rehearsals: Rehearsals
        self._rehearsed = frozenset[Stage]()  # by the best form so far
        self._confirming: tuple[list[Measured], list[Measured]] = [], []
        self._notes: list[str] = []

    def run(self, patch: Path) -> Tuning:
        try:
            if self._measure_original():
                self._try_candidates()
                self._confirm()
        except KeyboardInterrupt:
            if not self._first:
                raise
            self._notes.append("It was interrupted, so more may be gained.")
        finally:
            left_behind = self._trials.close()
            self._notes += left_behind
            for note in () if self._first else left_behind:  # there will be no result
                self._tell(note)
        return self._outcome(patch)

    def _measure_original(self) -> bool:
        """Says whether it has enough steps to go on with."""
        trials = self._trials
        try:
            self._tell("running the script for one step, to find its loop")
            loop = trials.run(self._original, 1, self._left_s, diagnoses=False).record.layout.loop
            trials.loop = loop if loop and Path(loop[0]).suffix == ".py" else None
            self._tell("timing it as written")
            first = trials.run(self._original, _USUAL_STEPS, self._left_s, enough_s=self._limit_s / _RUNS_IN_THE_LIMIT)
            first = self._with_an_update(first)
            if first.error and first.loop.steps < _FEWEST_STEPS:
                raise TrialFailed(f"failed: {first.error}")
        except TimedOut:
            raise StallWatchError("The script made too few steps in the time allowed. Raise --minutes.") from None
        except TrialFailed as failure:
            raise StallWatchError(f"The script {str(failure).rstrip('.')}.") from None
        self._first = self._latest = first
        self._steps = first.loop.steps
        if first.loop.steps < _FEWEST_STEPS:
            self._notes.append(f"It trains for only {counted(first.loop.steps, 'step')}, which is too few to time.")
            return False
        if first.loop.steps >= _USUAL_STEPS:
            self._steps = max(_steps_that_fill_a_run(first), first.loop.steps)
        try:
            self._first = self._latest = self._run(self._original)
        except (TrialFailed, _OutOfTime) as failure:
            self._notes.append(_why_stopped(failure))
            return False
        self._reruns = [first.record.behaviour]
        self._rehearsals = Rehearsals(self._run, trials.files, self._original, self._first)
        if error := self._first.error:
            self._notes.append(
                f"As written, its training ends after {counted(self._first.loop.steps, 'step')}: {error}"
            )
        self._tell(f"as written: {duration(self._latest.step_ms)} a step")
        return True

    def _with_an_update(self, run: Measured) -> Measured:
        """Where gradients are accumulated over many batches, runs are lengthened, so that an update is checked."""
        trials, batches = self._trials, run.record.batches_to_update
        if not run.record.has_optimizer or (batches is not None and batches <= SEEDED_BATCHES):
            return run
        steps = run.loop.steps
        if batches is None:
            longer = trials.run(
                self._original, _MOST_STEPS, self._left_s, until_update=True, enough_s=self._limit_s / 4
            )
            if (batches := longer.record.batches_to_update) is None:
                return run
            steps = longer.loop.steps
        trials.seeded_batches = batches + SEEDED_BATCHES
        return trials.run(self._original, steps, self._left_s)

    def _try_candidates(self) -> None:
        while candidate := self._next_candidate():
            self._tell(f"trying {candidate.title}")
            try:
                trial = self._try(candidate)
            except (TrialFailed, _OutOfTime) as failure:
                self._notes.append(_why_stopped(failure))
                return
            self._tell(f"{'kept' if trial.kept else 'to set' if trial.to_set else 'dropped'}: {trial.why}")

    def _next_candidate(self) -> Candidate | None:
        """At the end, a fix that gained nothing gets a second trial if another has been kept since."""
        done, best = {_key(candidate) for candidate, _ in self._tried}, self._best
        found = candidates(self._latest, Editor(best, self._latest.record, self._trials.script))
        found = [each for each in found if each.changes in self._allowed]
        # Each run may advise a slightly different number of workers. If one gains nothing, the others won't either.
        in_vain = [each for each, _ in self._tried if self._gained_nothing_on.get(_key(each)) == best]
        settled = {each.loader_keywords for each in in_vain if each.loader_keywords}
        untried = [each for each in found if _key(each) not in done and each.loader_keywords not in settled]
        again = [each for each in found if self._gained_nothing_on.get(_key(each), best) != best]
        return next((each for each in untried + again if each.change.applied_to(best) != best), None)

    def _try(self, candidate: Candidate) -> Trial:
        change, variant, before = candidate.change, candidate.change.applied_to(self._best), [self._latest]
        place = next((place_of(self._best, path, edit.start[0]) for path, edit in change.edits), None)
        trial = Trial(
            title=candidate.title,
            changes=candidate.changes,
            predicted=candidate.predicted,
            measured=None,
            kept=False,
            why="",
            place=place,
        )
        after: list[Measured] = []
        compiles = candidate.compiles or self._latest.is_compiled
        try:
            after.append(self._run(variant, may_be_slow=compiles))
            why = self._why_not_the_same(
                after[0], changes_rounding=self._changes_rounding or candidate.changes_rounding
            )
            if candidate.compiles and after[0].loop.operators and not after[0].is_compiled:
                why = "torch compiled nothing"
        except TrialFailed as failure:
            why = f"it {failure}"
        pays = not why and self._pays(variant, before, after, may_be_slow=compiles)
        if not (why or pays) and len(after) == 1 and _is_promising(candidate):
            # Its only run may have met a busy moment of the host.
            before, after = [self._latest], [self._run(variant)]
            pays = self._pays(variant, before, after, may_be_slow=False)
        is_second_trial = self._gained_nothing_on.pop(_key(candidate), None) is not None
        if not (why or pays):
            if not (is_second_trial or candidate.compiles):
                self._gained_nothing_on[_key(candidate)] = self._best
            gain = gain_of(before, after)
            why = "it is slower" if gain < -LEAST_GAIN else "no gain" + " beyond the noise" * (gain > LEAST_GAIN)
        rehearsed = frozenset[Stage]()
        if not why:
            try:
                rehearsed = self._rehearse(variant, after[0], may_be_slow=compiles)
            except TrialFailed as failure:
                why = f"in a rehearsal, it {failure}"
        if after:
            trial = replace(trial, measured=gain_of(before, after), step_ms=fmean(run.step_ms for run in after))
        trial = replace(trial, why=why) if why else _that_pays(trial, candidate, before, after)
        if trial.kept:
            self._best, self._latest, self._changes_rounding = (
                variant,
                after[-1],
                self._changes_rounding or candidate.changes_rounding,
            )
            self._rehearsed = rehearsed
            self._checked = [check.what for check in self._checks(after[0], changes_rounding=self._changes_rounding)]
        self._tried = [*(each for each in self._tried if _key(each[0]) != _key(candidate)), (candidate, trial)]
        return trial

    def _rehearse(self, variant: Variant, trial: Measured, *, may_be_slow: bool) -> frozenset[Stage]:
        self._tell("rehearsing it: the end of an epoch, a validation, a checkpoint, resuming")
        checks = self._checks(trial, changes_rounding=True)
        allowed = next((each.allowed for each in checks if each.what == sameness.EARLY_LOSSES), math.inf)
        return self._rehearsals.rehearse(variant, trial, losses_may_differ_by=allowed, may_be_slow=may_be_slow)

    def _pays(self, variant: Variant, before: list[Measured], after: list[Measured], *, may_be_slow: bool) -> bool:
        """Adds runs of the two forms in turns, so that a drift in the host's speed shows as noise."""
        starts_late = not may_be_slow and _once_ms(before, after, compiles=False) > 0  # which may be chance
        fewest_turns = 1 if gain_of(before, after) > _PAST_ANY_DRIFT and not starts_late else 2
        while len(after) < fewest_turns or not clears_noise(before, after):
            if len(after) == _MOST_TURNS:
                return False
            self._latest = self._run(self._best)
            before.append(self._latest)
            if gain_of(before, after) <= LEAST_GAIN:
                return False
            after.append(self._run(variant, may_be_slow=may_be_slow))
        return True

    def _checks(self, run: Measured, *, changes_rounding: bool) -> list[sameness.Check]:
        assert self._first
        reruns = self._reruns + self._with_other_dropout * changes_rounding
        return sameness.checks(
            run.record.behaviour, self._first.record.behaviour, reruns, changes_rounding=changes_rounding
        )

    def _why_not_the_same(self, run: Measured, *, changes_rounding: bool) -> str:
        assert self._first
        if run.loop.steps != self._first.loop.steps:
            return f"it made {counted(run.loop.steps, 'step')}, and the script as written {self._first.loop.steps:,}"
        if (
            changes_rounding
            and not self._with_other_dropout
            and not all(check.passes for check in self._checks(run, changes_rounding=True))
        ):
            # Compiled code and half precision draw dropout's masks in another way.
            self._with_other_dropout.append(
                self._run(self._original, other_dropout=True, diagnoses=False).record.behaviour
            )
        failed = [check for check in self._checks(run, changes_rounding=changes_rounding) if not check.passes]
        return sameness.describe_failure(failed[0]) if failed else ""

    def _confirm(self) -> None:
        if not (self._best.edited and self._first):
            return
        self._tell("confirming: the original and the patched source, in turns")
        before, after = self._confirming
        try:
            while len(after) < _FEWEST_LAST_PAIRS or (len(after) < _MOST_LAST_PAIRS and not self._is_precise()):
                before.append(self._run_last(self._original, self._first))
                after.append(self._run_last(self._best, self._latest))
        except _OutOfTime as failure:
            self._notes += [] if after else [_why_stopped(failure)]
        except TrialFailed as failure:
            self._notes.append(_why_stopped(failure))
            after.clear()

    def _run_last(self, variant: Variant, earlier: Measured) -> Measured:
        """Only timed, as the script would run by itself. `earlier` is a run of the same form."""
        if self._left_s < earlier.took_s:
            raise _OutOfTime
        # Where the time is short, a shorter run is better than none.
        steps = self._last_steps(earlier) if self._left_s > self._last_run_s(earlier) else self._steps
        try:
            return self._trials.run(variant, steps, self._left_s, diagnoses=False, checks=False)
        except TimedOut:
            raise _OutOfTime from None

    def _last_steps(self, earlier: Measured) -> int:
        """The faster form gets more, as one hiccup would be a larger share of its time."""
        wanted = max(_steps_that_fill_a_run(earlier), _STEPS_FOR_A_PREFETCHED_BATCH * earlier.record.layout.prefetched)
        affordable = int(self._limit_s / _RUNS_IN_THE_LIMIT * 1e3 / earlier.step_ms)
        return max(self._steps, min(wanted, affordable))

    def _last_run_s(self, earlier: Measured) -> float:
        return earlier.took_s + (self._last_steps(earlier) - self._steps) * earlier.step_ms / 1e3

    def _speed_ups(self) -> list[float]:
        """Of each pair of last runs."""
        return [before.step_ms / after.step_ms for before, after in zip(*self._confirming, strict=False)]

    def _is_precise(self) -> bool:
        return _standard_error(speed_ups := self._speed_ups()) < _PRECISE * fmean(speed_ups)

    def _may_be_chance(self) -> bool:
        """Some pair of last runs shows no gain, and the others don't outweigh it."""
        if len(speed_ups := self._speed_ups()) < 2 or min(speed_ups) > 1 + LEAST_GAIN:
            return False
        return fmean(speed_ups) - 1 < NOISE_ERRORS * _standard_error(speed_ups)

    def _gain_in_trials(self) -> float:
        return 1 - math.prod(1 - (trial.measured or 0) for _, trial in self._tried if trial.kept)

    @property
    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _run(self, variant: Variant, *, steps: int = 0, may_be_slow: bool = False, **options: Any) -> Measured:
        """Time is kept back to confirm what has been kept."""
        assert self._first
        usual_s = self._first.took_s
        last_runs_s = self._last_run_s(self._first) + self._last_run_s(self._latest) if self._best.edited else 0
        left_s = self._left_s - _SPARE * last_runs_s
        hang_s = math.inf if may_be_slow else _HANG_TIMES * max(usual_s, self._latest.took_s) + _HANG_S
        if left_s < min(usual_s, self._latest.took_s):
            raise _OutOfTime
        try:
            return self._trials.run(variant, steps or self._steps, min(left_s, hang_s), **options)
        except TimedOut:
            if left_s < hang_s:
                raise _OutOfTime from None
            raise

    def _outcome(self, patch: Path) -> Tuning:
        assert self._first
        trials, (before, after) = [trial for _, trial in self._tried], self._confirming
        before_ms = fmean(run.step_ms for run in before[: len(after)] or [self._first])
        saving = gain_of(before[: len(after)], after) if after else self._gain_in_trials()
        best, latest = self._best, self._latest
        if after and (saving < LEAST_GAIN or self._may_be_chance()):
            why = "fresh runs showed no gain" + " beyond the noise" * (saving >= LEAST_GAIN)
            trials = [replace(each, kept=False, why=why) if each.kept else each for each in trials]
            best, latest, saving = self._original, self._first, 0.0
        elif len(speed_ups := self._speed_ups()) > 1 and not self._is_precise():
            self._notes.append(
                f"The machine's speed varied: pairs of fresh runs gave {min(speed_ups):.2f}x to {max(speed_ups):.2f}x."
            )
        after_ms = before_ms * (1 - saving)
        if best.edited and after_ms * LEAST_GAIN < _TIMING_MS:
            self._notes.append(
                f"Timing adds about {_TIMING_MS} ms to a step, so with steps this short the patch gains a little more."
            )
        self._notes += [each.caution for each, trial in self._tried if each.caution and trial.kept and best.edited]
        tried = [candidate.finding for candidate, _ in self._tried]
        return Tuning(
            saving=saving,
            before_ms=before_ms,
            after_ms=after_ms,
            patch=str(patch) if best.edited else None,
            apply_with=write_patch(best, patch) if best.edited else None,
            confirmed=bool(after and best.edited),
            trials=trials,
            left=left_to_do(latest.results, best, tried, Editor(best, latest.record, self._trials.script)),
            checked=self._checked if best.edited else [],
            ranks=self._first.results.run.world_size,
            steps=self._first.loop.steps,
            notes=list(dict.fromkeys(self._notes)),
            rehearsed=[stage.value for stage in Stage if stage in self._rehearsed and best.edited],
            not_rehearsed=not_rehearsed(self._rehearsed) if best.edited else [],
        )


def _steps_that_fill_a_run(like: Measured) -> int:
    return min(round(_RUN_MS / like.step_ms), _MOST_STEPS)


def _standard_error(values: list[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def _key(candidate: Candidate) -> object:
    """The same for the same fix in a later run, where its lines may have moved."""
    return candidate.title, tuple(edit.text for _, edit in candidate.change.edits)


def _is_promising(candidate: Candidate) -> bool:
    return candidate.finding.basis != "bound" and not candidate.compiles and candidate.predicted >= _PROMISING


def _once_ms(before: list[Measured], after: list[Measured], *, compiles: bool) -> float:
    """What a fix adds to start-up, or 0 if that may be chance.

    A busy host only ever delays a start, so the quickest counts. But compiling is cached after the first run.
    """
    before_ms = min(run.start_up_ms for run in before)
    after_ms = after[0].start_up_ms if compiles else min(run.start_up_ms for run in after)
    chance_ms = _ONCE_MS if compiles else max(_ONCE_MS, _ONCE_SHARE * before_ms)
    return after_ms - before_ms if after_ms - before_ms > chance_ms else 0.0


def _that_pays(trial: Trial, candidate: Candidate, before: list[Measured], after: list[Measured]) -> Trial:
    why = f"{trial.measured:.0%} less time"
    if once_ms := _once_ms(before, after, compiles=candidate.compiles):
        steps = math.ceil(once_ms / ((trial.measured or 0) * before[0].step_ms))
        trial = replace(trial, pays_after_steps=steps)
        why += f"; it costs {duration(once_ms)} once, and has paid after {counted(steps, 'step')}"
    if to_set := candidate.change.to_set:
        return replace(trial, to_set=to_set, why=f"{why}, but it is yours to set. {to_set}")
    return replace(trial, kept=True, why="; ".join(filter(None, [why, candidate.change.note])))


def _why_stopped(failure: Exception) -> str:
    if isinstance(failure, _OutOfTime):
        return "The time ran out, so more may be gained: raise --minutes."
    return f"It stopped early: a run that had worked before {failure}."
