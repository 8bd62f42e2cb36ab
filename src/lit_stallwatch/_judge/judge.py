"""Given two forms of a job, says which is faster, how surely, and whether the training is the same.

The forms run in turns, so that a drift in the host's speed shows as noise. Runs are added to a `Timing` of the
caller's, who so keeps them if the time runs out.
"""

from lit_stallwatch._judge.reference import Reference
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.sameness import Sameness
from lit_stallwatch._judge.timing import LEAST_GAIN, Timing
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._source.variant import Variant

Form = tuple[Variant, Measured]  # with one of its runs
_OBVIOUS_GAIN = 0.3  # the speed of a shared host drifts by up to a fifth
_MOST_SCREENING_PAIRS = 3
# Processes of one script differ by up to a tenth where the host sets the pace, and two often agree by chance.
_FEWEST_CONFIRMING_PAIRS, _MOST_PAIRS = 3, 5


class Judge:
    def __init__(self, runner: Runner, original: Variant) -> None:
        self._runner, self.reference = runner, Reference(runner, original)

    def sameness(self, form: Variant, *, exact: bool, may_be_slow: bool = False) -> Sameness:
        """Whether it trains as the original does."""
        return self.reference.compare(form, exact=exact, may_be_slow=may_be_slow)

    def decide(self, before: Form, after: Form, timing: Timing) -> None:
        """Goes on only while `timing.speed` is in doubt."""
        while len(timing.after) < _MOST_PAIRS and not timing.is_decided:
            timing.add(*(self._runner.timed_run(*form, times_parts=True) for form in (before, after)))

    def screen(
        self, before: Variant, after: Variant, timing: Timing, *, is_expected: bool = False, may_be_slow: bool = False
    ) -> bool:
        """Whether `after` seems faster, from as few runs as possible. `timing` has one run of each already."""
        fewest_pairs = 1 if is_expected or timing.saving > _OBVIOUS_GAIN else 2
        while len(timing.after) < fewest_pairs or not timing.gains_beyond_noise:
            if len(timing.after) == _MOST_SCREENING_PAIRS or timing.saving <= LEAST_GAIN:
                return False
            timing.before.append(self._runner.trial(before, timing.before_ms))
            if timing.saving <= LEAST_GAIN:
                return False
            timing.after.append(self._runner.trial(after, timing.after_ms, may_be_slow=may_be_slow))
        return True

    def confirm(self, before: Form, after: Form, timing: Timing) -> None:
        """Measures a gain that screening has found, in fresh runs, until their pairs agree."""
        pair_s = sum(self._runner.timed_run_s(run) for _, run in (before, after))
        # More start-ups than the time has use for would only slow the first pair's.
        for form in (before, after) * max(min(int(self._runner.left_s / pair_s), _FEWEST_CONFIRMING_PAIRS), 1):
            self._runner.expect_timed_run(*form)
        while (pairs := len(timing.after)) < _FEWEST_CONFIRMING_PAIRS or (
            pairs < _MOST_PAIRS and not timing.pairs_agree
        ):
            timing.add(self._runner.timed_run(*before), self._runner.timed_run(*after))
