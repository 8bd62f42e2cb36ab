"""The runs of the original that another form's training is set against."""

from functools import cached_property
from typing import Any

from lit_stallwatch._judge import sameness
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.sameness import Sameness
from lit_stallwatch._script.trial.record import Behaviour
from lit_stallwatch._source.variant import Variant


class Reference:
    def __init__(self, runner: Runner, original: Variant) -> None:
        self._runner, self._original = runner, original

    def compare(self, form: Variant, *, exact: bool, may_be_slow: bool = False) -> Sameness:
        """Whether `form` trains as the original does. `exact` allows no change of rounding.

        It makes its own runs, which are of no use for timing: usually one of each form, and more where there is doubt.
        Those of the original are kept for later calls. It raises `TrialFailed` if `form` fails, and `OutOfTime`.
        """
        tried, (original, *reruns) = self._run(form, may_be_slow=may_be_slow), self._runs
        if not exact:
            reruns.append(self._run(self._original, other_dropout=True))
        checks = sameness.checks(tried, original, reruns, changes_rounding=not exact)
        if failed := [check for check in checks if not check.passes]:
            return Sameness(False, sameness.describe_failure(failed[0]), [])
        return Sameness(True, "samples, losses and gradients agree within rounding", [check.what for check in checks])

    @cached_property
    def _runs(self) -> list[Behaviour]:
        return [self._run(self._original), self._run(self._original)]

    def _run(self, form: Variant, **options: Any) -> Behaviour:
        return self._runner.run(form, diagnoses=False, **options).record.behaviour
