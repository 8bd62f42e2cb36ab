"""The runs of the original that another form's training is set against."""

import math

from lit_stallwatch._judge import sameness
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._script.trial.record import Behaviour
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._words import counted


class Reference:
    def __init__(self, runner: Runner, original: Variant, first: Measured, reruns: list[Measured]) -> None:
        self._runner, self._original, self._first = runner, original, first
        self._reruns = [run.record.behaviour for run in reruns]
        self._with_other_dropout: list[Behaviour] = []

    def why_not_the_same(self, run: Measured, *, changes_rounding: bool) -> str:
        if run.loop.steps != self._first.loop.steps:
            return f"it made {counted(run.loop.steps, 'step')}, and the script as written {self._first.loop.steps:,}"
        passes = all(check.passes for check in self.checks(run, changes_rounding=changes_rounding))
        if changes_rounding and not (passes or self._with_other_dropout):
            # Compiled code and half precision draw dropout's masks in another way.
            rerun = self._runner.run(self._original, other_dropout=True, diagnoses=False)
            self._with_other_dropout.append(rerun.record.behaviour)
        failed = [check for check in self.checks(run, changes_rounding=changes_rounding) if not check.passes]
        return sameness.describe_failure(failed[0]) if failed else ""

    def checks(self, run: Measured, *, changes_rounding: bool) -> list[sameness.Check]:
        reruns = self._reruns + (self._with_other_dropout if changes_rounding else [])
        original = self._first.record.behaviour
        return sameness.checks(run.record.behaviour, original, reruns, changes_rounding=changes_rounding)

    def losses_may_differ_by(self, run: Measured) -> float:
        checks = self.checks(run, changes_rounding=True)
        return next((each.allowed for each in checks if each.what == sameness.EARLY_LOSSES), math.inf)
