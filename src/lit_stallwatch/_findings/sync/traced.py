"""Findings whose saving comes from a replay."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from lit_stallwatch._advice.sites import site_of
from lit_stallwatch._evidence.stalls import SyncStall, WindowLines, by_library, launching_modules
from lit_stallwatch._findings.data_wait import FetchTimes, find_data_wait
from lit_stallwatch._findings.sync.wording import describe, describe_library, place_of
from lit_stallwatch._model.report import Basis, Finding
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._replay.diagram import draw
from lit_stallwatch._replay.replay import AS_IT_IS, Fixes, Replay
from lit_stallwatch._words import duration, listed, percent

_NEGLIGIBLE = 0.005  # of a step
_STANDS_ALONE = 0.7  # of what it gains once the others are fixed
_MAX_SEPARATE = 16  # the stalls beyond these are only tried together
_OVERLAP = 0.2
_BUSY_ENOUGH = 0.85
_WORTH_DRAWING = 0.02


@dataclass(frozen=True, slots=True)
class Replayed:
    findings: list[Finding]
    saved_ms: float  # with all of them fixed
    still_exposed: Array  # the share of each part that is left once the syncs are fixed


def find_replayed(
    replay: Replay,
    stalls: list[SyncStall],
    fetching: FetchTimes,
    lines: WindowLines | None,
    basis: Basis,
    warn_ms: float,
) -> Replayed:
    """A saving of `warn_ms` a step is a warning."""
    # With workers that can't keep up, a sync's cost shows only once they can.
    now = Fixes(loader=True) if fetching.starved else AS_IT_IS
    stalls = sorted((stall for stall in stalls if not stall.first_use), key=lambda stall: -stall.blocked_ms)
    fixable = [stall for stall in stalls if stall.ranked[0].fixable]
    groups = _join_small(replay, _groups(replay, fixable, now), now, warn_ms)
    needed = now.plus({stall.number for group in groups for stall in group})
    everything = replace(needed, loader=True)

    # Where syncs are the main reason that a fetch shows, that time is theirs, and the loader has only the rest.
    synced = replace(needed, loader=False)
    loader_ms, syncs_ms = replay.gain_ms(Fixes(loader=True)), replay.gain_ms(synced)
    overlap_ms = loader_ms - replay.gain_ms(everything, synced)
    uncovered = not fetching.starved and overlap_ms > _OVERLAP * loader_ms > 0 and syncs_ms > loader_ms / 2
    findings = [_describe_group(replay, group, now, basis, fetching, uncovered) for group in groups]
    for stall in stalls:
        if stall.number not in needed.stalls and stall.drains and not stall.ranked[0].library:
            findings.append(_describe_minor(replay, stall, basis))
    for library, its_own in by_library(stalls).items():
        # What would be left of them once the user has done all that they can.
        cost = replay.gain_ms(everything.plus({stall.number for stall in its_own}), everything) / replay.step_ms()
        findings.append(describe_library(library, [sync for stall in its_own for sync in stall.ranked], cost))
    findings += _find_loader(replay, fetching, synced if uncovered else AS_IT_IS, basis)
    has_data = any(finding.kind == "data_wait" for finding in findings)
    findings += _find_launch_bound(replay, everything, lines)

    before, after = replay.parts_ms(), replay.parts_ms(synced)
    saved = replay.gain_ms(replace(needed, loader=has_data)) + fetching.burst_ms * has_data
    return Replayed(findings, saved, np.clip(after / np.maximum(before, 1e-6), 0, 1) if groups else np.ones(len(Part)))


def _find_loader(replay: Replay, fetching: FetchTimes, after: Fixes, basis: Basis) -> list[Finding]:
    fixes, step_ms = replace(after, loader=True), replay.step_ms()
    gain = replay.gain_ms(fixes, after)
    if gain + fetching.burst_ms < _NEGLIGIBLE * step_ms:
        return []
    fetch = next((index for index, action in enumerate(replay.graph.actions) if action.part == Part.DATA_WAIT), 0)
    found = find_data_wait(
        fetching, gain, basis, draw(replay, fixes, fetch, after) if gain > _WORTH_DRAWING * step_ms else None
    )
    if after == AS_IT_IS:
        return found
    alone = percent(replay.gain_ms(Fixes(loader=True)) / step_ms)
    note = (
        "Part of that wait is a sync's doing, so this saving is what is left once that is fixed. "
        f"Alone it would be {alone}."
    )
    return [msgspec.structs.replace(finding, message=f"{finding.message} {note}") for finding in found]


def _groups(replay: Replay, stalls: list[SyncStall], now: Fixes) -> list[list[SyncStall]]:
    """The stalls that are worth fixing. Those that pay only together are one group."""

    def step_ms(fixed: list[SyncStall]) -> float:
        return replay.step_ms(now.plus({stall.number for stall in fixed}))

    def without(stalls: list[SyncStall], left_out: list[SyncStall]) -> list[SyncStall]:
        return [stall for stall in stalls if not any(stall is other for other in left_out)]

    slack = _NEGLIGIBLE * step_ms([])
    best, needed = step_ms(stalls), stalls
    for left_out in [stalls[_MAX_SEPARATE:], *([stall] for stall in stalls[_MAX_SEPARATE - 1 :: -1])]:
        if step_ms(rest := without(needed, left_out)) < best + slack:
            needed = rest

    def stands_alone(group: list[SyncStall]) -> bool:
        return step_ms([]) - step_ms(group) >= _STANDS_ALONE * (step_ms(without(needed, group)) - step_ms(needed))

    alone = [
        stall for stall in needed[:_MAX_SEPARATE] if stands_alone([stall]) and step_ms([]) - step_ms([stall]) > slack
    ]
    joint = without(needed, alone)
    if joint and not stands_alone(joint):
        return [needed]
    return [[stall] for stall in alone] + [joint] * bool(joint)


def _join_small(replay: Replay, groups: list[list[SyncStall]], now: Fixes, warn_ms: float) -> list[list[SyncStall]]:
    """Groups that are worth a warning only together become one."""

    def gain_ms(stalls: list[SyncStall]) -> float:
        return replay.gain_ms(now.plus({stall.number for stall in stalls}), now)

    small = [stall for group in groups if gain_ms(group) < warn_ms for stall in group]
    return (
        [*(group for group in groups if gain_ms(group) >= warn_ms), small]
        if small and gain_ms(small) >= warn_ms
        else groups
    )


def _describe_group(
    replay: Replay, group: list[SyncStall], now: Fixes, basis: Basis, fetching: FetchTimes, uncovered: bool
) -> Finding:
    fixes, step_ms = now.plus({stall.number for stall in group}), replay.step_ms(now)
    gain = replay.gain_ms(fixes, now)
    idle = replay.parts_ms(now) - replay.parts_ms(fixes)
    parts = [Part(part).key.replace("_", " ") for part in np.argsort(-idle)[:2].tolist() if idle[part] > gain / 5]
    notes = []
    if any(stall.drains for stall in group):
        during = f", in {listed(parts)}" if parts else ""
        notes.append(f"Nothing is queued when it returns, so the GPU loses {duration(gain)} a step{during}.")
    if (throttled := replay.throttled_ms(fixes) - replay.throttled_ms(now)) > 2 * _NEGLIGIBLE * step_ms:
        notes.append(
            f"The saving is {duration(throttled)} less than it might be, as the GPU is likely to reach its power limit."
        )
    if len(group) > 1:
        best = max(group[:_MAX_SEPARATE], key=lambda stall: replay.gain_ms(now.plus({stall.number}), now))
        alone = percent(replay.gain_ms(now.plus({best.number}), now) / step_ms)
        notes.append(
            f"They pay in full only together, so fix {'both' if len(group) == 2 else f'all {len(group)}'}: "
            f"{place_of(site_of(best.ranked[0]))} alone would save {alone}."
        )
    if (held := replay.held_by_workers_ms(fixes)) > 2 * _NEGLIGIBLE * step_ms:
        notes.append(f"The loader's workers would then set the pace: faster loading would save {duration(held)} more.")
    if uncovered and idle[Part.DATA_WAIT] > _OVERLAP * gain:
        notes.append(
            f"This sync is why your loader's time shows: without it, the GPU would have queued work to get on with "
            f"during each {duration(fetching.host_ms)} fetch."
        )
    syncs = [sync for stall in group for sync in stall.ranked]
    if fetching.starved:
        notes.append(
            f"The loader sets the pace for now. Once it keeps up, this fix would save {percent(gain / step_ms)}."
        )
        return describe(syncs, 0.0, basis, notes)
    longest = max(group[0].actions.values(), key=len)
    drawn = draw(replay, fixes, longest[0]) if gain > _WORTH_DRAWING * step_ms else None
    return describe(syncs, gain, basis, notes, drawn)


def _describe_minor(replay: Replay, stall: SyncStall, basis: Basis) -> Finding:
    gain, step_ms = replay.gain_ms(Fixes(frozenset({stall.number}))), replay.step_ms()
    if not stall.ranked[0].fixable:
        return describe(stall.ranked, None, None, [f"It costs {percent(gain / step_ms)} of a step."])
    if replay.held_by_workers_ms(Fixes(frozenset({stall.number}))) > _NEGLIGIBLE * step_ms:
        why = "The loader's workers only just keep up, so removing it would gain little until they are faster."
    elif stall.blocked_ms > 0.05 * step_ms:
        why = "That time belongs to the work queued before it: the GPU is busy all through the wait, so little is lost."
    else:
        why = "Removing it would gain next to nothing."
    return describe(stall.ranked, gain, basis, [why])


def _find_launch_bound(replay: Replay, others_fixed: Fixes, lines: WindowLines | None) -> list[Finding]:
    graph, free = replay.graph, replace(others_fixed, launches=True)
    step_ms, gain = replay.step_ms(others_fixed), replay.gain_ms(free, others_fixed)
    launches = [action.work for action in graph.actions if action.work]
    # Where most of the idle time would stay, it is other work on the host that sets the pace.
    if not launches or gain < max((1 - _BUSY_ENOUGH) * step_ms, (step_ms - replay.device_ms) / 2):
        return []
    who, unit = launching_modules(graph, lines)
    most = listed([f"{name} ({count:,})" for name, count in who.most_common(3)])
    return [
        Finding(
            kind="launch_bound",
            saved_ms=gain,
            basis="bound",
            title="The host can't launch kernels as fast as the GPU runs them",
            message=f"A step has {len(launches) / graph.steps:,.0f} launches, whose kernels take "
            f"{sum(work.us for work in launches) / len(launches):,.0f} µs each on average, so the GPU works for only "
            f"{duration(replay.device_ms)} of it." + (f" The most {unit} a step come from {most}." if most else ""),
            fix="Launch fewer, larger kernels: a fused optimizer, batched operations in place of Python loops, or "
            'torch.compile(model, mode="reduce-overhead"), whose CUDA graphs need fixed shapes and overwrite their '
            "outputs at the next call. A larger batch helps too, but changes the training.",
            changes="numerics",
            timeline=draw(replay, free, 0, others_fixed),
        )
    ]
