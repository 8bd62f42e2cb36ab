"""How often each line syncs, counted over more steps than a window traces."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.syncs import KeyOf, Sync, SyncKey
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._model.journal import CallSite, SyncCounts
from lit_stallwatch._model.steps import Array

RARE = 0.67  # a sync in fewer than two steps of three is not one of every step
_SET_UP_STEPS = 3  # set-up, such as an optimizer making its state, syncs in these and never again
_MIN_COVERED_SHARE = 0.7  # where only some steps are counted, a period shows in fewer than it should


@dataclass(slots=True)
class SyncRate:
    location: CallSite
    part: int
    simulated: bool
    span: int  # the steps that were counted over
    times: Counter[int] = field(default_factory=Counter)  # by step

    @property
    def share(self) -> float:
        """The share of steps that sync here. A regular period gives it exactly, however the count was cut off."""
        period = math.gcd(*(later - earlier for earlier, later in pairwise(sorted(self.times))))
        if period and (len(self.times) + 1) * period + _SET_UP_STEPS >= self.span * (
            1 if period == 1 else _MIN_COVERED_SHARE
        ):
            return 1 / period
        return min(len(self.times) / self.span, 1.0)

    @property
    def per_step(self) -> float:
        later = [times for step, times in self.times.items() if step] or list(self.times.values())
        return self.share * sum(later) / len(later)

    @property
    def rare(self) -> bool:
        return self.share < RARE

    @property
    def period(self) -> int | None:
        period = round(1 / self.share)
        return period if len(self.times) > 2 and abs(self.share * period - 1) < 1e-9 else None

    def as_sync(self, code: UserCode) -> Sync:
        return Sync(self.location, self.location.op, part=self.part, per_step=self.per_step, code=code)

    def rare_for(self, steps: int) -> bool:
        """Whether that many steps in a row may show it at a rate that is not its own."""
        return self.rare and not (self.period and steps % self.period == 0)

    def steps(self, loop: LoopTimes) -> Array:
        hit = np.zeros(loop.steps, bool)
        hit[[step for step in self.times if step < loop.steps]] = True
        if self.rare and self.period:
            hit[max(self.times) :: self.period] = True
        return hit


def count_syncs(
    stretches: list[SyncCounts], call_sites: list[CallSite], key_of: KeyOf
) -> dict[tuple[SyncKey, bool], SyncRate]:
    """The rates, by site and by whether it is in a backward pass. A later count replaces an earlier one of the site."""
    found: dict[tuple[SyncKey, bool], SyncRate] = {}
    for stretch in stretches:
        latest: dict[tuple[SyncKey, bool], SyncRate] = {}
        for count in stretch.counts:
            location = call_sites[count.location]
            rate = SyncRate(location, count.part, stretch.simulated, stretch.steps)
            rate = latest.setdefault((key_of(location), location.deferred), rate)
            rate.times.update(dict(zip(count.steps, count.times, strict=True)))
            if location.operands and not rate.location.operands:
                rate.location = location
        for key, rate in latest.items():
            start_up_only = max(rate.times) < _SET_UP_STEPS < stretch.steps - _SET_UP_STEPS
            if not start_up_only and (key not in found or stretch.steps >= 2 / found[key].share):
                found[key] = rate
    return found
