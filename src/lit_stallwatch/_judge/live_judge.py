"""Says which of two forms of a running job is faster, from blocks of steps that take turns within a second or so.

Fresh processes of one script differ by a tenth, and take seconds to start. Blocks of one process agree far better.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_stallwatch._judge.failures import TimedOut, TrialFailed
from lit_stallwatch._judge.live_trial import LiveTrial
from lit_stallwatch._judge.timing import LEAST_GAIN
from lit_stallwatch._script.trial.record import READY_BATCHES, Block, SwitchedOn

_BLOCK_MS, _FEWEST_STEPS, _MOST_STEPS = 200, 3, 64
_STEPS_TO_TRY_OUT = _WARM_UP_STEPS = 2
_MOST_PAIRS = 7
_SLOW_SWITCH_S, _RECENT_S = 1.0, 15.0  # graphs take seconds to capture
_CLEAR_MARGINS = {2: 0.15, 3: 0.06, 4: 0.03, 5: 0.02, 6: 0.01}  # beyond the least gain, after so many pairs


@dataclass(frozen=True)
class LiveForm:
    fixes: SwitchedOn
    workers: int | None = None  # of its loader. With None it gets ready batches


@dataclass(frozen=True)
class Turns:
    """The step of each form, in each pair of blocks.

    A form counts by the lower quartile of its blocks: what disturbs one only slows it, as a script's logging does.
    """

    pairs_ms: list[tuple[float, float]] = field(default_factory=list)

    @property
    def before_ms(self) -> float:
        return _undisturbed([before for before, _ in self.pairs_ms])

    @property
    def after_ms(self) -> float:
        return _undisturbed([after for _, after in self.pairs_ms])

    @property
    def saving(self) -> float:
        return 1 - self.after_ms / self.before_ms

    @property
    def is_faster(self) -> bool:
        """One block may be quick by luck."""
        wins = sum(after < self.before_ms for _, after in self.pairs_ms)
        return self.saving > LEAST_GAIN and wins >= max(len(self.pairs_ms) // 2, 2)

    @property
    def is_decided(self) -> bool:
        if (pairs := len(self.pairs_ms)) not in _CLEAR_MARGINS:
            return pairs >= _MOST_PAIRS
        is_clear_gain = self.is_faster and self.saving > LEAST_GAIN + _CLEAR_MARGINS[pairs]
        return is_clear_gain or self.saving < LEAST_GAIN - _CLEAR_MARGINS[pairs] / 4


def _undisturbed(times_ms: list[float]) -> float:
    return sorted(times_ms)[len(times_ms) // 4]


class _Timed(NamedTuple):
    form: LiveForm
    ms: float
    at_s: float


class LiveJudge:
    """Its methods raise `TrialFailed` and `OutOfTime`."""

    def __init__(self, trial: LiveTrial, step_ms: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._trial, self._step_ms, self._clock = trial, step_ms, clock
        self._timed: list[_Timed] = []  # the blocks of comparisons
        self._is_switching_slow = False
        self._used: list[LiveForm] = []  # the latest last

    def try_out(self, form: LiveForm) -> float:
        """For a few steps, which show whether it works. It returns their time, which is rough."""
        self._step_ms = self._time(form, _STEPS_TO_TRY_OUT)
        return self._step_ms

    def compare(self, before: LiveForm, after: LiveForm) -> Turns:
        """Each pair begins with the form that is switched on, which saves a switch and evens out a drift.

        Where switching is slow, a form has two blocks in a row, and recent ones of `after` can show a large gain.
        """
        turns, steps = Turns(), max(_FEWEST_STEPS, min(round(_BLOCK_MS / self._step_ms), _MOST_STEPS))
        blocks = range(2 if self._is_switching_slow else 1)
        recent_ms = [each.ms for each in self._timed if each.form == after and each.at_s > self._clock() - _RECENT_S]
        if self._is_switching_slow and len(recent_ms) >= len(blocks):
            glance = Turns([(self._time(before, steps), max(recent_ms)) for _ in blocks])
            if glance.is_decided and glance.is_faster:
                return Turns([(ms, min(recent_ms)) for ms, _ in glance.pairs_ms])
        while not turns.is_decided:
            if self._used[-1:] == [after]:
                after_ms, before_ms = ([self._time(form, steps) for _ in blocks] for form in (after, before))
            else:
                before_ms, after_ms = ([self._time(form, steps) for _ in blocks] for form in (before, after))
            turns.pairs_ms.extend(zip(before_ms, after_ms, strict=True))
        self._step_ms = min(turns.before_ms, turns.after_ms)
        return turns

    def _time(self, form: LiveForm, steps: int) -> float:
        began_s, is_first = self._clock(), not self._used
        step_ms = self._time_block(form, steps)
        if steps > _STEPS_TO_TRY_OUT:
            self._timed.append(_Timed(form, step_ms, self._clock()))
        elif not is_first and self._clock() - began_s - 2 * steps * step_ms / 1e3 > _SLOW_SWITCH_S:
            self._is_switching_slow = True
        return step_ms

    def _time_block(self, form: LiveForm, steps: int) -> float:
        if form.workers:  # their batches come in rounds, of one from each
            steps = form.workers * math.ceil(steps / form.workers)
        # A kernel may be chosen, or built, for each new shape.
        cold_steps = max(_WARM_UP_STEPS, min(steps, READY_BATCHES))
        is_on, was_on = self._used[-1:] == [form], form in self._used
        warm_up_steps = (1 if is_on else _WARM_UP_STEPS) if was_on else cold_steps
        block = Block(form.fixes, form.workers is None, warm_up_steps, steps)
        self._used.append(form)
        try:
            return self._trial.step_ms(block, cold_steps=cold_steps)
        except TrialFailed as failure:
            if not was_on or isinstance(failure, TimedOut):
                raise
        # The form has worked, so the script may fail only late, as from seeing the same batches again and again.
        return self._trial.step_ms(block, cold_steps=cold_steps)
