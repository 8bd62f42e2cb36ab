"""The analysis of one trace, which a live window and someone's file both go through."""

from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._model.report import Basis, Call, Finding
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._model.trace import SYNC_ROLES, Role, Trace
from lit_stallwatch._replay.build import build_graph
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._replay.observed import Observed
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._rules.calls import explain_calls, find_observer
from lit_stallwatch._rules.counts import Key, key_of
from lit_stallwatch._rules.data import Fetching
from lit_stallwatch._rules.replayed import find_replayed
from lit_stallwatch._rules.stalls import Lines, Stall, find_stalls, measure_waits
from lit_stallwatch._rules.syncs import describe
from lit_stallwatch._words import duration, percent

_MAX_STEPS, _MAX_EVENTS = 8, 60_000
_MAX_STEP_EVENTS = 400_000
_ROUGH, _USELESS = 0.05, 0.3  # errors of the unedited replay


@dataclass(slots=True)
class Studied:
    findings: list[Finding] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    seen: set[Key] = field(default_factory=set)  # the sites that it has dealt with
    seen_backward: bool = False
    replay: Replay | None = None  # where it can be trusted
    saved_ms: float = 0.0
    still_exposed: Array = field(default_factory=lambda: np.ones(len(Part)))
    busy: float | None = None


def sample_steps(trace: Trace, layout: Layout, first: int, end: int, cycle: int = _MAX_STEPS) -> list[int]:
    """Some steps in a row from `first` up to `end`, around the one that waits most often."""
    events = np.searchsorted(trace.start, layout.end[end - 1]) - np.searchsorted(trace.start, layout.start[first])
    count = int(np.clip(_MAX_EVENTS * (end - first) // max(events, 1), 1, _MAX_STEPS))
    count = min(max(count, cycle if cycle > _MAX_STEPS else 1), end - first)
    step = layout.step_at(trace.start[np.isin(trace.role, (*SYNC_ROLES, Role.BLOCKING_COPY, Role.FREE))])
    waits = np.bincount(step[step >= 0], minlength=end)[first:end]
    centre = int(waits.argmax()) if waits.max() > np.median(waits) else (end - first) // 2
    start = first + int(np.clip(centre - count // 2, 0, end - first - count))
    return list(range(start, start + count))


def study(
    trace: Trace,
    layout: Layout,
    observed: Observed,
    steps: list[int],
    fetching: Fetching,
    *,
    step_ms: float | None,
    host_ms: Array | None = None,
    lines: Lines | None = None,
) -> Studied:
    """`step_ms` and `host_ms` are of steps with no profiler."""
    found = Studied()
    if observed.fault:
        found.caveats.append(f"The trace is unsound ({observed.fault}), so its gaps were not read as idle time.")
    if observed.fault or not len(layout.work) or not (layout.launch >= 0).any():
        return found
    spans = [(float(layout.start[step]), float(layout.end[step])) for step in steps]
    if (last := np.searchsorted(trace.start, spans[0][0]) + _MAX_STEP_EVENTS) < np.searchsorted(
        trace.start, spans[0][1]
    ):
        found.caveats.append(
            f"Only the first {_MAX_STEP_EVENTS:,} events of a step were replayed: savings are too low."
        )
        spans, step_ms, host_ms = [(spans[0][0], float(trace.start[last]))], None, None
    known = lines.locations if lines else []
    warned = frozenset(number for number, each in enumerate(known) if not each.op and not each.deferred)
    graph = build_graph(trace, layout, spans, warned)
    if not graph.works:
        return found
    stalls = find_stalls(graph, lines)
    weights = {stall.number: stall.weight for stall in stalls if stall.weight is not None}
    if not lines:
        weights |= _rates_in_file(trace, layout, observed, steps, stalls)
    replay = Replay(graph, weights, step_ms, host_ms, calm=lines is not None)
    measure_waits(stalls, graph, replay.moments())
    for cause in (cause for stall in stalls for cause in stall.causes.values()):
        found.seen |= {key_of(cause.location)} if cause.location else set()
        found.seen_backward |= bool(cause.node)

    error = abs(replay.error or 0)
    if error > _ROUGH:
        verdict = "no saving is given" if error > _USELESS else "savings are rough"
        found.caveats.append(
            f"The replay is {percent(error)} off the measured step of {duration(step_ms or 0)}, so {verdict}."
        )
    if error > _USELESS:
        found.findings = [
            describe(stall.ranked, None, None, []) for stall in stalls if stall.drains and not stall.first_use
        ]
    else:
        basis: Basis = "rough" if error > _ROUGH or not graph.looped else "replay"
        replayed = find_replayed(replay, stalls, fetching, lines, basis)
        found.findings, found.saved_ms, found.still_exposed = (
            replayed.findings,
            replayed.saved_ms,
            replayed.still_exposed,
        )
        found.replay = replay
    true_ms = step_ms or replay.step_ms()
    found.busy = min(replay.device_ms / (fetching.step_ms if lines else true_ms), 1.0) if true_ms else None
    found.calls = explain_calls(trace, layout, graph, observed.start_up, found.busy)
    if true_ms:
        traced_ms = sum(end - start for start, end in spans) / len(spans) / 1e3
        found.findings += find_observer(
            min(traced_ms, float(observed.step_ms[steps].mean())), true_ms, found.calls, measured=bool(step_ms)
        )
    return found


def _rates_in_file(
    trace: Trace, layout: Layout, observed: Observed, steps: list[int], stalls: list[Stall]
) -> dict[int, float]:
    """The sample was taken around a step with extra syncs. Such steps may be rarer in the whole file."""
    step = layout.step_at(trace.start[np.isin(trace.role, (*SYNC_ROLES, Role.BLOCKING_COPY, Role.FREE))])
    waits = np.bincount(step[step >= 0], minlength=len(layout.start))
    extra = waits > np.median(waits[observed.start_up :])
    if not extra[steps].any() or len(steps) == len(waits) - observed.start_up:
        return {}
    weight = float(extra[observed.start_up :].mean() / extra[steps].mean())
    rare = [stall for stall in stalls if stall.weight is None and all(extra[steps[at]] for at in stall.steps)]
    for stall in rare:
        stall.weight = weight
        for cause in stall.causes.values():
            cause.per_step = (cause.per_step or 0) * weight
    return {stall.number: weight for stall in rare}
