"""The evidence in one trace file from anyone's profiler run."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.compute import Compute, read_compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.fetch_times import FetchTimes, measure_fetches
from lit_stallwatch._evidence.figures import breakdown_of, figures_of, with_communication
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.runtime_calls import first_use_costs
from lit_stallwatch._evidence.syncs import SyncFixes
from lit_stallwatch._evidence.throughput import with_utilization
from lit_stallwatch._evidence.trace_analysis import MAX_STEP_EVENTS, TraceAnalysis, analyse_steps, sample_steps
from lit_stallwatch._evidence.work import can_count, count
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.report import TRACE_LOOP, Loop
from lit_stallwatch._model.steps import DEVICE, NUMBER, PART_KEYS, RETRIES, WIDTH, Part, StepTable
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.host import DEFAULT_EVENT_US
from lit_stallwatch._replay.layout import Layout, step_numbers
from lit_stallwatch._replay.replay import UnprofiledTimes
from lit_stallwatch._replay.traced_times import TracedTimes, observe

_MAX_CPU_FLOPS_PER_US = 10e6  # well above what the largest CPUs keep up
_MAX_COUNTED_PRODUCTS = 1000


def evidence_in(trace: Trace, layout: Layout, step_ms: float | None, fixes: SyncFixes) -> Evidence:
    """`step_ms` is the step time with no profiler, if the user has given it."""
    observed, on_gpu, whole = observe(trace, layout), bool(len(layout.work)), layout.source == "whole"
    values = np.zeros((len(layout.start), WIDTH))
    values[:, DEVICE:RETRIES] = np.hstack([observed.device_ms, observed.host_ms])
    values[:, NUMBER] = step_numbers(trace, layout) + 1
    unseen = tuple(PART_KEYS[part] for part in np.flatnonzero(~observed.host_ms.any(axis=0)))
    on_cpu = not (on_gpu or observed.fault) and _is_of_a_cpu_job(trace, layout)
    entry = LoopEntry(TRACE_LOOP, "", "cpu" if on_cpu else "", on_gpu, unmarked=unseen)
    loop = LoopTimes(StepTable(values, ()), 0, entry, from_first_step=False)

    fetch_ms, bursts = loop.host[loop.steady, Part.DATA_WAIT], loop.bursts[loop.steady]
    fetches = measure_fetches(loop, fetch_ms.min(keepdims=True), has_workers=bool(len(trace.rows(Role.WORKER_FETCH))))
    # Bursts are counted over the whole file, so the replay has none, whichever steps it takes.
    is_fetch = np.arange(len(Part)) == Part.DATA_WAIT
    timed = UnprofiledTimes(np.where(is_fetch, fetch_ms[~bursts].mean(), np.nan)) if bursts.any() else None
    calm_step_ms = step_ms and max(step_ms - fetches.burst_ms, step_ms / 100)
    steps = [step for step in sample_steps(trace, layout, loop.start_up) if loop.steady[step]]
    steps = steps or np.flatnonzero(loop.steady)[:1].tolist()
    traced = analyse_steps(trace, layout, observed, steps, fetches, fixes, step_ms=calm_step_ms, timed=timed)

    # A replayed saving is a share of the step as it runs with no profiler.
    true_ms = loop.step_ms if whole or not traced.replay else step_ms or traced.replay.step_ms() + fetches.burst_ms
    is_short = np.ptp(np.searchsorted(trace.start, [layout.start[steps[0]], layout.end[steps[-1]]])) <= MAX_STEP_EVENTS
    has_compute = (on_gpu or on_cpu) and is_short and not observed.fault
    compute = read_compute(trace, layout, steps) if has_compute else Compute()
    figures = _figures(loop, observed, traced, compute, fetches, step_ms)
    return Evidence(
        times=loop,
        fetches=fetches,
        traced=traced,
        figures=replace(figures, latency_ms=None) if whole else with_utilization(figures, compute),
        min_saving=MIN_SAVING,
        run_share_per_ms=true_ms and 1 / true_ms,
        loop_share_per_ms=true_ms and 1 / true_ms,
        caveats=list(_caveats(trace, layout, traced, step_ms)),
        sound=not observed.fault,
        complete=bool(traced.replay) or not on_gpu,
        compute=compute,
        communication_ms=None if observed.communication_ms is None else loop.mean(observed.communication_ms),
        first_use_ms=first_use_costs(trace, np.inf if whole else layout.start[loop.start_up]),
    )


def _is_of_a_cpu_job(trace: Trace, layout: Layout) -> bool:
    """A trace with no GPU work may still be of a GPU job, whose operators then show only the time to launch them."""
    ops = trace.rows(Role.OP)
    if trace.device or not len(ops) or len(layout.lanes) > 1 or any(label.needs_gpu for label in trace.labels):
        return False
    products = ops[np.isin(trace.label[ops], [at for at, label in enumerate(trace.labels) if can_count(label.name)])]
    works = ((count(trace.name(row), trace.inputs_of(row)), row) for row in products[:_MAX_COUNTED_PRODUCTS].tolist())
    return not any(
        work and work.flops > _MAX_CPU_FLOPS_PER_US * max(trace.end[row] - trace.start[row], 1) for work, row in works
    )


def _figures(
    loop: LoopTimes,
    observed: TracedTimes,
    traced: TraceAnalysis,
    compute: Compute,
    fetches: FetchTimes,
    step_ms: float | None,
) -> Loop:
    wait, parts = Part.DATA_WAIT, loop.mean(loop.measured)
    if step_ms and traced.replay:
        parts = traced.replay.parts_ms() + fetches.burst_ms * (np.arange(len(Part)) == wait)
    hidden_ms = max(fetches.host_ms - float(parts[wait]), 0.0)
    breakdown = breakdown_of(parts * (step_ms / parts.sum()) if step_ms and parts.sum() else parts, loop.entry.unmarked)
    busy, figures = traced.busy, figures_of(loop, traced, compute, [], [])
    host_times_only = figures.host_times_only or bool(observed.fault)
    if busy is None and observed.busy_ms is not None and loop.step_ms:
        busy = min(float(loop.mean(observed.busy_ms)) / loop.step_ms, 1.0)
    figures = replace(
        figures,
        step_ms=step_ms or loop.step_ms,
        hidden_data_wait_ms=None if breakdown[wait.key] is None or host_times_only else hidden_ms,
        breakdown_ms=breakdown,
        run_share=1.0,
        device_busy=busy,
        host_times_only=host_times_only,
    )
    return figures if observed.waiting_ms is None else with_communication(figures, loop.mean(observed.waiting_ms))


def _caveats(trace: Trace, layout: Layout, traced: TraceAnalysis, step_ms: float | None) -> Iterator[str]:
    if not len(layout.work):
        yield (
            "The trace has no GPU activity. If the job used a GPU, times are only those of launching its work and of "
            "waiting for it: record it with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]."
        )
    elif not (layout.launch >= 0).any():
        yield "The trace has no launches on the host, so nothing can be replayed. Record ProfilerActivity.CPU too."
    if layout.source == "whole":
        yield "The trace has no steps, so all of it counts as one. Call profiler.step() after each."
    if layout.source == "inferred":
        yield "The trace has no steps of its own: they were inferred from what repeats in it."
    if traced.replay and not step_ms:
        yield (
            f"Times are as traced. Savings allow {DEFAULT_EVENT_US:g} µs of profiler cost for each event, and can be "
            "several points off. Give --step-ms, the step time with no profiler, to calibrate them."
        )
    if step_ms and not traced.replay:
        yield "With no replay to calibrate, the given step time only scales the parts. Findings are as traced."
    if len({trace.lane_process[lane] for lane in np.unique(trace.lane[layout.work]).tolist()}) > 1:
        yield "The trace has work on several GPUs. The busy time is that in which any of them works."
    if any(stall.drains for stall in traced.stalls) or traced.groups.worth_fixing:
        yield (
            "This trace has no exact lines. Run the job with StallWatch or Watcher to get them; with_stack=True gives "
            "only the line at which the calling function is defined."
        )
