"""What runs of two forms, made in turns, say about their speed."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev

from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.whole_run import Speed
from lit_stallwatch._statistics import NOISE_ERRORS

LEAST_GAIN = 0.03  # of a step. A short run can't show less
_PRECISE_ERROR = 0.03  # of the speed-up
# Student's t, by the number of pairs, which chance exceeds once in a hundred. The runs are looked at after each pair,
# so that makes about three false alarms in a hundred.
_STUDENTS_T = {2: 9.92, 3: 4.60, 4: 3.71, 5: 3.36}
_DRIFT = 0.2  # by which runs of one form may differ on a machine that does nothing else, as its host is shared
_QUIET_CORES = 0.2  # that the rest of such a machine keeps busy
_FEWEST_BUSY_PAIRS = 3  # on any other machine, a neighbour may well slow two runs of one form alike
_NOTABLE_CHANGE = 0.1  # forms that seem alike get more runs while the noise could hide this much
_MOST_HIDDEN_SLOWDOWN = 2  # times. Where the noise could hide that, the speed is unknown
# Start-up differs from run to run by a second or so, and where imports are slow by up to half of itself.
_START_UP_NOISE_MS, _START_UP_NOISE_SHARE = 2000, 0.5


@dataclass(frozen=True)
class Timing:
    before: list[Measured] = field(default_factory=list)
    after: list[Measured] = field(default_factory=list)
    by_samples: bool = False  # `after_ms` is then for as many samples as a step had before

    def add(self, before: Measured, after: Measured) -> None:
        self.before.append(before)
        self.after.append(after)

    @property
    def before_ms(self) -> float:
        return fmean(run.step_ms for run in self.before)

    @property
    def after_ms(self) -> float:
        samples, own = self.before[0].samples, self.after[0].samples
        return self.own_after_ms * (samples / own if self.by_samples and samples and own else 1)

    @property
    def own_after_ms(self) -> float:
        return fmean(run.step_ms for run in self.after)

    @property
    def saving(self) -> float:
        return 1 - self.after_ms / self.before_ms

    @property
    def saving_range(self) -> tuple[float, float] | None:
        """One pair shows nothing of how runs differ, so it has a range only where the machine was quiet."""
        if len(self.after) > 1:
            width = _STUDENTS_T[min(len(self.after), max(_STUDENTS_T))] * self._error
        elif self.after and self._was_quiet:
            width = _DRIFT + NOISE_ERRORS * self._error
        else:
            return None
        return 1 - (1 - self.saving) * math.exp(width), 1 - (1 - self.saving) * math.exp(-width)

    @property
    def speed(self) -> Speed | None:
        if not (bounds := self.saving_range):
            return None
        if bounds[0] <= 0 <= bounds[1] or abs(self.saving) < LEAST_GAIN:
            return "alike" if 1 - bounds[0] < _MOST_HIDDEN_SLOWDOWN else None
        return "faster" if self.saving > 0 else "slower"

    @property
    def is_decided(self) -> bool:
        if len(self.after) < (1 if self._was_quiet else _FEWEST_BUSY_PAIRS):
            return False
        if self.speed in ("faster", "slower"):
            return True
        return len(self.after) > 1 and abs(self.saving) < LEAST_GAIN and NOISE_ERRORS * self._error < _NOTABLE_CHANGE

    @property
    def _was_quiet(self) -> bool:
        """Well below 0, the machine's counters are not to be believed, as in some sandboxes."""
        return all(abs(run.other_cores) < _QUIET_CORES for run in self.before + self.after)

    @property
    def _error(self) -> float:
        """The standard error of the speed-up, as a share of it."""
        return math.hypot(*(_error_ms(runs) / fmean(run.step_ms for run in runs) for runs in (self.before, self.after)))

    @property
    def noise_ms(self) -> float:
        """Of the difference between the two forms' steps."""
        return NOISE_ERRORS * math.hypot(_error_ms(self.before), _error_ms(self.after))

    @property
    def gains_beyond_noise(self) -> bool:
        """Enough to choose among forms. A few runs can understate the noise, so fresh runs must confirm it."""
        return self.saving > max(self.noise_ms / self.before_ms, LEAST_GAIN)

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

    def steps_to_pay_off(self, once_ms: float) -> int:
        return math.ceil(once_ms / (self.before_ms - self.after_ms))


def _error_ms(runs: list[Measured]) -> float:
    """A run's time is as unsure as its steps' own scatter makes it, or as runs of one form differ, if that is more."""
    scatter_ms = stdev(run.step_ms for run in runs) if len(runs) > 1 else 0.0
    return max(scatter_ms, fmean(run.step_error_ms for run in runs)) / math.sqrt(len(runs))
