"""Which of a trace's stalls are worth fixing, and which of those save time only if all are fixed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.stalls import SyncStall
from lit_stallwatch._replay.changes import AS_IT_IS, READY_FETCHES, Changes, removing
from lit_stallwatch._replay.replay import Replay

NEGLIGIBLE = 0.005  # of a step: about the error of a replayed saving, at its best
_MIN_SHARE_ALONE = 0.7  # of what a fix saves with the others: one that saves this much alone is a finding by itself
_MAX_SEPARATE = 16  # a limit on the replays that are run: the stalls beyond these are only tried together
OVERLAP = 0.2  # the share of the loader's cost that syncs must cause for the report to say so


@dataclass(frozen=True, slots=True)
class StallGroups:
    worth_fixing: list[list[SyncStall]] = field(default_factory=list)
    start: Changes = AS_IT_IS  # what their savings are measured from
    all_removed: Changes = AS_IT_IS
    expose_fetch: bool = False  # they are the main reason that the GPU waits during a fetch


def without(stalls: Iterable[SyncStall]) -> Changes:
    return removing(stall.number for stall in stalls)


def group_stalls(replay: Replay, stalls: list[SyncStall], fetches: FetchTimes, warn_ms: float) -> StallGroups:
    # With workers that can't keep up, a sync's cost shows only once they can.
    start = READY_FETCHES if fetches.starved else AS_IT_IS
    groups = _groups(replay, stalls, start)
    # Groups that are worth a warning only together become one.
    large = [group for group in groups if replay.gain_ms(start | without(group), start) >= warn_ms]
    small = [stall for group in groups if group not in large for stall in group]
    if small and replay.gain_ms(start | without(small), start) >= warn_ms:
        groups = [*large, small]
    removed = without(stall for group in groups for stall in group)
    loader_ms = replay.gain_ms(READY_FETCHES)
    overlap_ms = loader_ms - replay.gain_ms(removed | READY_FETCHES, removed)
    exposes = not fetches.starved and overlap_ms > OVERLAP * loader_ms > 0 and replay.gain_ms(removed) > loader_ms / 2
    return StallGroups(groups, start, removed, exposes)


def _groups(replay: Replay, stalls: list[SyncStall], start: Changes) -> list[list[SyncStall]]:
    """Removes them all, and then puts each back if that costs next to nothing."""
    step_ms, needed = replay.step_ms(start), without(stalls)
    slack, best = NEGLIGIBLE * step_ms, replay.step_ms(start | needed)
    for put_back in [stalls[_MAX_SEPARATE:], *([stall] for stall in stalls[_MAX_SEPARATE - 1 :: -1])]:
        if replay.step_ms(start | (rest := needed - without(put_back))) < best + slack:
            needed = rest
    stalls = [stall for stall in stalls if without([stall]) <= needed]

    def stands_alone(group: list[SyncStall], least_ms: float) -> bool:
        alone_ms = step_ms - replay.step_ms(start | without(group))
        worth_ms = replay.step_ms(start | needed - without(group)) - replay.step_ms(start | needed)
        return alone_ms >= max(_MIN_SHARE_ALONE * worth_ms, least_ms)

    alone = [stall for stall in stalls[:_MAX_SEPARATE] if stands_alone([stall], slack)]
    joint = [stall for stall in stalls if stall not in alone]
    if joint and not stands_alone(joint, -step_ms):
        return [stalls]
    return [[stall] for stall in alone] + ([joint] if joint else [])
