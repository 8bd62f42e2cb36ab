"""Syncs as the census counted them, over more steps than a window traces."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lit_stallwatch._advice.choose import Sync, SyncKey, key_of
from lit_stallwatch._advice.user_code import UserCode
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._findings.sync.wording import describe, describe_library
from lit_stallwatch._model.journal import CallSite, SyncCounts
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Array, Part

RARE = 0.67  # of steps
_START_UP_STEPS = 3
_MISSED = 0.7  # where only some steps are counted, a period shows in fewer than it should
_OWN_WORK = [Part.CALLBACKS, Part.LOGGING, Part.CHECKPOINT]


@dataclass(slots=True)
class SyncRate:
    location: CallSite
    part: int
    simulated: bool
    span: int  # the steps that were counted over
    times: Counter[int] = field(default_factory=Counter)  # by step

    @property
    def share(self) -> float:
        """Of steps that sync here. A regular period gives it exactly, however the count was cut off."""
        period = math.gcd(*(later - earlier for earlier, later in pairwise(sorted(self.times))))
        if period and (len(self.times) + 1) * period + _START_UP_STEPS >= self.span * (1 if period == 1 else _MISSED):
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

    def rare_for(self, steps: int) -> bool:
        """Whether that many steps in a row may show it at a rate that is not its own."""
        return self.rare and not (self.period and steps % self.period == 0)

    def steps(self, loop: LoopTimes) -> Array:
        hit = np.zeros(loop.steps, bool)
        hit[[step for step in self.times if step < loop.steps]] = True
        if self.rare and self.period:
            hit[max(self.times) :: self.period] = True
        return hit


def count_syncs(censuses: list[SyncCounts], locations: list[CallSite]) -> dict[tuple[SyncKey, bool], SyncRate]:
    """By site, and by whether the sync is in a backward pass. A later census is the truth about what it saw."""
    found: dict[tuple[SyncKey, bool], SyncRate] = {}
    for census in censuses:
        latest: dict[tuple[SyncKey, bool], SyncRate] = {}
        for count in census.counts:
            location = locations[count.location]
            counted = SyncRate(location, count.part, census.simulated, census.steps)
            counted = latest.setdefault((key_of(location), location.deferred), counted)
            counted.times.update(dict(zip(count.steps, count.times, strict=True)))
            if location.operands and not counted.location.operands:
                counted.location = location
        for key, counted in latest.items():
            start_up_only = max(counted.times) < _START_UP_STEPS < census.steps - _START_UP_STEPS
            if not start_up_only and (key not in found or census.steps >= 2 / found[key].share):
                found[key] = counted
    return found


def find_untraced(counts: list[SyncRate], loop: LoopTimes, code: UserCode) -> list[Finding]:
    """Syncs that no window saw. Those that come now and then are priced by how much longer their steps took."""

    def sync_of(counted: SyncRate) -> Sync:
        return Sync(counted.location, counted.location.op, part=counted.part, per_step=counted.per_step, code=code)

    together: dict[object, list[SyncRate]] = defaultdict(list)
    for counted in counts:
        shares = counted.rare and not counted.simulated and sync_of(counted).fixable
        together[sync_of(counted).library or (frozenset(counted.times) if shares else id(counted))].append(counted)
    any_rare = np.any(
        [counted.steps(loop) for counted in counts if counted.rare] or [np.zeros(loop.steps, bool)], axis=0
    )
    findings = []
    for group in together.values():
        first = group[0]
        syncs = list(map(sync_of, group))
        if library := syncs[0].library:
            findings.append(describe_library(library, syncs, None, simulated=first.simulated))
            continue
        if first.simulated:
            note = "There is no GPU here, so it costs nothing yet."
            findings.append(describe(syncs, None, None, [note], simulated=True))
            continue
        saved = _excess_ms(first, loop, any_rare) if first.rare and syncs[0].fixable else None
        notes = {
            False: "No window traced it, so what it costs is not known.",
            True: "No window traced it: the saving is how much longer those steps took, whatever else ran in them.",
        }
        findings.append(describe(syncs, saved, None if saved is None else "rough", [notes[saved is not None]]))
    return findings


def _excess_ms(counted: SyncRate, loop: LoopTimes, any_rare: Array) -> float | None:
    step_ms = loop.base.sum(axis=1) - loop.base[:, _OWN_WORK].sum(axis=1)
    calm = step_ms[loop.calm(any_rare)]
    # The idle time that a late sync leaves falls in the next step.
    steps = np.flatnonzero((counted.steps(loop) & loop.steady)[:-1] & loop.steady[1:])
    if not len(steps):
        return None
    excess = float(np.median(step_ms[steps] + step_ms[steps + 1]) - 2 * calm.mean())
    beyond_noise = excess > 3 * calm.std() / np.sqrt(len(steps))
    return min(excess, float(calm.mean())) * counted.share if beyond_noise else 0.0
