"""The analysis of one trace, which a live window and someone's file both go through."""

from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._advice.choose import SyncKey, key_of
from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.runtime_calls import explain_calls, find_observer
from lit_stallwatch._evidence.stalls import SyncStall, WindowLines, by_library, find_stalls, measure_waits
from lit_stallwatch._findings.data_wait import FetchTimes
from lit_stallwatch._findings.sync.traced import find_replayed
from lit_stallwatch._findings.sync.wording import describe, describe_library
from lit_stallwatch._model.report import Basis, Call, Finding
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._model.trace import SYNC_ROLES, Role, Trace
from lit_stallwatch._replay.build import build_graph
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._replay.replay import Replay, UnprofiledTimes
from lit_stallwatch._replay.traced_times import TracedTimes
from lit_stallwatch._words import duration, percent

_MAX_STEPS, _MAX_EVENTS = 8, 60_000
_MAX_STEP_EVENTS = 400_000
_ROUGH, _USELESS = 0.05, 0.3  # errors of the unedited replay


@dataclass(slots=True)
class Studied:
    findings: list[Finding] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    seen: set[SyncKey] = field(default_factory=set)  # the sites that it has dealt with
    seen_backward: bool = False
    replay: Replay | None = None  # where it can be trusted
    saved_ms: float = 0.0
    still_exposed: Array = field(default_factory=lambda: np.ones(len(Part)))
    busy: float | None = None


def sample_steps(trace: Trace, layout: Layout, first: int) -> list[int]:
    """Some steps in a row from `first` on, around the one that waits most often."""
    waits = _waits_by_step(trace, layout)[first:]
    events = int(np.ptp(np.searchsorted(trace.start, [layout.start[first], layout.end[-1]])))
    count = min(int(np.clip(_MAX_EVENTS * len(waits) // max(events, 1), 1, _MAX_STEPS)), len(waits))
    centre = int(waits.argmax()) if waits.max() > np.median(waits) else len(waits) // 2
    start = first + int(np.clip(centre - count // 2, 0, len(waits) - count))
    return list(range(start, start + count))


def study(
    trace: Trace,
    layout: Layout,
    observed: TracedTimes,
    steps: list[int],
    fetching: FetchTimes,
    *,
    step_ms: float | None,
    timed: UnprofiledTimes | None = None,
    lines: WindowLines | None = None,
    warn_share: float = MIN_SAVING,
) -> Studied:
    """`step_ms` is of steps with no profiler. A saving of `warn_share` of a step is a warning."""
    found = Studied()
    if observed.fault:
        found.caveats.append(f"The trace is unsound ({observed.fault}), so its gaps were not read as idle time.")
    if observed.busy_ms is None or not (layout.launch >= 0).any():
        return found
    spans = [(float(layout.start[step]), float(layout.end[step])) for step in steps]
    first, end = np.searchsorted(trace.start, spans[0])
    if cut := end - first > _MAX_STEP_EVENTS:
        found.caveats.append(f"Only the first {_MAX_STEP_EVENTS:,} events of a step were read for syncs.")
        spans = [(spans[0][0], float(trace.start[first + _MAX_STEP_EVENTS]))]
    known = lines.locations if lines else []
    warned = frozenset(number for number, each in enumerate(known) if not each.op and not each.deferred)
    graph = build_graph(trace, layout, spans, warned)
    if not graph.works:
        return found

    stalls = find_stalls(graph, lines)
    if not lines:
        _weigh_by_file(trace, layout, observed, steps, stalls)
    weights = {stall.number: stall.weight for stall in stalls if stall.weight is not None}
    replay = Replay(graph, weights, None if cut else step_ms, timed)
    syncs = [sync for stall in stalls for sync in stall.syncs.values()]
    found.seen = {key_of(sync.location) for sync in syncs if sync.location}
    found.seen_backward = any(sync.node for sync in syncs)

    # While the host gains on the device, or falls behind it, the two clocks give different steps.
    traced = (float(observed.step_ms[steps].mean()), float(observed.host_ms[steps].sum(axis=1).mean()))
    as_traced_ms = replay.as_traced_ms()
    off = min(abs(as_traced_ms / max(ms, 1e-9) - 1) for ms in traced)
    error = off if replay.error is None else abs(replay.error)
    measure_waits(stalls, graph, replay.moments(), as_traced=error > _USELESS or not graph.looped)
    if error > _ROUGH:
        verdict = "no saving is given" if error > _USELESS or cut else "savings are rough"
        against = f"measured step of {duration(step_ms)}" if step_ms else "traced step"
        found.caveats.append(f"The replay is {percent(error)} off the {against}, so {verdict}.")
    if error > _USELESS or cut:
        real = [stall for stall in stalls if stall.drains and not stall.first_use]
        found.findings = [describe(stall.ranked, None, None, []) for stall in real if not stall.ranked[0].library]
        for library, its_own in by_library(real).items():
            found.findings.append(describe_library(library, [each for stall in its_own for each in stall.ranked], None))
        found.calls = explain_calls(trace, layout, graph, observed.start_up, None)
        return found

    basis: Basis = "rough" if error > _ROUGH or not graph.looped else "replay"
    true_ms = max(step_ms or replay.step_ms(), 1e-9)
    replayed = find_replayed(replay, stalls, fetching, lines, basis, warn_share * (true_ms + fetching.burst_ms))
    busy = min(replay.device_ms / (fetching.step_ms if lines else true_ms + fetching.burst_ms), 1.0)
    found.busy, found.replay = busy if graph.looped else None, replay
    found.calls = explain_calls(trace, layout, graph, observed.start_up, found.busy)
    found.saved_ms, found.still_exposed = replayed.saved_ms, replayed.still_exposed
    found.findings = replayed.findings
    if graph.looped and abs(replay.times.fetch_change_ms) < _ROUGH * true_ms:  # else the window's steps were other ones
        found.findings += find_observer(min(traced), true_ms, found.calls, measured=bool(step_ms))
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
