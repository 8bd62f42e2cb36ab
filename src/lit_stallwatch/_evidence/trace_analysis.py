"""The analysis of one trace, which a live window and someone's file both go through."""

from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.runtime_calls import explain_calls
from lit_stallwatch._evidence.stall_groups import StallGroups, group_stalls
from lit_stallwatch._evidence.stalls import SyncStall, WindowLines, find_stalls, measure_waits
from lit_stallwatch._evidence.syncs import SyncFixes, SyncKey
from lit_stallwatch._model.report import Basis, Call
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import SYNC_ROLES, Role, Trace
from lit_stallwatch._replay.build import build_graph
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._replay.replay import Replay, UnprofiledTimes
from lit_stallwatch._replay.traced_times import TracedTimes

# So that replaying takes seconds: the steps and events of a long trace, and the events of one step.
_MAX_STEPS, _MAX_EVENTS, MAX_STEP_EVENTS = 8, 60_000, 400_000
# Errors of the unedited replay. Beyond the first a saving is rough, and beyond the second none is given.
ROUGH, _USELESS = 0.05, 0.3


@dataclass(slots=True)
class TraceAnalysis:
    caveats: list[str] = field(default_factory=list)
    stalls: list[SyncStall] = field(default_factory=list)  # of the steady state
    seen: set[SyncKey] = field(default_factory=set)  # every site that waits in the trace
    seen_backward: bool = False  # something waits in a backward pass
    lines: WindowLines | None = None
    calls: list[Call] = field(default_factory=list)
    bookkeeping: list[Call] = field(default_factory=list)  # those of `calls` that cost time only under the profiler
    # The rest is known only where the replay can be trusted.
    replay: Replay | None = None
    basis: Basis = "replay"
    groups: StallGroups = field(default_factory=StallGroups)
    busy: float | None = None  # the share of a step in which the device works
    traced_ms: float = 0.0  # a step under the profiler
    unprofiled_ms: float | None = None  # a step without it, where that was measured


def sample_steps(trace: Trace, layout: Layout, first: int) -> list[int]:
    """Some steps in a row from `first` on, around the one that waits most often."""
    waits = _waits_by_step(trace, layout)[first:]
    events = int(np.ptp(np.searchsorted(trace.start, [layout.start[first], layout.end[-1]])))
    count = min(int(np.clip(_MAX_EVENTS * len(waits) // max(events, 1), 1, _MAX_STEPS)), len(waits))
    centre = int(waits.argmax()) if waits.max() > np.median(waits) else len(waits) // 2
    start = first + int(np.clip(centre - count // 2, 0, len(waits) - count))
    return list(range(start, start + count))


def analyse_steps(
    trace: Trace,
    layout: Layout,
    observed: TracedTimes,
    steps: list[int],
    fetches: FetchTimes,
    fixes: SyncFixes,
    step_ms: float | None,
    timed: UnprofiledTimes | None = None,
    lines: WindowLines | None = None,
    warn_share: float = MIN_SAVING,
) -> TraceAnalysis:
    """Replays `steps`. `step_ms` is a step with no profiler, and a saving of `warn_share` of a step is a warning."""
    found = TraceAnalysis()
    if observed.fault:
        found.caveats.append(f"The trace is unsound ({observed.fault}), so its gaps were not read as idle time.")
    if observed.busy_ms is None or not (layout.launch >= 0).any():
        return found
    spans = [(float(layout.start[step]), float(layout.end[step])) for step in steps]
    first, end = np.searchsorted(trace.start, spans[0])
    if cut := end - first > MAX_STEP_EVENTS:
        found.caveats.append(f"Only the first {MAX_STEP_EVENTS:,} events of a step were read for syncs.")
        spans = [(spans[0][0], float(trace.start[first + MAX_STEP_EVENTS]))]
    known = lines.call_sites if lines else []
    warned = frozenset(number for number, each in enumerate(known) if not each.op and not each.deferred)
    graph = build_graph(trace, layout, spans, warned)
    if not graph.works:
        return found

    stalls = find_stalls(graph, lines, fixes.key_of)
    if not lines:
        _weigh_by_file(trace, layout, observed, steps, stalls)
    weights = {stall.number: stall.weight for stall in stalls if stall.weight is not None}
    replay = Replay(graph, weights, None if cut else step_ms, timed)

    # While the host gains on the device, or falls behind it, the two clocks give different steps.
    traced = (float(observed.step_ms[steps].mean()), float(observed.host_ms[steps].sum(axis=1).mean()))
    as_traced_ms = replay.as_traced_ms()
    off = min(abs(as_traced_ms / max(ms, 1e-9) - 1) for ms in traced)
    error = off if replay.error is None else abs(replay.error)
    measure_waits(stalls, graph, replay.moments(), as_traced=error > _USELESS or not graph.looped)
    if error > ROUGH:
        verdict = "no saving is given for it" if error > _USELESS or cut else "its savings are rough"
        of_loop, limit = f" of the {lines.window.loop} loop" if lines else "", _USELESS if error > _USELESS else ROUGH
        against = "measured" if step_ms else "traced"
        found.caveats.append(f"The replay{of_loop} is over {limit:.0%} off the {against} step, so {verdict}.")
    syncs = [sync for stall in stalls for sync in stall.syncs.values()]
    found.seen = {fixes.key_of(sync.location) for sync in syncs if sync.location}
    found.seen_backward = any(sync.node for sync in syncs)
    found.stalls, found.lines = [stall for stall in stalls if not stall.first_use], lines
    if error <= _USELESS and not cut:
        true_ms = max(step_ms or replay.step_ms(), 1e-9) + fetches.burst_ms
        found.replay, found.traced_ms, found.unprofiled_ms = replay, min(traced), step_ms
        found.basis = "rough" if error > ROUGH or not graph.looped else "replay"
        found.stalls.sort(key=lambda stall: -stall.blocked_ms)
        removable = [stall for stall in found.stalls if fixes.can_remove(stall.ranked[0])]
        found.groups = group_stalls(replay, removable, fetches, warn_share * true_ms)
        found.busy = min(replay.device_ms / (fetches.step_ms if lines else true_ms), 1.0) if graph.looped else None
    found.calls, found.bookkeeping = explain_calls(trace, layout, graph, observed.start_up, found.busy)
    return found


def _waits_by_step(trace: Trace, layout: Layout) -> Array:
    step = layout.step_at(trace.start[np.isin(trace.role, (*SYNC_ROLES, Role.BLOCKING_COPY, Role.FREE))])
    return np.bincount(step[step >= 0], minlength=len(layout.start))


def _weigh_by_file(
    trace: Trace, layout: Layout, observed: TracedTimes, steps: list[int], stalls: list[SyncStall]
) -> None:
    """The sample was taken around a step with extra syncs. Such steps may be rarer in the whole file."""
    waits = _waits_by_step(trace, layout)
    extra = waits > np.median(waits[observed.start_up :])
    if not extra[steps].any() or len(steps) == len(waits) - observed.start_up:
        return
    for stall in stalls:
        if stall.weight is None and all(extra[steps[at]] for at in stall.steps):
            stall.weight = float(extra[observed.start_up :].mean() / extra[steps].mean())
            for sync in stall.syncs.values():
                sync.per_step = (sync.per_step or 0) * stall.weight
