"""What the runtime calls at the top of a profile mean."""

from collections import Counter, defaultdict

import numpy as np

from lit_stallwatch._model.report import Call
from lit_stallwatch._model.spans import covered_until, merge_spans
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import ALLOCATOR_ROLES, BACKLOG_US, CALL_ROLES, SLOW_CALL_US, SYNC_ROLES, Role, Trace
from lit_stallwatch._replay.graph import Graph
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._words import percent

_MIN_LISTED_SHARE, _MAX_LISTED_CALLS = 0.01, 6
_FIRST_USE_US = 5000.0  # a launch that takes this long is loading its kernel, as no queue is that slow
_FIRST_USE = {
    "loading kernels at their first launch": (Role.LAUNCH, Role.CALL, Role.KERNEL_LOADING),
    "allocating GPU memory": (Role.MALLOC,),
    "setting up libraries (cudaFree)": (Role.FREE,),
    "allocating pinned memory": (Role.HOST_ALLOC,),
}
_BOOKKEEPING = (
    "Bookkeeping that takes next to no time by itself. What shows here is the profiler's cost for recording it."
)


def explain_calls(
    trace: Trace, layout: Layout, graph: Graph, start_up: int, busy: float | None
) -> tuple[list[Call], list[Call]]:
    """The calls that take the most host time, and those of them that take it only while they are being recorded."""
    calls = trace.rows(*CALL_ROLES)
    step = layout.step_at(trace.start[calls])
    calls, step = calls[step >= 0], step[step >= 0]
    took = np.bincount(trace.label[calls], trace.end[calls] - trace.start[calls])
    ops: dict[str, Counter[str]] = defaultdict(Counter)
    for action in graph.actions:
        if action.call and action.context and (op := action.context.op or action.context.node):
            ops[action.call][op] += 1
    steps, found, bookkeeping = len(layout.start), [], []
    for label in np.argsort(-took)[:_MAX_LISTED_CALLS].tolist():
        if took[label] >= _MIN_LISTED_SHARE * (layout.end - layout.start).sum():
            mine, name = trace.label[calls] == label, trace.labels[label].name
            meaning = _meaning(trace, layout, calls[mine], step[mine], start_up, busy)
            behind = [op for op, _ in ops[name].most_common(3)]
            per_step, ms = int(mine.sum()) / steps, float(took[label]) / steps / 1e3
            found.append(Call(name, per_step, ms, behind, meaning or _BOOKKEEPING))
            bookkeeping += [] if meaning else found[-1:]
    return found, bookkeeping


def _meaning(trace: Trace, layout: Layout, rows: Array, step: Array, start_up: int, busy: float | None) -> str | None:
    role, took = Role(trace.role[rows[0]]), trace.end[rows] - trace.start[rows]
    early = took[step < start_up].sum() > took.sum() / 2
    if role in (Role.LAUNCH, Role.GRAPH_LAUNCH):
        return _launch_meaning(trace, layout, rows, took, early)
    if role in (*SYNC_ROLES, Role.COPY, Role.BLOCKING_COPY):
        copies = "Copies; to or from memory that isn't pinned it first waits for the GPU"
        what = "Waits for the GPU" if role in SYNC_ROLES else copies
        if busy is None:
            return f"{what}. The time belongs to the work that was queued before it."
        return (
            f"{what}. The time belongs to the work queued before it: the GPU is {percent(busy)} busy, so waiting less "
            f"can gain at most {percent(1 - busy)}."
        )
    if role in ALLOCATOR_ROLES:
        what = {
            Role.MALLOC: "Gets GPU memory from the driver, when PyTorch's cache has no block that fits",
            Role.FREE: "Hands GPU memory back and waits for the GPU, after empty_cache() or when memory runs short",
            Role.HOST_ALLOC: "Gets pinned host memory, for pin_memory() or a non_blocking copy to the host",
        }.get(role, "Hands pinned host memory back, and waits for the GPU")
        recurring = len(set(step[step >= start_up].tolist())) > max(1, (len(layout.start) - start_up) / 2)
        if recurring:
            return f"{what}. It goes on in steady state, so it is a real cost."
        return f"{what}. It doesn't recur from step to step here: it is a cost of start-up, and needs no fix."
    if took.mean() < SLOW_CALL_US / 8:
        return None  # it is bookkeeping
    if early:
        return "Loads kernels or sets the driver up on first use: a cost of start-up."
    return "A call into the driver that queues no work."


def _launch_meaning(trace: Trace, layout: Layout, rows: Array, took: Array, early: bool) -> str:
    started = np.full(len(trace.start), np.nan)
    started[layout.launch[layout.launch >= 0]] = trace.start[layout.work[layout.launch >= 0]]
    # Work was waiting only if the GPU ran something between a launch and its kernel: a gap may be a skewed clock.
    busy = covered_until(
        trace.start[layout.work], trace.end[layout.work], np.r_[np.nan_to_num(started[rows]), trace.end[rows]]
    )
    behind = busy[: len(rows)] - busy[len(rows) :] > BACKLOG_US
    if took[behind & (took > SLOW_CALL_US)].sum() > took.sum() / 2 and not early:
        return (
            "Queues work for the GPU. It is slow here because the queue is full: the host is far "
            "ahead of the GPU, which is healthy."
        )
    if early or took[took > _FIRST_USE_US].sum() > took.sum() / 2:
        return (
            "Queues work for the GPU. Most of this time is the first use of each kernel, when it is "
            "loaded: a cost of start-up."
        )
    if behind.mean() > 0.5:
        return "Queues work for the GPU. The GPU has work waiting meanwhile, so this time is hidden and costs nothing."
    return (
        "Queues work for the GPU. The GPU is mostly waiting for these, so fewer and larger kernels "
        "would make the step faster."
    )


def first_use_costs(trace: Trace, until: float) -> dict[str, float]:
    """Milliseconds in slow runtime calls before that time, by what they were for."""
    took = trace.end - trace.start
    slow = (trace.start < until) & (took > BACKLOG_US)
    costs = {}
    for what, roles in _FIRST_USE.items():
        rows = slow & np.isin(trace.role, roles)
        start, end = merge_spans(trace.start[rows], trace.end[rows])
        costs[what] = float((end - start).sum()) / 1e3
    return {what: ms for what, ms in sorted(costs.items(), key=lambda cost: -cost[1]) if ms >= 1}
