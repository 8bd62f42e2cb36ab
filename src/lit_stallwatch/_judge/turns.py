"""Runs two forms in turns, so that a drift in the host's speed shows as noise. Each adds its runs to a `Timing`."""

from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.timing import LEAST_GAIN, Timing
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._source.variant import Variant

Form = tuple[Variant, Measured]  # with one of its runs
_OBVIOUS_GAIN = 0.3  # the speed of a shared host drifts by up to a fifth
_MOST_SCREENING_PAIRS = 3
# Processes of one script differ by up to a tenth where the host sets the pace, and two often agree by chance.
_FEWEST_FRESH_PAIRS, _MOST_FRESH_PAIRS = 3, 5


def screen(runner: Runner, before: Variant, after: Variant, timing: Timing, *, may_be_slow: bool) -> bool:
    """Whether `after` seems faster, from as few runs as possible. `timing` has one run of each already."""
    starts_late = not may_be_slow and timing.added_start_up_ms(compiles=False) > 0  # which may be chance
    fewest_pairs = 1 if timing.saving > _OBVIOUS_GAIN and not starts_late else 2
    while len(timing.after) < fewest_pairs or not timing.gains_beyond_noise:
        if len(timing.after) == _MOST_SCREENING_PAIRS:
            return False
        timing.before.append(runner.run(before))
        if timing.saving <= LEAST_GAIN:
            return False
        timing.after.append(runner.run(after, may_be_slow=may_be_slow))
    return True


def confirm(runner: Runner, before: Form, after: Form, timing: Timing) -> None:
    """Fresh runs, until their pairs agree."""
    while (pairs := len(timing.after)) < _FEWEST_FRESH_PAIRS or (pairs < _MOST_FRESH_PAIRS and not timing.pairs_agree):
        first, second = runner.timed_run(*before), runner.timed_run(*after)
        timing.before.append(first)
        timing.after.append(second)
