"""Costs that the always-on record shows by itself. Each rule gives a `saved_ms` per step of the loop."""

import numpy as np

from lit_stallwatch._model.report import Finding, Kind
from lit_stallwatch._model.steps import COMPILE, GC, Array, Part
from lit_stallwatch._rules.timings import Timings
from lit_stallwatch._words import counted, duration

# A job with tiny steps spends a large share of them on bookkeeping that nobody could do without, and a
# share alone would warn of it. So a cost must also be large in itself: in each step, or each time it comes.
_STEP_FLOOR_MS = 1.0
_EVENT_FLOOR_MS = 20.0
_GC_FLOOR_MS = 100.0


def large_enough(per_step_ms: float, step_ms: float) -> bool:
    return per_step_ms >= _STEP_FLOOR_MS or (per_step_ms >= _STEP_FLOOR_MS / 2 and per_step_ms >= 0.4 * step_ms)


def find_collections(loop: Timings) -> list[Finding]:
    pause = loop.pauses[GC]
    ms, exposed = pause.ms[loop.past_start], pause.exposed_ms[loop.past_start]
    if ms.sum() < _GC_FLOOR_MS:
        return []
    # One long pause says nothing of how often it will come.
    recurs = ms.sum() - ms.max() >= max(_GC_FLOOR_MS, ms.max() / 4)
    return [
        Finding(
            kind="gc",
            saved_ms=float(exposed.sum()) / loop.steps if recurs else None,
            basis="measured" if recurs else None,
            title="Python's garbage collector pauses the loop",
            message=f"Garbage collection paused {counted(int((ms > 0).sum()), 'step')}, for {duration(ms.sum())} in "
            f"all and {duration(ms.max())} at the longest. A full collection visits every live Python object.",
            fix="Call gc.collect() and gc.freeze() once the model and data are loaded, and make fewer reference cycles "
            "in the step. Or gc.disable(), with a gc.collect() every few thousand steps.",
        )
    ]


def find_recompiles(loop: Timings) -> list[Finding]:
    pause = loop.pauses[COMPILE]
    steps = np.flatnonzero((pause.ms > 0) & loop.past_start)
    if not len(steps):
        return []
    recurs = len(steps) > 1
    return [
        Finding(
            kind="recompile",
            saved_ms=float(pause.exposed_ms[steps].sum()) / loop.steps if recurs else None,
            basis="measured" if recurs else None,
            title="torch.compile compiles again in the middle of the run",
            message=f"There were {counted(len(steps), 'recompile')} after start-up, which took "
            f"{duration(pause.ms[steps].sum())}. The last was in step {steps[-1]} of {loop.steps}.",
            fix="Run once with TORCH_LOGS=recompiles to see what changes. For sizes that vary, compile with "
            "dynamic=True, or pad them to a few values.",
        )
    ]


def find_retries(loop: Timings) -> list[Finding]:
    hit = (loop.retries > 0) & loop.past_start
    if not hit.any():
        return []
    step_ms, calm = loop.base.sum(axis=1), loop.steady & ~hit
    timed = hit & loop.steady
    priced = timed.sum() > 1 and calm.sum() > 2
    excess = max(float(step_ms[timed].mean() - step_ms[calm].mean()), 0) if priced else 0.0
    return [
        Finding(
            kind="allocator",
            saved_ms=excess * int(hit.sum()) / loop.steps if priced else None,
            basis="rough" if priced else None,
            subject="retries",
            title="The GPU runs out of memory, and the allocator retries",
            message=f"The allocator retried {counted(int(loop.retries[hit].sum()), 'time')}, in {int(hit.sum())} of "
            f"{loop.steps} steps. Each time it waits for the GPU, hands its cache back to the "
            "driver and allocates again.",
            fix="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, pad sizes to a few values, "
            "or use a smaller batch.",
        )
    ]


def find_slow_hooks(loop: Timings, still_exposed: Array) -> list[Finding]:
    """`still_exposed` is the share of each part that would be left, were the syncs fixed: the rest is theirs."""
    findings = []
    for cost, in_steps, in_gaps in loop.named:
        if cost.part not in (Part.CALLBACKS, Part.LOGGING):
            continue
        per_step = float(loop.mean(in_steps) * still_exposed[cost.part])
        times = np.r_[in_steps[loop.steady & (in_steps > 0)] * still_exposed[cost.part], in_gaps]
        long = times[times >= _EVENT_FLOOR_MS]
        if len(times) < 2 or not (
            large_enough(float(np.median(times)), loop.step_ms) and large_enough(per_step, loop.step_ms)
        ):
            if len(long) < 2:
                continue
        logs = cost.part == Part.LOGGING
        kind: Kind = "logging" if logs else "callback"
        findings.append(
            Finding(
                kind=kind,
                saved_ms=per_step + float(in_gaps.sum()) / loop.steps,
                basis="measured",
                subject=cost.name,
                title=f"{cost.name} is slow",
                message=f"{cost.name} holds the loop up for {duration(float(times.mean()))} each time, and ran "
                f"{counted(len(times), 'time')} in the steps that were timed.",
                fix="Write less often (log_every_n_steps), or hand the writing to a background thread."
                if logs
                else "Run it every few hundred steps, or move its work to a background thread or process."
                if "ProgressBar" not in cost.name
                else "Refresh the bar less often (refresh_rate=50).",
            )
        )
    return findings + _find_marked_logging(loop)


def _find_marked_logging(loop: Timings) -> list[Finding]:
    """Logging that the user has marked as such, which has no name."""
    named = sum(float(loop.mean(in_steps)) for cost, in_steps, _ in loop.named if cost.part == Part.LOGGING)
    per_step = float(loop.mean(loop.base)[Part.LOGGING])
    if named or not large_enough(per_step, loop.step_ms):
        return []
    return [
        Finding(
            kind="logging",
            saved_ms=per_step,
            basis="measured",
            title="Logging is slow",
            message=f"Logging holds the loop up for {duration(per_step)} a step.",
            fix="Log less often, or hand the writing to a background thread.",
        )
    ]


def find_checkpoints(loop: Timings) -> list[Finding]:
    times = np.r_[loop.base[loop.past_start, Part.CHECKPOINT], loop.gaps[:, Part.CHECKPOINT]]
    writes = times[times >= _EVENT_FLOOR_MS / 4]
    if not len(writes) or np.median(writes) < _EVENT_FLOOR_MS:
        return []
    lightning = loop.entry.framework == "lightning"
    means = "Trainer(plugins=[AsyncCheckpointIO()])" if lightning else "torch.distributed.checkpoint.async_save"
    return [
        Finding(
            kind="checkpoint",
            saved_ms=float(writes.sum()) / loop.steps if len(writes) > 1 else None,
            basis="measured" if len(writes) > 1 else None,
            title="Training stops while checkpoints are written",
            message=f"{counted(len(writes), 'checkpoint')} took {duration(float(writes.mean()))} each.",
            fix=f"Save at a longer interval, or write in the background with {means}.",
        )
    ]


def find_epoch_starts(loop: Timings) -> list[Finding]:
    starts = np.flatnonzero(loop.first)[1:]
    if not len(starts):
        return []
    # Between the epochs of a plain loop, only the wait for the loader is known to be the loader's.
    parts = [Part.DATA_WAIT, Part.OTHER] if loop.entry.framework == "lightning" else [Part.DATA_WAIT]
    before = np.bincount(loop.gap_steps, loop.gaps[:, parts].sum(axis=1), loop.steps + 1)[starts]
    ms = before + first_fetch_excess(loop)[starts]
    loader = loop.entry.loader
    if np.median(ms) < _EVENT_FLOOR_MS:
        return []
    restarts = loader is not None and loader.workers > 0 and not loader.persistent_workers
    return [
        Finding(
            kind="epoch_start",
            saved_ms=float(ms.sum()) / loop.steps,
            basis="measured",
            title="Each epoch starts with a wait for the loader",
            message=f"{counted(len(ms), 'epoch')} of the {loop.entry.name} loop waited "
            f"{duration(float(ms.mean()))} each "
            f"for the first batch{', while the workers were started again' if restarts else ''}.",
            fix="Give the DataLoader persistent_workers=True."
            if restarts
            else "Do less when an epoch starts (shuffle buffers, opening files), or make epochs longer.",
        )
    ]


def first_fetch_excess(loop: Timings) -> Array:
    """What the first fetch of an epoch takes beyond the others, by step."""
    wait, others = loop.base[:, Part.DATA_WAIT], loop.steady & ~loop.first
    usual = wait[others].mean() if others.any() else np.inf
    return np.where(loop.first, np.maximum(wait - usual, 0), 0)
