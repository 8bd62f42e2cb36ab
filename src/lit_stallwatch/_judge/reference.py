"""Makes the runs that tell whether a form trains as the original does: two, and more where there is doubt."""

import math
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from lit_stallwatch._judge import sameness
from lit_stallwatch._judge.failures import FailedAtOnce, TimedOut, TrialFailed
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.sameness import Difference, Sameness
from lit_stallwatch._script.trial.record import ROUNDING, Behaviour, Check
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._words import counted, listed

_FEWEST_STEPS, _MOST_BATCHES = 3, 5000
_NUDGE_TIMES_ROUNDING, _LEAST_NUDGE = 2, 3e-7  # the latter moves a float32 by a few of its smallest steps
# A script may fail in float32, as for lack of memory or where it casts its inputs for autocast. It may fail in short
# epochs, as where a validation gets fewer samples than it expects.
_SETUPS = (Check(), Check(kept_batches=0), Check(is_plain=False), Check(is_plain=False, kept_batches=0))


class Reference:
    def __init__(self, runner: Runner, original: Variant) -> None:
        self._runner, self._original = runner, original
        self._runs: dict[Check, Behaviour | TrialFailed] = {}  # of the original
        self._may_be_slow = False

    def compare(self, form: Variant, *, exact: bool, may_be_slow: bool = False) -> Sameness:
        """Whether `form` trains as the original does. `exact` allows no change of rounding.

        It makes its own runs, which are of no use for timing. Those of the original are kept for later calls. It raises
        `TrialFailed` if `form` fails, and `OutOfTime`.
        """
        self._may_be_slow, failures, setups = may_be_slow, [], list(_SETUPS)
        while setups:
            setup = setups.pop(0)
            try:
                if found := self._compare(form, self._in_our_folder(setup), exact=exact):
                    return found
            except TimedOut:
                raise
            except TrialFailed as failure:
                failures.append(failure)
                if isinstance(failure, FailedAtOnce):  # so no epoch had been shortened yet
                    setups = [each for each in setups if each.is_plain != setup.is_plain]
                elif len(failures) == 1 and failure not in self._runs.values():  # it may simply be broken
                    self._runner.run(form, may_be_slow=may_be_slow, diagnoses=False)
        if failures[-1] in self._runs.values():
            return Sameness(None, f"while its training was recorded, the original {failures[-1]}", [])
        raise failures[-1]

    def expect_original(self) -> None:
        if not self._runs:
            self._expect(self._original, replace(self._in_our_folder(_SETUPS[0]), is_original=True))

    def expect(self, form: Variant, rounding: float) -> None:
        """Expects the runs that `compare` will probably make. `rounding` is the coarsest that the form should add."""
        setup = self._in_our_folder(_SETUPS[0])
        with suppress(TrialFailed):
            original = self._run_original(replace(setup, is_original=True))
            self._expect(form, check := _to_match(original, setup))
            if rounding or original.arithmetic:
                self._expect(form, as_written := replace(check, is_plain=False))
                if (rerun := replace(as_written, nudge=_nudge(max(rounding, _rounding(original))))) not in self._runs:
                    self._expect(self._original, rerun)

    def _expect(self, form: Variant, check: Check) -> None:
        self._runner.expect(form, steps=_MOST_BATCHES, diagnoses=False, check=check)

    def _in_our_folder(self, setup: Check) -> Check:
        return replace(setup, folder=self._runner.trials.files.folder)

    def _compare(self, form: Variant, setup: Check, *, exact: bool) -> Sameness | None:
        """None if the two forms' epochs can't be shortened alike."""
        original = self._run_original(replace(setup, is_original=True))
        if len(original.steps) < _FEWEST_STEPS:
            return Sameness(None, f"only {counted(len(original.steps), 'update')} of the original could be seen", [])
        if not all(math.isfinite(each.size) for step in original.steps for each in step.gradients.values()):
            return Sameness(None, "the original's gradients are not finite", [])
        check = _to_match(original, setup)
        tried = self._run(form, check)
        if original.kept_batches and _cut_of(tried) != _cut_of(original):
            return None
        if exact and (changed := sorted({*tried.arithmetic} ^ {*original.arithmetic})):
            return Sameness(False, f"it changes the rounding, as only one form uses {listed(changed)}", [])
        rounding = max(tried.weights_rounding, original.weights_rounding)
        rounding = rounding if setup.is_plain else max(_rounding(tried), _rounding(original))
        if difference := self._difference(tried, original, check, 0.0 if exact else rounding):
            return Sameness(False if difference.is_sure else None, difference.why, [])
        if bool(tried.epochs) != bool(original.epochs):
            if not (original.has_ended or sameness.reaches_second_epoch(tried, original)):
                return Sameness(None, "it makes its batches in another way, and an epoch is too long to follow", [])
        found = sameness.agreement(tried, original)
        if tried.drawn_otherwise:
            found.checked.append("the mean and spread of first weights that are drawn in another order")
        if setup.is_plain and tried.arithmetic:
            if why := self._harm_of_arithmetic(form, tried, original, check, exact=exact):
                return Sameness(False, f"with {listed(tried.arithmetic)}, {why}", [])
            found.checked.append(f"the same with {listed(tried.arithmetic)}")
        return found

    def _difference(self, tried: Behaviour, original: Behaviour, check: Check, rounding: float) -> Difference | None:
        if tried.drawn_otherwise and not tried.start_otherwise:
            at_random = self._run_original(replace(check, other_start=True, steps=2))
            varying = {*at_random.drawn_otherwise, *at_random.start_otherwise}
            tried = replace(tried, start_otherwise=[name for name in tried.drawn_otherwise if name not in varying])
        difference = partial(sameness.first_difference, tried, original, rounding=rounding)
        if not ((found := difference()) and found.is_measured):
            return found
        reruns = [self._run_original(replace(check, nudge=_nudge(rounding)))]
        if not (found := difference(reruns)) and sameness.is_too_noisy(original, reruns, rounding):
            return Difference(1, "its gradients differ, but so do the original's from run to run", is_sure=False)
        if found and found.is_measured and sameness.may_draw_otherwise(tried, original, found.step):
            reruns.append(self._run_original(replace(check, other_draws=True)))
            if sameness.may_be_chance(tried, original, reruns, rounding):
                return Difference(1, f"{found.why}, but other random numbers could explain that", is_sure=False)
        return found

    def _harm_of_arithmetic(
        self, form: Variant, plain: Behaviour, original: Behaviour, check: Check, *, exact: bool
    ) -> str | None:
        """The two forms agree in plain float32, so all that is left to judge is how `form` rounds as it is written."""
        check = replace(check, is_plain=False)
        tried, rounding = self._run(form, check), 0.0 if exact else _rounding(plain)
        original = self._run_original(check) if exact else original
        if tried.steps and _rounding(plain) > _rounding(original):
            if harm := sameness.harm_of_fewer_digits(tried, original):
                return harm
        if found := sameness.first_difference(tried, original, rounding=rounding):
            # Compiled code draws random numbers of its own.
            other_draws = sameness.may_draw_otherwise(tried, plain, found.step)
            rerun = replace(check, nudge=_nudge(rounding), other_draws=other_draws)
            found = sameness.first_difference(tried, original, [self._run_original(rerun, again=exact)], rounding)
        return found and found.why

    def _run_original(self, check: Check, *, again: bool = False) -> Behaviour:
        if again or check not in self._runs:
            try:
                self._runs[check] = self._run(self._original, check)
            except TrialFailed as failure:
                self._runs[check] = failure
        if isinstance(found := self._runs[check], TrialFailed):
            raise found
        return found

    def _run(self, form: Variant, check: Check) -> Behaviour:
        may_be_slow = self._may_be_slow or check.is_original  # which takes as long as its first updates do
        run = self._runner.run(form, steps=_MOST_BATCHES, may_be_slow=may_be_slow, diagnoses=False, check=check)
        if check.is_original:
            self._runner.usual_s.append(run.took_s)
        if run.error and run.record.behaviour.kept_batches:
            raise TrialFailed(f"failed: {run.error}")
        return run.record.behaviour


def _to_match(original: Behaviour, setup: Check) -> Check:
    """One step more shows a training that goes on, and the last of a run is left out."""
    return replace(setup, kept_batches=original.kept_batches, steps=len(original.steps) + 2)


def _cut_of(run: Behaviour) -> list[tuple[int, bool]]:
    return [(each.batch_size, each.is_cut) for each in run.epochs[:1]]


def _rounding(run: Behaviour) -> float:
    return max([run.weights_rounding, *(ROUNDING.get(name, 0.0) for name in run.arithmetic)])


def _nudge(rounding: float) -> float:
    return rounding and max(_NUDGE_TIMES_ROUNDING * rounding, _LEAST_NUDGE)
