"""Accepts a draft that trains as the original does and passes a rehearsal, or else finds the fix at fault."""

from collections.abc import Callable
from typing import NamedTuple

from lit_stallwatch._judge.failures import CannotCheck, TrialFailed
from lit_stallwatch._judge.judge import Judge
from lit_stallwatch._judge.rehearsals import Rehearsals
from lit_stallwatch._judge.runner import OutOfTime, Runner
from lit_stallwatch._script.trial.record import ROUNDING, TF32
from lit_stallwatch._tune.candidates import Candidate
from lit_stallwatch._tune.draft import Draft
from lit_stallwatch._tune.found import Best, Found

_ARITHMETIC = {"tf32": TF32, "mixed_precision": "bfloat16"}  # that each of these fixes brings


class Fault(NamedTuple):
    candidate: Candidate
    why: str


class Acceptance:
    def __init__(self, runner: Runner, judge: Judge, found: Found, tell: Callable[[str], None]) -> None:
        self._runner, self._judge, self._found, self._tell = runner, judge, found, tell
        self._rehearsals = Rehearsals(runner, found.original.variant, found.original.run)
        self._has_expected_original = False

    def expect_original(self) -> None:
        """Its check and its rehearsal, which any patch needs."""
        if not self._has_expected_original:
            self._has_expected_original = True
            self._judge.reference.expect_original()
            self._rehearsals.expect_original()

    def accept(self, draft: Draft) -> Fault | None:
        """The draft adds fixes to the best. The longest start of those that passes becomes the best."""
        base = self._found.best
        if not (why := self.why_not(draft)):
            return None
        added = [each for each in draft.fixes if each not in base.fixes]
        passes, fails, count = 0, len(added), len(added) - 1  # the last is the most intrusive
        try:
            while fails - passes > 1:
                part = draft.with_only([*base.fixes, *added[:count]])
                self._tell(f"{why}. Looking for the cause, without {added[count].title}")
                if its_why := self.why_not(part):
                    fails, why = count, its_why
                else:
                    passes = count
                count = (passes + fails) // 2
            if len(added) > 1 and not self._found.best.fixes and (own_why := self.why_not(base)):
                raise CannotCheck(own_why)
        except (OutOfTime, KeyboardInterrupt):
            for suspect in added[passes:fails]:
                self._found.drop(suspect, why if fails - passes == 1 else f"beside other fixes, {why}")
            raise
        return Fault(added[passes], why)

    def why_not(self, draft: Draft) -> str:
        """If there is no reason, it has become the best."""
        try:
            return self._why_not(draft)
        finally:
            self._runner.trials.forget_expected()

    def _why_not(self, draft: Draft) -> str:
        self.expect_original()
        may_be_slow = draft.compiles
        try:
            run = draft.run or self._runner.trial(draft.variant, self._found.best.run.step_ms, may_be_slow=may_be_slow)
        except TrialFailed as failure:
            return f"it {failure}"
        if draft.variant.has_missed(run.record.layout, self._found.original.run.record.layout):
            return "it doesn't set the training's loader alone"
        self._tell("checking that it trains the same")
        exact = not any(each.changes_rounding for each in draft.fixes)
        if self._runner.trials.has_room:
            rounding = (ROUNDING[name] for fix, name in _ARITHMETIC.items() if any(it.has(fix) for it in draft.fixes))
            self._judge.reference.expect(draft.variant, max(rounding, default=0.0))
            self._rehearsals.expect(draft.variant)
        try:
            sameness = self._judge.sameness(draft.variant, exact=exact, may_be_slow=may_be_slow)
        except TrialFailed as failure:
            return f"it {failure}"
        if not sameness.same:
            return f"it {'may change' if sameness.same is None else 'changes'} the training: {sameness.why}"
        self._tell("rehearsing it: the end of an epoch, a validation, a checkpoint, resuming")
        self._found.rehearsal = self._rehearsals.as_written[0]
        try:
            rehearsed = self._rehearsals.rehearse(draft.variant, run, may_be_slow=may_be_slow)
        except TrialFailed as failure:
            return f"in a rehearsal, it {failure}"
        self._found.best = Best(
            variant=draft.variant,
            written=draft.written,
            follows_values=draft.follows_values,
            run=run,
            checked=sameness.checked,
            rehearsed=rehearsed,
        )
        return ""
