"""What runs of two forms, made in turns, say about their speed."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev

from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._statistics import NOISE_ERRORS

LEAST_GAIN = 0.03  # of a step. A short run can't show less
_PRECISE_ERROR = 0.02  # of the speed-up
# Start-up differs from run to run by a second or so, and where imports are slow by up to half of itself.
_START_UP_NOISE_MS, _START_UP_NOISE_SHARE = 2000, 0.5


@dataclass(frozen=True)
class Timing:
    before: list[Measured] = field(default_factory=list)
    after: list[Measured] = field(default_factory=list)

    @property
    def before_ms(self) -> float:
        return fmean(run.step_ms for run in self.before)

    @property
    def after_ms(self) -> float:
        return fmean(run.step_ms for run in self.after)

    @property
    def saving(self) -> float:
        return 1 - self.after_ms / self.before_ms

    @property
    def gains_beyond_noise(self) -> bool:
        """Enough to choose among forms. A few runs can understate the noise, so fresh runs must confirm it."""
        noise_ms = NOISE_ERRORS * math.hypot(_error_ms(self.before), _error_ms(self.after))
        return self.saving > max(noise_ms / self.before_ms, LEAST_GAIN)

    @property
    def pair_speed_ups(self) -> list[float]:
        return [before.step_ms / after.step_ms for before, after in zip(self.before, self.after, strict=False)]

    @property
    def pairs_agree(self) -> bool:
        speed_ups = self.pair_speed_ups
        return len(speed_ups) < 2 or stdev(speed_ups) / math.sqrt(len(speed_ups)) < _PRECISE_ERROR * fmean(speed_ups)

    @property
    def every_pair_gains(self) -> bool:
        return min(self.pair_speed_ups) > 1 + LEAST_GAIN

    def added_start_up_ms(self, *, compiles: bool) -> float:
        """What the second form costs once, or 0 if that may be chance.

        A busy host only ever delays a start, so the quickest counts. But compiling is cached after the first run.
        """
        before_ms = min(run.start_up_ms for run in self.before)
        after_ms = self.after[0].start_up_ms if compiles else min(run.start_up_ms for run in self.after)
        noise_ms = _START_UP_NOISE_MS if compiles else max(_START_UP_NOISE_MS, _START_UP_NOISE_SHARE * before_ms)
        return after_ms - before_ms if after_ms - before_ms > noise_ms else 0.0


def _error_ms(runs: list[Measured]) -> float:
    """A run's time is as unsure as its steps' own scatter makes it, or as runs of one form differ, if that is more."""
    scatter_ms = stdev(run.step_ms for run in runs) if len(runs) > 1 else 0.0
    return max(scatter_ms, fmean(run.loop.step_error_ms or 0 for run in runs)) / math.sqrt(len(runs))
