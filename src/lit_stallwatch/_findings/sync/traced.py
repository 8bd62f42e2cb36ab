"""The user's syncs that a trace shows, priced by its replay."""

from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.op_loops import OpLoop
from lit_stallwatch._evidence.stall_groups import NEGLIGIBLE, OVERLAP, without
from lit_stallwatch._evidence.stalls import SyncStall
from lit_stallwatch._findings.rule import Replayed
from lit_stallwatch._findings.sync.wording import describe, place_of
from lit_stallwatch._fixes.syncs.choose import can_remove, library_of
from lit_stallwatch._fixes.syncs.sites import site_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.changes import READY_FETCHES, Changes, ShortenHost
from lit_stallwatch._replay.diagram import draw
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._words import duration, percent

_MAX_REPLAYED_ALONE = 16  # of the stalls in one group


def find_traced(evidence: Evidence) -> Iterator[Replayed]:
    replay, groups = evidence.traced.replay, evidence.traced.groups
    for group in groups.worth_fixing:
        assert replay
        loops = loops_fixed_with(evidence, group)
        yield Replayed(_describe_group(evidence, replay, group, loops), _fixing(group, loops))
    for stall in evidence.traced.stalls:
        if stall.drains and not library_of(stall.ranked[0]) and not without([stall]) <= groups.all_removed:
            yield Replayed(_describe_minor(evidence, replay, stall) if replay else describe(stall.ranked, []))


def loops_fixed_with(evidence: Evidence, group: list[SyncStall]) -> list[OpLoop]:
    """A sync in each pass of a loop goes by working on all the items at once, and the loop's launches go with it.

    Not so where a drop-in edit keeps the loop, or where the host would be ahead of the GPU anyway.
    """
    replay, unedited = (
        evidence.traced.replay,
        {each.number for each in group if not site_of(each.ranked[0]).replacement},
    )
    assert replay
    fixed = evidence.traced.groups.start | without(group)

    def holds_gpu_up(loop: OpLoop) -> bool:
        on_host = frozenset(change for change in loop.changes if isinstance(change, ShortenHost))
        return replay.gain_ms(fixed | on_host, fixed) > 4 * NEGLIGIBLE * replay.step_ms()

    return [loop for loop in evidence.sampled.op_loops if loop.stalls & unedited and holds_gpu_up(loop)]


def _fixing(group: list[SyncStall], loops: list[OpLoop]) -> Changes:
    return without(group).union(*(loop.changes for loop in loops))


def _describe_group(evidence: Evidence, replay: Replay, group: list[SyncStall], loops: list[OpLoop]) -> Finding:
    fetches, basis, now = evidence.fetches, evidence.traced.basis, evidence.traced.groups.start
    fixes, step_ms = now | _fixing(group, loops), replay.step_ms(now)
    gain = replay.gain_ms(fixes, now)
    idle = replay.parts_ms(now) - replay.parts_ms(fixes)
    notes = []
    work_ms = gain - replay.idle_gain_ms(fixes, now)
    if any(stall.drains for stall in group):
        notes.append(f"After that the GPU has nothing to do, and stands idle for {duration(gain - work_ms)} a step.")
    if loops:
        launches = sum(loop.launches for loop in loops)
        notes.append(f"The saving includes the {launches:,.0f} tiny kernels a step that go with its loop.")
    elif work_ms > 4 * NEGLIGIBLE * step_ms:
        notes.append(f"The other {duration(work_ms)} of the saving is copying, which then is quicker or overlaps work.")
    if (throttled := replay.throttled_ms(fixes) - replay.throttled_ms(now)) > 2 * NEGLIGIBLE * step_ms:
        notes.append(
            f"The saving is {duration(throttled)} less than it might be, as the GPU is likely to reach its power limit."
        )
    if len(group) > 1:
        best = max(group[:_MAX_REPLAYED_ALONE], key=lambda stall: replay.gain_ms(now | without([stall]), now))
        alone = percent(replay.gain_ms(now | without([best]), now) / step_ms)
        notes.append(
            f"Fix {'both' if len(group) == 2 else 'them all'}, or the GPU waits at another in its place: "
            f"{place_of(site_of(best.ranked[0]))} alone would save {alone} of a step."
        )
    if (held := replay.held_by_workers_ms(fixes)) > 2 * NEGLIGIBLE * step_ms:
        notes.append(f"The loader's workers would then set the pace: faster loading would save {duration(held)} more.")
    if evidence.traced.groups.expose_fetch and idle[Part.DATA_WAIT] > OVERLAP * gain:
        notes.append(
            f"This sync is why your loader's time shows: without it, the GPU would have work to get on with "
            f"during each {duration(fetches.host_ms)} fetch."
        )
    syncs = [sync for stall in group for sync in stall.ranked]
    if fetches.starved:
        notes.append(
            f"The loader sets the pace for now. Once it keeps up, this would save {percent(gain / step_ms)} of a step."
        )
        return describe(syncs, notes, 0.0, basis)
    if (later := replay.gain_ms(fixes | READY_FETCHES, READY_FETCHES)) > gain + 4 * NEGLIGIBLE * step_ms:
        notes.append(f"Once the GPU no longer waits for data, this would save {percent(later / step_ms)} of this step.")
    longest = max(group[0].actions.values(), key=len)
    return describe(syncs, notes, gain, basis, draw(replay, fixes, longest[0]), warn_ms=evidence.warn_ms)


def _describe_minor(evidence: Evidence, replay: Replay, stall: SyncStall) -> Finding:
    gain, step_ms = replay.gain_ms(without([stall])), replay.step_ms()
    if not can_remove(stall.ranked[0]):
        return describe(stall.ranked, [f"It costs {percent(gain / step_ms)} of a step."])
    if replay.held_by_workers_ms(without([stall])) > NEGLIGIBLE * step_ms:
        why = "The loader's workers only just keep up, so removing it would gain little until they are faster."
    elif stall.blocked_ms > 0.05 * step_ms:
        why = "That time belongs to the GPU's earlier work: the GPU is busy all through the wait, so little is lost."
    else:
        why = "Removing it would gain next to nothing."
    return describe(stall.ranked, [why], gain, evidence.traced.basis, warn_ms=evidence.warn_ms)
