"""What a trace shows as it stands, before any replay."""

from dataclasses import dataclass

import numpy as np

from lit_stallwatch._model.spans import covered_until, merge_spans
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._statistics import start_up_steps

_MAX_CLOCK_SKEW_US = 100.0  # the device's clock is matched to the host's only roughly


@dataclass(frozen=True, slots=True)
class TracedTimes:
    """The times of each step, in milliseconds."""

    device_ms: Array  # by part, on the device's clock
    host_ms: Array  # by part
    busy_ms: Array | None
    communication_ms: Array | None  # by part: collectives with no other work beside them
    waiting_ms: Array | None  # the same time, by the parts of `device_ms` that hold it
    start_up: int  # how many leading steps are not steady
    fault: str | None  # why the device's gaps can't be read as idle time

    @property
    def step_ms(self) -> Array:
        return np.asarray(self.device_ms.sum(axis=1))


def observe(trace: Trace, layout: Layout) -> TracedTimes:
    fault = _fault(trace, layout)
    cuts = np.unique(np.r_[layout.start, layout.end, layout.part_start])
    step, part = layout.step_at(cuts[:-1]), layout.part_at(cuts[:-1])
    clock = cuts if fault else _device_clock(trace, layout, cuts)

    def by_part(times: Array) -> Array:
        table = np.zeros((len(layout.start), len(Part)))
        np.add.at(table, (step[step >= 0], part[step >= 0]), np.diff(times)[step >= 0] / 1e3)
        return table

    def covered(rows: Array, times: Array) -> Array:
        return by_part(covered_until(trace.start[rows], trace.end[rows], times))

    busy = covered(layout.work, clock) if len(layout.work) and not fault else None
    collective = trace.role[layout.work] == Role.COLLECTIVE
    communication = waiting = None
    if busy is not None and collective.any():
        waiting = busy - covered(layout.work[~collective], clock)
        # Each counts in the part that launched it: the main stream's wait shows only at its next kernel.
        launched_in = np.where(layout.launch >= 0, layout.part_at(trace.start[layout.launch]), Part.OTHER)
        up_to = [layout.work[~collective | (launched_in < part)] for part in range(len(Part) + 1)]
        communication = np.diff([covered(rows, clock).sum(axis=1) for rows in up_to], axis=0).T
    elif (busy is not None or not len(layout.work)) and len(on_host := trace.rows(Role.HOST_COLLECTIVE)):
        computing = np.union1d(_computing_operators(trace, layout), trace.rows(Role.KERNEL))
        communication = waiting = covered(np.union1d(computing, on_host), clock) - covered(computing, clock)
    device_ms, busy = by_part(clock), None if busy is None else busy.sum(axis=1)
    start_up = start_up_steps(device_ms, np.ones(len(device_ms), bool))
    return TracedTimes(device_ms, by_part(cuts), busy, communication, waiting, start_up, fault)


def _computing_operators(trace: Trace, layout: Layout) -> Array:
    """The loop's operators, but for those that start a collective or wait for one."""
    ops = trace.rows(Role.OP)
    ops = ops[np.isin(trace.lane[ops], layout.lanes)]
    labels = [at for at, label in enumerate(trace.labels) if "c10d" in label.name]
    calls = trace.start[ops[np.isin(trace.label[ops], labels)]]
    return np.asarray(ops[np.searchsorted(calls, trace.start[ops]) == np.searchsorted(calls, trace.end[ops])])


def device_totals(trace: Trace, layout: Layout) -> tuple[float | None, float | None]:
    """The device's busy time and span over the whole file, in milliseconds."""
    if not len(layout.work):
        return None, None
    start, end = merge_spans(trace.start[layout.work], trace.end[layout.work])
    return float((end - start).sum() / 1e3), float((end[-1] - start[0]) / 1e3)


def _device_clock(trace: Trace, layout: Layout, times: Array) -> Array:
    """When an event that the host recorded at each time would have completed on the main stream."""
    mine = trace.lane[layout.work] == layout.main_stream
    if not mine.any():
        return times
    work, launch = layout.work[mine], layout.launch[mine]
    # A stream keeps its order, so work with no launch in the trace was queued no later than the work after it.
    queued = np.where(launch >= 0, trace.start[launch], trace.start[work])
    first = np.argmax(launch >= 0) if (launch >= 0).any() else 0
    queued[:first] = -np.inf
    queued = np.minimum.accumulate(queued[::-1])[::-1]
    done = np.r_[-np.inf, np.maximum.accumulate(trace.end[work])]
    return np.asarray(np.maximum(times, done[np.searchsorted(queued, times)]))


def _fault(trace: Trace, layout: Layout) -> str | None:
    launches = trace.rows(Role.LAUNCH)
    launches = launches[layout.step_at(trace.start[launches]) >= 0]
    # The profiler writes all the operators first, so a cut leaves whole steps that seem to launch nothing.
    if trace.is_cut_short and len(launches) and layout.step_at(trace.start[launches]).max() < len(layout.start) - 1:
        return "the cut has taken the launches of its last steps"
    missing = int((~np.isin(launches, layout.launch)).sum())
    if missing > max(2, 0.1 * len(launches)) or (missing and not len(layout.work)):
        return f"{missing} of its {len(launches)} launches have no kernel"
    known = layout.launch >= 0
    early = trace.start[layout.work[known]] < trace.start[layout.launch[known]] - _MAX_CLOCK_SKEW_US
    if early.sum() > 0.02 * len(early):
        return f"{int(early.sum())} of its kernels start before their launch"
    return None
