"""Costs that the always-on record shows by itself. Each rule gives a `saved_ms` per step of the loop."""

import numpy as np

from lit_stallwatch._advice.libraries import at_least
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.report import Effect, Finding
from lit_stallwatch._model.steps import COMPILE, GC, Array, Part
from lit_stallwatch._words import counted, duration

# A job with tiny steps spends a large share of them on bookkeeping that nobody could do without, and a
# share alone would warn of it. So a cost must also be large in itself: in each step, or each time it comes.
_STEP_FLOOR_MS = 1.0
_EVENT_FLOOR_MS = 20.0
_CALL_FLOOR_MS = 0.25
_OUTLIER = 2.0
_GC_FLOOR_MS = 100.0
_LOG_INTERVAL: dict[str | None, str] = {"lightning": " (log_every_n_steps)", "transformers": " (logging_steps)"}
_CHECKPOINT_FIXES = {
    "lightning": "Save at a longer interval.",
    "transformers": "Save at a longer interval (save_steps). save_only_model=True is quicker too, but training "
    "can't resume from such a checkpoint.",
    None: "Save at a longer interval. To write in the background, first copy every tensor of the state: the next "
    "step changes them in place.",
}
# By whether Lightning is at least 2.5.4, which is the first to copy the weights before it writes them.
_IN_THE_BACKGROUND = {
    True: " Or save in the background, with Trainer(plugins=[AsyncCheckpointIO()]), if the GPU has room for a copy.",
    False: " Upgrade Lightning to 2.5.4 or later before you save in the background: this version would mix the "
    "weights of several steps in one file.",
    None: "",
}


def large_enough(per_step_ms: float, step_ms: float) -> bool:
    return per_step_ms >= _STEP_FLOOR_MS or (per_step_ms >= _STEP_FLOOR_MS / 2 and per_step_ms >= 0.4 * step_ms)


def without_hiccup(times: Array) -> Array:
    """Any machine hiccups once, so the longest of two or more times may not dwarf the next."""
    return np.asarray(np.minimum(times, _OUTLIER * np.sort(times)[-2]))


def find_collections(loop: LoopTimes) -> list[Finding]:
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
            "in the step.",
            changes="nothing",
        )
    ]


def find_recompiles(loop: LoopTimes) -> list[Finding]:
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
            "dynamic=True, or pad them to a few values if the model masks its padding.",
            changes="numerics",
        )
    ]


def find_retries(loop: LoopTimes) -> list[Finding]:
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
            fix="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If that is not enough, padding sizes to a few "
            "values or a smaller batch would help, but can change the training.",
            changes="nothing",
        )
    ]


def find_slow_hooks(loop: LoopTimes, still_exposed: Array) -> list[Finding]:
    """`still_exposed` is the share of each part that would be left, were the syncs fixed: the rest is theirs."""
    hooks = [
        (cost.name, cost.part, in_steps, in_gaps)
        for cost, in_steps, in_gaps in loop.named
        if cost.part in (Part.CALLBACKS, Part.LOGGING) or cost.name.endswith("on_before_batch_transfer")
    ]
    named = sum((in_steps for _, part, in_steps, _ in hooks if part == Part.LOGGING), np.zeros(loop.steps))
    hooks.append(("Logging", Part.LOGGING, np.maximum(loop.base[:, Part.LOGGING] - named, 0), np.zeros(0)))
    findings = []
    for name, part, in_steps, in_gaps in hooks:
        # What each call adds to the mean step.
        calls = in_steps[loop.steady & (in_steps > _CALL_FLOOR_MS)] * still_exposed[part]
        times = np.r_[calls, in_gaps]
        weights = np.r_[np.full(len(calls), 1 / loop.steady.sum()), np.full(len(in_gaps), 1 / loop.steps)]
        if len(times) < 2:
            continue
        times = without_hiccup(times)
        saved_ms = float(times @ weights)
        often = large_enough(float(np.median(times)), loop.step_ms) and large_enough(saved_ms, loop.step_ms)
        if often or (times >= _EVENT_FLOOR_MS).sum() > 1:
            findings.append(_slow_hook(name, part, times, saved_ms, loop.entry.framework))
    return findings


def _slow_hook(name: str, part: Part, times: Array, saved_ms: float, framework: str | None) -> Finding:
    changes: Effect = "training"
    fix = (
        "Make it cheaper, or run it less often if the training doesn't depend on it. In the background it must work "
        "on copies of any tensors."
    )
    if part == Part.LOGGING:
        fix = f"Write less often{_LOG_INTERVAL.get(framework, '')}, or hand the writing to a background thread."
    elif part == Part.TRANSFER:
        fix = "Move that work into the DataLoader's workers, or onto the GPU in on_after_batch_transfer."
    elif "ProgressBar" in name and framework == "lightning":
        # The Rich bar's refresh_rate counts batches in some versions of Lightning, and refreshes a second in others.
        fix, changes = "Use a bar that is drawn once in 50 batches: TQDMProgressBar(refresh_rate=50).", "nothing"
    return Finding(
        kind="logging" if part == Part.LOGGING else "callback",
        saved_ms=saved_ms,
        basis="measured",
        subject=name,
        title=f"{name} is slow",
        message=f"{name} holds the loop up for {duration(float(times.mean()))} each time, and ran "
        f"{counted(len(times), 'time')} in the steps that were timed.",
        fix=fix,
        changes=changes,
    )


def find_checkpoints(loop: LoopTimes, versions: dict[str, str]) -> list[Finding]:
    times = np.r_[loop.base[loop.past_start, Part.CHECKPOINT], loop.gaps[:, Part.CHECKPOINT]]
    writes = times[times >= _EVENT_FLOOR_MS]
    if not len(writes):
        return []
    fix = _CHECKPOINT_FIXES.get(loop.entry.framework, _CHECKPOINT_FIXES[None])
    if loop.entry.framework == "lightning":
        fix += _IN_THE_BACKGROUND[at_least(versions, "lightning", "2.5.4")]
    return [
        Finding(
            kind="checkpoint",
            saved_ms=float(writes.sum()) / loop.steps if len(writes) > 1 else None,
            basis="measured" if len(writes) > 1 else None,
            title="Training stops while checkpoints are written",
            message=f"{counted(len(writes), 'checkpoint')} took {duration(float(writes.mean()))} each.",
            fix=fix,
            changes="training",
        )
    ]


def find_epoch_starts(loop: LoopTimes) -> list[Finding]:
    starts = np.flatnonzero(loop.first)[1:]
    if not len(starts):
        return []
    # Between the epochs of a plain loop, only the wait for the loader is known to be the loader's.
    parts = [Part.DATA_WAIT, Part.OTHER] if loop.entry.framework == "lightning" else [Part.DATA_WAIT]
    before = np.bincount(loop.gap_steps, loop.gaps[:, parts].sum(axis=1), loop.steps + 1)[starts]
    ms = before + first_fetch_excess(loop)[starts]
    loader = loop.entry.loader
    restarts = loader is not None and loader.workers > 0 and not loader.persistent_workers
    if np.median(ms) < _EVENT_FLOOR_MS or not (restarts or len(ms) > 1):
        return []
    return [
        Finding(
            kind="epoch_start",
            saved_ms=float(ms.sum()) / loop.steps,
            basis="measured",
            title=f"Each epoch starts with a wait{' for the workers' * restarts}",
            message=f"At the start of {counted(len(ms), 'epoch')} the {loop.entry.name} loop waited "
            f"{duration(float(ms.mean()))} for its first "
            f"batch{', while the workers were started again' if restarts else ''}.",
            fix="Give the DataLoader persistent_workers=True, unless you change the dataset between epochs, as with "
            "set_epoch() or a new transform: workers that stay keep their old copy of it."
            if restarts
            else "Do less when an epoch starts (new loaders, shuffle buffers, opening files), or make epochs longer.",
            changes="numerics" if restarts else "training",
        )
    ]


def first_fetch_excess(loop: LoopTimes) -> Array:
    """What the first fetch of an epoch takes beyond the others, by step."""
    wait, others = loop.base[:, Part.DATA_WAIT], loop.steady & ~loop.first
    usual = wait[others].mean() if others.any() else np.inf
    return np.where(loop.first, np.maximum(wait - usual, 0), 0)
