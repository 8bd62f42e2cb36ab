"""The results for one trace file from anyone's profiler run."""

from pathlib import Path

import numpy as np

from lit_stallwatch._analysis.small_findings import join_small
from lit_stallwatch._analysis.verdict import judged, priced, ranked
from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.loop_times import find_bursts, find_lone_pause, pause_caveat
from lit_stallwatch._evidence.runtime_calls import first_use_costs
from lit_stallwatch._evidence.series import series_of
from lit_stallwatch._evidence.window import Studied, sample_steps, study
from lit_stallwatch._findings.data_wait import FetchTimes, find_data_wait, hand_over_of, measure_fetching
from lit_stallwatch._findings.slowdown import find_warm_up, spread, standard_error
from lit_stallwatch._model.report import Finding, Loop, Results, Run, Window
from lit_stallwatch._model.steps import PART_KEYS, Array, Part
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.host import DEFAULT_EVENT_US
from lit_stallwatch._replay.layout import Layout, lay_out
from lit_stallwatch._replay.replay import UnprofiledTimes
from lit_stallwatch._replay.traced_times import TracedTimes, device_totals, observe
from lit_stallwatch._words import duration, encodable, listed

LOOP = "trace"
_NO_LINES = (
    "This trace has no exact lines. Run the job with StallWatch or Watcher to get them; with_stack=True gives "
    "only the line at which the calling function is defined."
)


def analyse_trace(trace: Trace, path: Path, step_ms: float | None) -> Results:
    layout = lay_out(trace)
    observed = observe(trace, layout)
    steady = np.arange(len(layout.start)) >= observed.start_up
    if (pause := find_lone_pause(observed.step_ms, steady)) is not None:
        steady[pause] = False
    traced_ms = float(observed.step_ms[steady].mean())
    on_gpu, whole = bool(len(layout.work)), layout.source == "whole"
    found, fetching = _study(trace, layout, observed, steady, step_ms)
    findings = found.findings + _find_first_use(trace, layout, observed)
    if not found.replay and not observed.fault:
        findings += (waits := find_data_wait(fetching))
        found.saved_ms = sum(finding.saved_ms or 0 for finding in waits)

    # A replayed saving is a share of the step as it runs with no profiler.
    true_ms = traced_ms if whole or not found.replay else step_ms or found.replay.step_ms() + fetching.burst_ms
    share_per_ms = 1 / true_ms if true_ms > 0 else 0.0
    known = found.replay is not None or not (on_gpu or observed.fault)
    saving = min(found.saved_ms * share_per_ms, 1.0) if known else None
    findings = [priced(finding, LOOP, share_per_ms, MIN_SAVING) for finding in findings]
    findings = ranked(join_small(findings, saving, MIN_SAVING))
    if pause is not None:
        found.caveats.append(pause_caveat(pause, LOOP, float(observed.step_ms[pause])))
    loop = _summarise(layout, observed, steady, found, fetching, step_ms, saving)
    blind = bool(observed.fault) or not len(trace.rows(Role.OP))
    return Results(
        run=Run(device=trace.device if on_gpu else None, world_size=trace.world_size),
        loops={LOOP: judged(loop, findings, on_gpu=on_gpu or blind or trace.device is not None)},
        windows=[
            Window(
                encodable(str(path)), trace.rank, None if whole else len(layout.start), *device_totals(trace, layout)
            )
        ],
        findings=findings,
        saving_if_all_fixed=saving,
        caveats=[*trace.caveats, *found.caveats, *_caveats(trace, layout, found, findings, step_ms)],
    )


def _study(
    trace: Trace, layout: Layout, observed: TracedTimes, steady: Array, step_ms: float | None
) -> tuple[Studied, FetchTimes]:
    fetch_ms = observed.host_ms[steady, Part.DATA_WAIT]
    bursts = find_bursts(fetch_ms, slice(None))
    fetching = measure_fetching(
        float(observed.step_ms[steady].mean()),
        observed.device_ms[steady, Part.DATA_WAIT],
        fetch_ms,
        bursts,
        has_workers=bool(len(trace.rows(Role.WORKER_FETCH))),
        on_gpu=bool(len(layout.work)),
        hand_over_ms=hand_over_of(fetch_ms.min(keepdims=True), None),
    )
    # Bursts are counted over the whole file, so the replay has none, whichever steps it takes.
    is_fetch = np.arange(len(Part)) == Part.DATA_WAIT
    timed = UnprofiledTimes(np.where(is_fetch, fetch_ms[~bursts].mean(), np.nan)) if bursts.any() else None
    calm_step_ms = step_ms and max(step_ms - fetching.burst_ms, step_ms / 100)
    steps = [step for step in sample_steps(trace, layout, observed.start_up) if steady[step]]
    steps = steps or np.flatnonzero(steady)[:1].tolist()
    return study(trace, layout, observed, steps, fetching, step_ms=calm_step_ms, timed=timed), fetching


def _summarise(
    layout: Layout,
    observed: TracedTimes,
    steady: Array,
    found: Studied,
    fetching: FetchTimes,
    step_ms: float | None,
    saving: float | None,
) -> Loop:
    wait = Part.DATA_WAIT
    totals, parts = observed.step_ms[steady], observed.device_ms[steady].mean(axis=0)
    if step_ms and found.replay:
        parts = found.replay.parts_ms() + fetching.burst_ms * (np.arange(len(Part)) == wait)
    hidden_ms = max(fetching.host_ms - float(parts[wait]), 0.0)
    parts = parts * (step_ms / parts.sum()) if step_ms and parts.sum() else parts
    shown_ms, traced_ms = step_ms or float(totals.mean()), float(totals.mean())
    seen = observed.host_ms.any(axis=0) | (parts > 0)
    busy = found.busy
    if busy is None and observed.busy_ms is not None and traced_ms:
        busy = min(float(observed.busy_ms[steady].mean()) / traced_ms, 1.0)
    communication = observed.communication_ms
    return Loop(
        steps=len(layout.start),
        step_ms=shown_ms,
        verdict="unknown",
        hidden_data_wait_ms=hidden_ms if seen[wait] and not observed.fault else None,
        breakdown_ms={key: float(parts[part]) if seen[part] else None for part, key in enumerate(PART_KEYS)},
        run_share=1.0,
        step_error_ms=standard_error(totals),
        latency_ms=None if layout.source == "whole" else spread(totals, float(observed.step_ms[0])),
        device_busy=busy,
        exposed_communication_ms=None if communication is None else float(communication[steady].mean()),
        fixed_step_ms=None if saving is None else shown_ms * (1 - saving),
        calls=found.calls,
        series=series_of(observed.device_ms, np.maximum(observed.host_ms - observed.device_ms, 0)[:, wait], [], []),
    )


def _find_first_use(trace: Trace, layout: Layout, observed: TracedTimes) -> list[Finding]:
    whole, totals = layout.source == "whole", observed.step_ms
    costs = first_use_costs(trace, np.inf if whole else layout.start[observed.start_up])
    causes = listed([f"{duration(ms)} {what}" for what, ms in costs.items()])
    if not whole:
        return find_warm_up(
            totals, observed.start_up, totals[observed.start_up :], causes and f", which includes {causes}"
        )
    if sum(costs.values()) < 0.05 * totals[0]:
        return []
    return [
        Finding(
            kind="warm_up",
            title="Much of this trace is first-use cost",
            message=f"It has {causes}, which a job pays once. That is not counted as a stall.",
            fix="Run a few steps before the profiler starts, with schedule(wait=..., warmup=...).",
        )
    ]


def _caveats(trace: Trace, layout: Layout, found: Studied, findings: list[Finding], step_ms: float | None) -> list[str]:
    several_gpus = len({trace.lane_process[lane] for lane in np.unique(trace.lane[layout.work]).tolist()}) > 1
    notes = {
        "The trace has no GPU activity, so syncs and idle time can't be seen. For a GPU job, record it with "
        "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA].": not len(layout.work),
        "The trace has no launches on the host, so nothing can be replayed. Record ProfilerActivity.CPU too.": len(
            layout.work
        )
        and not (layout.launch >= 0).any(),
        "The trace has no steps, so all of it counts as one. Call profiler.step() after each.": layout.source
        == "whole",
        "The trace has no steps of its own: they were inferred from what repeats in it.": layout.source == "inferred",
        f"Times are as traced. Savings allow {DEFAULT_EVENT_US:g} µs of profiler cost for each event, which differs "
        "between machines: where the host sets the pace they can be several points off. Give --step-ms, the step time "
        "with no profiler, to calibrate them.": found.replay and not step_ms,
        "With no replay to calibrate, the given step time only scales the parts. Findings are as traced.": step_ms
        and not found.replay,
        "The trace has work on several GPUs. The busy time is that in which any of them works.": several_gpus,
        _NO_LINES: any(finding.sites for finding in findings),
    }
    return [note for note, applies in notes.items() if applies]
