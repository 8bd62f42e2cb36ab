"""The user's syncs that were counted, but that no window traced."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.sync_rates import SyncRate
from lit_stallwatch._findings.sync.wording import describe
from lit_stallwatch._fixes.syncs.choose import can_remove, library_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Array, Part

_OWN_WORK = [Part.CALLBACKS, Part.LOGGING, Part.CHECKPOINT]  # other rules price these


def find_untraced(evidence: Evidence) -> Iterator[Finding]:
    """Those that come now and then are priced by how much longer their steps took."""
    loop, rates = evidence.times, evidence.untraced_syncs
    together: dict[object, list[SyncRate]] = defaultdict(list)  # rare syncs in the same steps share one cost
    for rate in rates:
        if not library_of(sync := rate.as_sync(evidence.code)):
            shares_cost = rate.rare and not rate.simulated and can_remove(sync)
            together[frozenset(rate.times) if shares_cost else id(rate)].append(rate)
    any_rare = np.any([np.zeros(loop.steps, bool), *(rate.steps(loop) for rate in rates if rate.rare)], axis=0)
    slow_lines_ms = np.sum([np.zeros(loop.steps), *(work.lost_ms for work in evidence.sampled.rare_work)], axis=0)
    for group in together.values():
        first, syncs = group[0], [rate.as_sync(evidence.code) for rate in group]
        if first.simulated:
            yield describe(syncs, ["There is no GPU here, so it costs nothing yet."], simulated=True)
        elif (
            first.rare
            and can_remove(syncs[0])
            and (saved_ms := _excess_ms(first, loop, any_rare, slow_lines_ms)) is not None
        ):
            note = "No window traced it: the saving is how much longer those steps took, whatever else ran in them."
            yield describe(syncs, [note], saved_ms, "rough")
        else:
            yield describe(syncs, ["No window traced it, so what it costs is not known."])


def _excess_ms(rate: SyncRate, loop: LoopTimes, any_rare: Array, slow_lines_ms: Array) -> float | None:
    step_ms = loop.base.sum(axis=1) - loop.base[:, _OWN_WORK].sum(axis=1) - slow_lines_ms
    calm = step_ms[loop.calm(any_rare)]
    # The idle time that a late sync leaves falls in the next step.
    steps = np.flatnonzero((rate.steps(loop) & loop.steady)[:-1] & loop.steady[1:])
    if not len(steps):
        return None
    excess = float(np.median(step_ms[steps] + step_ms[steps + 1]) - 2 * calm.mean())
    beyond_noise = excess > 3 * calm.std() / np.sqrt(len(steps))  # three standard errors
    return min(excess, float(calm.mean())) * rate.share if beyond_noise else 0.0
