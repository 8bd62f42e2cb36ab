"""Cuts a trace into steps and parts, and ties device work to the calls that launched it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lit_stallwatch._model.spans import merge_spans
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._model.trace import CALL_ROLES, CORRECTS_LAST_MARK, DEVICE_ROLES, HOST_ROLES, Role, Trace

_MIN_LAST_STEP_SHARE = 0.1  # of a usual step's events
_MIN_REPEATS = 3  # of a span, for it to be taken for the steps


@dataclass(frozen=True, slots=True)
class Layout:
    """The steps and parts of a trace, and the call that launched each piece of its device work."""

    start: Array  # when each step starts on the host
    end: Array
    source: Literal["marked", "inferred", "whole"]  # how the steps were found; "whole" takes the trace as one step
    lanes: list[int]  # the loop's thread, then autograd's. They take turns, so they form one timeline.
    part_start: Array  # the host is in `part[i]` from `part_start[i]` until `part_start[i + 1]`
    part: Array
    work: Array  # the trace's rows of device work
    launch: Array  # for each of those, the row of the call that launched it, or -1
    main_stream: int | None

    def part_at(self, times: Array) -> Array:
        return np.asarray(self.part[np.maximum(np.searchsorted(self.part_start, times, side="right") - 1, 0)])

    def step_at(self, times: Array) -> Array:
        """Returns the step that contains each time, or -1 for a time outside all steps."""
        step = np.searchsorted(self.start, times, side="right") - 1
        return np.where((step >= 0) & (times < self.end[step]), step, -1)


def step_numbers(trace: Trace, layout: Layout) -> Array:
    """Returns the numbers that the profiler gave the steps, or else counts them from 0."""
    rows = trace.rows(Role.STEP)
    by_start = {
        start: trace.labels[label].number for start, label in zip(trace.start[rows], trace.label[rows], strict=True)
    }
    numbers = [by_start.get(start) for start in layout.start]
    return np.arange(len(numbers)) if layout.source != "marked" or None in numbers else np.array(numbers)


def lay_out(trace: Trace) -> Layout:
    work, calls = trace.rows(*DEVICE_ROLES), trace.rows(*CALL_ROLES)
    main = _main_lane(trace, calls)
    lanes = [main, *(set(trace.lane[trace.rows(Role.BACKWARD)].tolist()) - {main})]
    start, end, source = _steps(trace, main)
    launch = _launches(trace, work, calls)
    marks = trace.rows(Role.PART_MARK)
    if len(marks):
        numbers = np.r_[Part.OTHER, np.array([label.number or 0 for label in trace.labels])[trace.label[marks]]]
        following: Array = np.r_[numbers[1:], 0]
        amended = np.where(following >= CORRECTS_LAST_MARK, following, numbers)
        part_start, part = np.r_[0.0, trace.start[marks]], np.minimum(amended % CORRECTS_LAST_MARK, Part.OTHER)
    else:
        part_start, part = _infer_parts(trace, main, start, work, launch)
    return Layout(start, end, source, lanes, part_start, part, work, launch, _main_stream(trace, work))


def _main_stream(trace: Trace, work: Array) -> int | None:
    """Returns the stream with the most kinds of kernel. A library's own streams can be busier, but run few kinds."""
    kernels = work[trace.role[work] == Role.KERNEL]
    rows = kernels if len(kernels) else work
    kinds = np.unique(trace.lane[rows].astype(np.int64) * len(trace.labels) + trace.label[rows])
    return int(np.bincount(kinds // len(trace.labels)).argmax()) if len(rows) else None


def _main_lane(trace: Trace, calls: Array) -> int:
    """Returns the thread that runs the training loop."""
    marks = trace.rows(Role.STEP, Role.OPTIMIZER)
    steps = marks[trace.role[marks] == Role.STEP]
    others = trace.rows(Role.OP) if not len(calls) else calls[trace.role[calls] != Role.CALL]
    forward = others[~np.isin(trace.lane[others], trace.lane[trace.rows(Role.BACKWARD)])]
    rows = next((rows for rows in (steps, marks, forward, others) if len(rows)), np.zeros(1, int))
    return int(np.bincount(trace.lane[rows]).argmax())


def _spans(trace: Trace, lane: int, first: Role, last: Role | None = None) -> tuple[Array, Array]:
    rows = trace.rows(first, last)
    rows = rows[trace.lane[rows] == lane]
    return merge_spans(trace.start[rows], trace.end[rows])


def _steps(trace: Trace, main: int) -> tuple[Array, Array, Literal["marked", "inferred", "whole"]]:
    """Returns the start and end of each step, and how they were found."""
    rows = trace.rows(Role.STEP)
    rows = rows[(trace.lane[rows] == main) & (trace.end[rows] > trace.start[rows])]
    if len(rows):
        start, end = trace.start[rows], trace.end[rows]
        end = np.minimum(end, np.r_[start[1:], np.inf])
        # Leaving a profiler opens one more step, with nothing in it but a stray event or two.
        host = trace.start[trace.rows(*HOST_ROLES)]
        event_counts = np.searchsorted(host, end) - np.searchsorted(host, start)
        keep = end > start
        keep[-1] = len(rows) == 1 or event_counts[-1] > max(2, _MIN_LAST_STEP_SHARE * np.median(event_counts[:-1]))
        if keep.any():
            return start[keep], end[keep], "marked"
    for cuts in (_spans(trace, main, Role.FETCH, Role.WORKER_FETCH)[0], _spans(trace, main, Role.OPTIMIZER)[1]):
        if len(cuts) >= _MIN_REPEATS:
            return cuts[:-1], cuts[1:], "inferred"
    # Python frames reach back to before the profiler started.
    host = trace.rows(*HOST_ROLES)
    host = host[~np.isin(trace.role[host], (Role.PYTHON, Role.MODULE))]
    host = host if len(host) else np.arange(len(trace.role))
    first, last = trace.start[host].min(), trace.end[host].max()
    repeated = _repeated_range(trace, main, last - first)
    return (*repeated, "inferred") if repeated else (np.array([first]), np.array([last + 1e-3]), "whole")


def _repeated_range(trace: Trace, main: int, span: float) -> tuple[Array, Array] | None:
    """Returns the spans of a range, such as one per request, that repeats and fills over half of the trace."""
    rows = trace.rows(Role.ANNOTATION)
    rows = rows[(trace.lane[rows] == main) & (trace.end[rows] > trace.start[rows])]
    if not len(rows):
        return None
    covered = np.bincount(trace.label[rows], (trace.end - trace.start)[rows])
    covered[np.bincount(trace.label[rows]) < _MIN_REPEATS] = 0
    rows = rows[trace.label[rows] == covered.argmax()]
    return merge_spans(trace.start[rows], trace.end[rows]) if covered.max() > span / 2 else None


def _launches(trace: Trace, work: Array, calls: Array) -> Array:
    """Returns, for each piece of work, the row of the call with the same correlation id, or -1."""
    calls = calls[trace.link[calls] >= 0]
    if not len(calls):
        return np.full(len(work), -1)
    calls = calls[np.argsort(trace.link[calls], kind="stable")]
    nearest = calls[np.minimum(np.searchsorted(trace.link[calls], trace.link[work]), len(calls) - 1)]
    return np.where(trace.link[nearest] == trace.link[work], nearest, -1)


def backward_spans(trace: Trace, main: int) -> tuple[Array, Array]:
    """Returns the start and end of each backward pass: a run of nodes with no forward operation between them."""
    rows = trace.rows(Role.BACKWARD)
    start, end = merge_spans(trace.start[rows], trace.end[rows])
    if not len(start):
        return start, end
    ops = trace.rows(Role.OP)
    ops = trace.start[ops[trace.lane[ops] == main]]
    starts_new_pass = np.searchsorted(ops, start[1:]) > np.searchsorted(ops, end[:-1])
    return start[np.r_[True, starts_new_pass]], end[np.r_[starts_new_pass, True]]


def _named_spans(trace: Trace, main: int, part: Part) -> tuple[Array, Array]:
    """Returns the ranges that the user has named for a part."""
    named = np.isin(trace.label, [at for at, label in enumerate(trace.labels) if label.part == part])
    rows = np.flatnonzero(named & (trace.lane == main) & (trace.role == Role.ANNOTATION))
    return merge_spans(trace.start[rows], trace.end[rows])


def _infer_parts(trace: Trace, main: int, steps: Array, work: Array, launch: Array) -> tuple[Array, Array]:
    """Returns when each part of a step begins, and which part it is, for a trace that has none of our marks."""
    if not len(trace.rows(Role.OP)):
        return np.zeros(1), np.array([Part.OTHER])
    # A GPU's backward pass runs on a thread of its own, which a trace may lack. Then only the user's ranges show it.
    nodes = [trace.labels[label].name for label in np.unique(trace.label[trace.rows(Role.BACKWARD)])]
    has_nodes = any(not name.endswith("AccumulateGrad") for name in nodes)
    back_start, back_end = backward_spans(trace, main) if has_nodes else _named_spans(trace, main, Part.BACKWARD)
    fetches = _spans(trace, main, Role.FETCH, Role.WORKER_FETCH)
    spans = [(span_start, span_end, Part.DATA_WAIT) for span_start, span_end in zip(*fetches, strict=True)]
    spans += [(span_start, span_end, Part.BACKWARD) for span_start, span_end in zip(back_start, back_end, strict=True)]
    for span_start, span_end in zip(*_spans(trace, main, Role.OPTIMIZER), strict=True):
        # Lightning runs forward and backward inside the optimizer's range, as a closure.
        inside = back_end[(back_end > span_start) & (back_end <= span_end)]
        spans.append((inside.max(initial=span_start), span_end, Part.OPTIMIZER))
    # The transfer runs from a fetch to the last upload before the next kernel.
    launched, role = launch[launch >= 0], trace.role[work[launch >= 0]]
    kernels = np.sort(trace.start[launched[role == Role.KERNEL]])
    uploads = np.sort(trace.start[launched[np.isin(role, (Role.UPLOAD, Role.PAGEABLE_UPLOAD))]])
    waits = trace.rows(Role.COPY, Role.STREAM_SYNC)
    for fetched in fetches[1] if len(fetches[1]) else steps:
        limit = kernels[at] if (at := np.searchsorted(kernels, fetched)) < len(kernels) else fetched
        if np.searchsorted(uploads, limit) > np.searchsorted(uploads, fetched):
            last = waits[max(np.searchsorted(trace.start[waits], limit) - 1, 0)] if len(waits) else None
            if last is not None and trace.end[last] > fetched:
                spans.append((fetched, min(trace.end[last], limit), Part.TRANSFER))

    # Time between those spans counts as forward if a backward pass comes next, or if the job doesn't train.
    trains = bool(nodes or len(back_start) or len(trace.rows(Role.OPTIMIZER)))
    named = list(zip(*_named_spans(trace, main, Part.FORWARD), strict=True)) if trains and not has_nodes else []
    spans += [(span_start, span_end, Part.FORWARD) for span_start, span_end in named]
    spans.sort()
    cuts: list[tuple[float, Part]] = []
    reached = 0.0
    for span_start, span_end, part in spans:
        if span_end > reached:
            forward = (part == Part.BACKWARD and not named) or not trains
            cuts += [(reached, Part.FORWARD if forward else Part.OTHER), (max(span_start, reached), part)]
            reached = span_end
    cuts.append((reached, Part.OTHER if trains else Part.FORWARD))
    return np.array([time for time, _ in cuts]), np.array([part for _, part in cuts])
