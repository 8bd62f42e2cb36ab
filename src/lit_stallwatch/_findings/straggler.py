"""The rank that the others wait for."""

from statistics import median

from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding, RankFigures
from lit_stallwatch._words import duration

# Choices: ranks always differ a little, in milliseconds and as a share of the step, and fewer steps may be start-up.
_LEAST_MS, _LEAST_SHARE, _LEAST_STEPS = 1.0, 0.05, 10
# Ranks keep in step, so one rank's slow part shows on the others as a slow part too: the one that holds the next
# collective. Parts are tried from those that never wait for a rank to those that often do. Backward always does.
_NEVER_WAITS = ("data_wait", "transfer", "checkpoint", "logging", "callbacks", "optimizer")
_ORDER = {"lightning": (*_NEVER_WAITS, "forward"), None: (*_NEVER_WAITS, "other", "forward")}
_FIXES = {
    "data_wait": "Look at that rank's loader: its share of the data, its disk, and the cores that it has.",
    "forward": "Give the ranks equal work, by batching samples of like size. If they have it, check that "
    "GPU for throttling.",
}
_OTHER_FIX = "Look for work that only that rank does, and make it cheaper or rarer."
_UNKNOWN_FIX = (
    "Compare that rank's trace with another's, just before each collective, and check how the work is shared."
)
# No one rank's evidence shows it, so it is found as their results are merged.
RULE = Rule(("straggler",), verdict="communication_bound", names_rank=True)


def find_straggler(
    ranks: list[RankFigures], one_off_ms: dict[int, dict[str, float]], framework: str | None, *, traced: bool
) -> list[Finding]:
    """`one_off_ms` is by rank and part, and is left out: any machine hiccups once."""
    timed = [rank for rank in ranks if rank.step_ms and (traced or rank.steps >= _LEAST_STEPS)]
    if len(timed) < 2:
        return []
    least = max(_LEAST_MS, _LEAST_SHARE * median(rank.step_ms or 0 for rank in timed))
    if traced and all(rank.exposed_communication_ms is not None for rank in timed):
        return _by_communication(timed, least)
    own = _ORDER.get(framework, _ORDER[None])
    for part in own:
        values = {rank.rank: (rank.breakdown_ms.get(part) or 0) - one_off_ms[rank.rank].get(part, 0) for rank in timed}
        slowest = max(values, key=lambda rank: values[rank])
        usual = median(ms for rank, ms in values.items() if rank != slowest)
        # A long part differs by more between healthy ranks, so the excess must also be 15% of it.
        if (excess := values[slowest] - usual) > least and values[slowest] > 1.15 * usual:
            alike = sum(ms > usual + 0.75 * excess for ms in values.values()) - 1
            also = f" {alike} more ranks are nearly as slow." if alike else ""
            said = (
                f"Rank {slowest} spends {duration(values[slowest])} a step in {part}, and the others "
                f"{duration(usual)}.{also}"
            )
            return [_finding(slowest, part, excess, said)]
    return []


def _by_communication(ranks: list[RankFigures], least: float) -> list[Finding]:
    """In a trace the waiting can be seen: the straggler is the rank that does the least of it."""
    slowest = min(ranks, key=lambda rank: rank.exposed_communication_ms or 0)
    others = [rank for rank in ranks if rank is not slowest]
    waits = [rank.exposed_communication_ms or 0 for rank in others]
    excess = min(waits) - (slowest.exposed_communication_ms or 0)
    if excess < least:
        return []
    more = {
        part: ms - median(rank.breakdown_ms.get(part) or 0 for rank in others)
        for part, ms in slowest.breakdown_ms.items()
        if ms is not None
    }
    part = max(more, key=lambda key: more[key])
    # A part is blamed only if the rank is the slowest in it, by enough to explain most of the others' waiting.
    is_slowest = all((rank.breakdown_ms.get(part) or 0) < (slowest.breakdown_ms[part] or 0) for rank in others)
    blamed = part if is_slowest and more[part] > excess / 2 else None
    said = (
        f"Rank {slowest.rank} waits {duration(slowest.exposed_communication_ms or 0)} a step in collectives, and the "
        f"others {duration(median(waits))}. "
    )
    said += f"It differs most from them in {part}." if blamed else "No one part of its step explains that."
    return [_finding(slowest.rank, blamed, excess, said)]


def _finding(rank: int, part: str | None, excess_ms: float, said: str) -> Finding:
    return Finding(
        kind="straggler",
        rank=rank,
        saved_ms=excess_ms,
        basis="measured",
        subject=part,
        title=f"Rank {rank} holds the other ranks up" + (f", in {part.replace('_', ' ')}" if part else ""),
        message=f"{said} They wait for it at each collective, which costs the job at least "
        f"{duration(excess_ms)} a step.",
        fix=_FIXES.get(part, _OTHER_FIX) if part else _UNKNOWN_FIX,
        changes="training" if part == "forward" else "nothing",
    )
