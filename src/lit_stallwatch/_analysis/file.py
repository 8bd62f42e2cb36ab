"""The results for one trace file from anyone's profiler run."""

from pathlib import Path

import numpy as np

from lit_stallwatch._analysis.series import series_of
from lit_stallwatch._analysis.window import Studied, sample_steps, study
from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._model.report import Finding, Loop, Results, Run, Window
from lit_stallwatch._model.steps import PART_KEYS, Part
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.host import DEFAULT_EVENT_US
from lit_stallwatch._replay.layout import Layout, lay_out
from lit_stallwatch._replay.observed import Observed, device_totals, observe
from lit_stallwatch._rules.calls import first_use_costs
from lit_stallwatch._rules.data import Fetching, find_data_wait
from lit_stallwatch._rules.drift import find_warm_up, spread
from lit_stallwatch._rules.verdict import judged, priced, ranked
from lit_stallwatch._words import duration, listed

LOOP = "trace"
_NO_LINES = (
    "This trace has no exact lines. Run the job with StallWatch or Watcher to get them; with_stack=True gives "
    "only the line at which the calling function is defined."
)


def analyse_trace(trace: Trace, path: Path, step_ms: float | None) -> Results:
    layout = lay_out(trace)
    observed = observe(trace, layout)
    steady = slice(observed.start_up, None)
    device_ms, host_ms = observed.device_ms[steady].mean(axis=0), observed.host_ms[steady].mean(axis=0)
    traced_ms, on_gpu = float(device_ms.sum()), bool(len(layout.work))
    has_workers = bool(len(trace.rows(Role.WORKER_FETCH))) or None
    wait = Part.DATA_WAIT
    fetching = Fetching(
        step_ms or traced_ms, float(host_ms[wait]), float(device_ms[wait]), has_workers=has_workers, on_gpu=on_gpu
    )
    steps = sample_steps(trace, layout, observed.start_up)
    found = study(trace, layout, observed, steps, fetching, step_ms=step_ms)

    findings = found.findings + _find_first_use(trace, layout, observed)
    if not found.replay and not observed.fault:
        findings += (waits := find_data_wait(fetching))
        found.saved_ms = sum(finding.saved_ms or 0 for finding in waits)
    whole = layout.source == "whole"
    # Savings are shares of the step as it runs with no profiler.
    true_ms = step_ms or (found.replay.step_ms() if found.replay else traced_ms)
    if whole and found.replay and not step_ms:
        true_ms = max(true_ms, traced_ms - found.replay.event_us * found.replay.times.events_per_step / 1e3)
    share_per_ms = 1 / true_ms if true_ms > 0 else 0.0
    findings = ranked([priced(finding, LOOP, share_per_ms, MIN_SAVING) for finding in findings])

    seen = set(layout.part[layout.step_at(layout.part_start) >= 0].tolist()) | set(
        layout.part_at(layout.start).tolist()
    )
    parts = found.replay.parts_ms() if step_ms and found.replay else device_ms
    parts = parts * (step_ms / parts.sum()) if step_ms and parts.sum() else parts
    hidden = np.maximum(observed.host_ms - observed.device_ms, 0)[:, wait]
    totals = observed.step_ms
    known = found.replay is not None or not (on_gpu or observed.fault)
    loop = Loop(
        steps=len(layout.start),
        step_ms=step_ms or traced_ms,
        verdict="unknown",
        hidden_data_wait_ms=max(float(host_ms[wait] - parts[wait]), 0.0)
        if wait in seen and not observed.fault
        else None,
        breakdown_ms={
            key: float(parts[part]) if part in seen or parts[part] else None for part, key in enumerate(PART_KEYS)
        },
        run_share=1.0,
        step_error_ms=float(totals[steady].std(ddof=1) / np.sqrt(len(totals[steady])))
        if len(totals[steady]) > 1
        else None,
        latency_ms=None if whole else spread(totals[steady], float(totals[0])),
        device_busy=_busy(found, observed, traced_ms),
        exposed_communication_ms=None
        if observed.communication_ms is None
        else float(observed.communication_ms[steady].mean()),
        fixed_step_ms=(step_ms or traced_ms) * (1 - found.saved_ms * share_per_ms) if known else None,
        calls=found.calls,
        series=series_of(observed.device_ms, hidden, [], []),
    )
    blind = bool(observed.fault) or not len(trace.rows(Role.OP))
    return Results(
        run=Run(device=trace.device if on_gpu else None, world_size=trace.world_size),
        loops={LOOP: judged(loop, findings, on_gpu=on_gpu or blind or trace.device is not None)},
        windows=[Window(str(path), trace.rank, None if whole else len(layout.start), *device_totals(trace, layout))],
        findings=findings,
        saving_if_all_fixed=min(found.saved_ms * share_per_ms, 1.0) if known else None,
        caveats=[*trace.caveats, *found.caveats, *_caveats(layout, found, findings, step_ms)],
    )


def _busy(found: Studied, observed: Observed, traced_ms: float) -> float | None:
    if found.busy is not None or observed.busy_ms is None or not traced_ms:
        return found.busy
    return min(float(observed.busy_ms[observed.start_up :].mean()) / traced_ms, 1.0)


def _find_first_use(trace: Trace, layout: Layout, observed: Observed) -> list[Finding]:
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


def _caveats(layout: Layout, found: Studied, findings: list[Finding], step_ms: float | None) -> list[str]:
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
        _NO_LINES: any(finding.sites for finding in findings),
    }
    return [note for note, applies in notes.items() if applies]
