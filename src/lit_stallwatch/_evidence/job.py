"""All that is known of one loop across the ranks of a job.

Each rank analyses itself and sends rank 0 a few kilobytes, so no journal or trace is part of this.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from lit_stallwatch._evidence.throughput import with_rates
from lit_stallwatch._model.report import Loop, RankFigures, RankResults
from lit_stallwatch._model.steps import PART_KEYS


@dataclass(frozen=True, slots=True)
class JobEvidence:
    loop: str
    ranks: list[RankFigures]  # two or more
    collected: dict[int, Any]  # by rank: what this rule's `collect` returned there, unless that was None
    framework: str | None
    from_traces: bool  # the ranks are trace files, and not a live run


def figures_across(name: str, ranks: list[RankResults], world_size: int) -> Loop:
    """A loop's times as means over the ranks, with each rank's own. The other figures are the first rank's."""
    loops = [each.results.loops[name] for each in ranks]
    waits = [loop.communication_ms for loop in loops if loop.exposed_communication_ms is not None]
    parts = {key: _part_mean([loop.breakdown_ms.get(key) for loop in loops]) for key in PART_KEYS}
    waits_ms = {key: min(fmean(each.get(key, 0) for each in waits), parts[key] or 0) for one in waits for key in one}
    figures = replace(
        loops[0],
        step_ms=_mean([loop.step_ms for loop in loops]),
        hidden_data_wait_ms=_mean([loop.hidden_data_wait_ms for loop in loops]),
        breakdown_ms=parts,
        device_busy=_mean([loop.device_busy for loop in loops]),
        exposed_communication_ms=_mean([loop.exposed_communication_ms for loop in loops]),
        communication_ms=waits_ms,
        flops_utilization=_mean([loop.flops_utilization for loop in loops]),
        peak_precision=next(filter(None, (loop.peak_precision for loop in loops)), None),
        calls=[replace(call, meaning=f"On rank {ranks[0].rank}: {call.meaning}") for call in loops[0].calls],
        ranks=[msgspec.convert(asdict(each.results.loops[name]) | {"rank": each.rank}, RankFigures) for each in ranks],
    )
    different = len({each.batch_checksums.get(name, -1 - each.rank) for each in ranks})
    # Ranks that were not heard from are taken to be like the others.
    shares = 1 if different == 1 < len(ranks) else different * world_size / len(ranks)
    samples = _mean([loop.samples_per_step for loop in loops])
    tokens = _mean([loop.tokens_per_s and loop.tokens_per_s * (loop.step_ms or 0) / 1e3 for loop in loops])
    return with_rates(figures, samples and samples * shares, tokens and tokens * shares)


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _part_mean(values: list[float | None]) -> float | None:
    """A rank that has seen no time in the part counts as 0, so that the parts add up to the step."""
    return None if _mean(values) is None else fmean(value or 0 for value in values)
