"""The rank that the others wait for."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.job import JobEvidence
from lit_stallwatch._findings.rule import Rule, SlowRank
from lit_stallwatch._model.report import TRACE_LOOP, Finding, RankFigures
from lit_stallwatch._model.steps import PART_KEYS
from lit_stallwatch._statistics import MAX_START_UP_STEPS, NOISE_ERRORS, without_one_off
from lit_stallwatch._words import counted, duration

# Healthy ranks differ a little, and by more in a long part.
_MIN_EXCESS_MS, _MIN_EXCESS_OF_STEP, _MIN_PART_RATIO = 1.0, 0.05, 1.15
# Ranks keep in step, so one rank's slow part shows on the others as a slow part too: the one that holds the next
# collective. Parts are tried from those that never wait for a rank to those that often do. Backward always does.
_NEVER_WAITS = ("data_wait", "transfer", "checkpoint", "logging", "callbacks", "optimizer")
_ORDER = {"lightning": (*_NEVER_WAITS, "forward"), None: (*_NEVER_WAITS, "other", "forward")}
_FIXES: dict[str | None, str] = {
    "data_wait": "Look at that rank's loader: its share of the data, its disk, and the cores that it has.",
    "forward": "Give the ranks equal work, by batching samples of like size. If they have it, check that "
    "GPU for throttling.",
    None: "Compare that rank's trace with another's, just before each collective, and check how the work is shared.",
}
_OTHER_FIX = "Look for work that only that rank does, and make it cheaper or rarer."


def chance_ms(evidence: Evidence) -> dict[str, float]:
    """What a single slow step adds to the mean of each part, as any machine pauses once. For a trace, its error."""
    if not evidence.journal:
        return {"step_error": evidence.figures.step_error_ms or 0}
    parts_ms = evidence.times.measured[evidence.times.steady].T
    return {key: float(np.mean(ms - without_one_off(ms))) for key, ms in zip(PART_KEYS, parts_ms, strict=True)}


def find(job: JobEvidence) -> Iterator[SlowRank]:
    timed = [rank for rank in job.ranks if rank.step_ms and (job.from_traces or rank.steps >= MAX_START_UP_STEPS)]
    if job.loop not in ("train", TRACE_LOOP) or len(timed) < 2:
        return
    least_ms = max(_MIN_EXCESS_MS, _MIN_EXCESS_OF_STEP * median(rank.step_ms or 0 for rank in timed))
    if job.from_traces and all(rank.exposed_communication_ms is not None for rank in timed):
        finding = _by_communication(job, timed, least_ms)
    else:
        finding = _by_part(job, timed, least_ms)
    if finding:  # only rank 0 writes checkpoints, and they have a finding of their own
        yield SlowRank(finding, is_by_design=finding.subject == "checkpoint" and not job.from_traces)


def _by_part(job: JobEvidence, ranks: list[RankFigures], least_ms: float) -> Finding | None:
    for part in _ORDER.get(job.framework, _ORDER[None]):
        part_ms = {
            rank.rank: (rank.breakdown_ms.get(part) or 0) - job.collected.get(rank.rank, {}).get(part, 0)
            for rank in ranks
        }
        slowest = max(part_ms, key=lambda rank: part_ms[rank])
        usual = median(ms for rank, ms in part_ms.items() if rank != slowest)
        if (excess := part_ms[slowest] - usual) > least_ms and part_ms[slowest] > _MIN_PART_RATIO * usual:
            message = f"Rank {slowest} spends {duration(part_ms[slowest])} a step in {part.replace('_', ' ')}"
            message += f", and the others {duration(usual)}."
            if alike := sum(ms > usual + 0.75 * excess for ms in part_ms.values()) - 1:
                message += f" Nearly as slow: {counted(alike, 'more rank')}."
            return _finding(slowest, part, excess, message)
    return None


def _by_communication(job: JobEvidence, ranks: list[RankFigures], least_ms: float) -> Finding | None:
    """In a trace the waiting can be seen: the straggler does the least of it, and the most of all else.

    A rank that has only begun its step late waits little too, but has a short step.
    """
    slowest = min(ranks, key=lambda rank: rank.exposed_communication_ms or 0)
    others = [rank for rank in ranks if rank is not slowest]
    waits = [rank.exposed_communication_ms or 0 for rank in others]
    own_ms = [(rank.step_ms or 0) - (rank.exposed_communication_ms or 0) for rank in (slowest, *others)]
    excess = min(min(waits) - (slowest.exposed_communication_ms or 0), own_ms[0] - max(own_ms[1:]))
    if excess < least_ms:
        return None
    more = {
        part: ms - median(rank.breakdown_ms.get(part) or 0 for rank in others)
        for part, ms in slowest.breakdown_ms.items()
        if ms is not None
    }
    part = max(more, key=lambda key: more[key])
    # A part is blamed only if the rank is the slowest in it, by enough to explain most of the others' waiting.
    is_slowest = all((rank.breakdown_ms.get(part) or 0) < (slowest.breakdown_ms[part] or 0) for rank in others)
    blamed = part if is_slowest and more[part] > excess / 2 else None
    if not blamed and excess < NOISE_ERRORS * job.collected.get(slowest.rank, {}).get("step_error", 0):
        return None
    message = (
        f"Rank {slowest.rank} waits {duration(slowest.exposed_communication_ms or 0)} a step in collectives, and the "
        f"others {duration(median(waits))}. "
    )
    message += f"It differs most in {part.replace('_', ' ')}." if blamed else "No one part of its step explains that."
    return _finding(slowest.rank, blamed, excess, message)


def _finding(rank: int, part: str | None, excess_ms: float, message: str) -> Finding:
    return Finding(
        kind="straggler",
        rank=rank,
        saved_ms=excess_ms,
        basis="measured",
        subject=part,
        title=f"Rank {rank} holds the other ranks up" + (f", in {part.replace('_', ' ')}" if part else ""),
        message=f"{message} They wait for it at each collective, which costs the job at least "
        f"{duration(excess_ms)} a step.",
        fix=_FIXES.get(part, _OTHER_FIX),
        changes="training" if part == "forward" else "nothing",
    )


RULE = Rule(("straggler",), collect=chance_ms, find_across_ranks=find, verdict="communication_bound", names_rank=True)
