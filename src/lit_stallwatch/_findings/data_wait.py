"""Waiting for the loader."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._findings.callback import first_fetch_excess, large_enough, without_hiccup
from lit_stallwatch._model.journal import Loader, WindowEntry
from lit_stallwatch._model.report import Basis, Effect, Finding, StepDiagram
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._words import counted, duration

_READY_FETCH_MS = 0.1
_HAND_OVER_MS = 1.0  # for each tensor, at most
_MAPPING_MS = 5.0  # more than that, at most, to map a large batch's shared memory
_SPARE = 1.2  # workers that only just keep up still stall now and then
_STARVED_SHARE, _STARVED_MS = 0.05, 2.0
_STEPS_TO_TELL = 20


@dataclass(frozen=True, slots=True)
class FetchTimes:
    """Means per step, in milliseconds."""

    step_ms: float
    host_ms: float
    exposed_ms: float
    burst_ms: float = 0.0  # the share of `exposed_ms` that comes in bursts
    burst_share: float = 0.0  # of steps
    loader: Loader | None = None
    has_workers: bool | None = None
    cores: int | None = None
    batch_tensors: int | None = None
    on_gpu: bool = True
    framework: str | None = None
    ready_ms: float = _READY_FETCH_MS  # what the fetch of a batch that is waiting takes
    hand_over_ms: float = 0.0  # what taking a finished batch from a worker costs the loop

    @property
    def starved(self) -> bool:
        """Workers set the pace. Time that is saved elsewhere in the step then only makes the wait longer."""
        waiting_ms = min(self.exposed_ms, self.host_ms - self.hand_over_ms)
        return bool(self.has_workers) and waiting_ms > max(_STARVED_SHARE * self.step_ms, _STARVED_MS)


def hand_over_of(ready_fetches_ms: Array, batch_tensors: int | None) -> float:
    """From fetches that are likely to have found their batch waiting. With very slow workers, none has."""
    most_ms = _MAPPING_MS + _HAND_OVER_MS * (batch_tensors or 0)
    typical_ms = float(np.median(ready_fetches_ms)) if len(ready_fetches_ms) else 0.0
    return typical_ms if typical_ms <= most_ms else 0.0


def measure_fetching(step_ms: float, wait_ms: Array, host_ms: Array, bursts: Array, **facts: Any) -> FetchTimes:
    """From each steady step's exposed wait, its fetch on the host, and whether that was a burst."""
    if bursts.sum() > 1 and len(bursts) >= _STEPS_TO_TELL:
        wait_ms, host_ms = without_hiccup(wait_ms), without_hiccup(host_ms)
    exposed = float(wait_ms.mean(dtype=np.float64))
    burst_ms = max(exposed - float(wait_ms[~bursts].mean()), 0.0) if bursts.any() and not bursts.all() else 0.0
    if bursts.sum() == 1 and len(bursts) >= _STEPS_TO_TELL:  # any machine hiccups once
        exposed, burst_ms = exposed - burst_ms, 0.0
    return FetchTimes(step_ms, float(host_ms.mean(dtype=np.float64)), exposed, burst_ms, float(bursts.mean()), **facts)


def fetching_of(loop: LoopTimes, cores: int, windows: list[WindowEntry]) -> FetchTimes:
    entry, steady = loop.entry, loop.steady
    # The loop pauses as a window closes, so each worker has a batch waiting afterwards.
    ends = [window.first_step + len(window.sequence_starts) for window in windows]
    rested = [step for end in ends for step in range(end, min(end + entry.workers, loop.steps))]
    ready_ms = _READY_FETCH_MS
    if entry.workers and entry.device == "cpu":
        # With no thread to pin them, the loop itself takes each tensor over from a worker, however many there are.
        quickest = float(np.median(loop.host[steady, Part.DATA_WAIT]))
        ready_ms = min(quickest, _HAND_OVER_MS * (1 + (entry.batch_tensors or 1)))
    return measure_fetching(
        loop.step_ms,
        (loop.base[:, Part.DATA_WAIT] - first_fetch_excess(loop))[steady],
        loop.host[steady, Part.DATA_WAIT],
        (loop.bursts & ~loop.first)[steady],
        loader=entry.loader,
        has_workers=entry.loader.workers > 0 if entry.loader else None,
        cores=cores,
        batch_tensors=entry.batch_tensors,
        on_gpu=entry.device != "cpu",
        framework=entry.framework,
        ready_ms=ready_ms,
        hand_over_ms=hand_over_of(loop.host[rested, Part.DATA_WAIT], entry.batch_tensors),
    )


def find_data_wait(
    fetching: FetchTimes,
    replayed_ms: float | None = None,
    basis: Basis = "measured",
    timeline: StepDiagram | None = None,
) -> list[Finding]:
    """`replayed_ms` is what a fast loader gains in a step with no burst."""
    if not large_enough(fetching.exposed_ms - fetching.ready_ms, fetching.step_ms):
        return []
    saved = fetching.exposed_ms - fetching.ready_ms if replayed_ms is None else replayed_ms + fetching.burst_ms
    who = "The GPU" if fetching.on_gpu else "The loop"
    message = f"{who} waits {duration(fetching.exposed_ms)} a step for data."
    if (hidden := fetching.host_ms - fetching.exposed_ms) > 0.05 * fetching.host_ms and fetching.on_gpu:
        message += (
            f" A fetch takes {duration(fetching.host_ms)}, of which {duration(hidden)} is hidden behind queued work."
        )
    if _in_bursts(fetching):
        message += (
            f" The wait comes in bursts: one step in {1 / fetching.burst_share:.0f} waits about "
            f"{duration(fetching.burst_ms / fetching.burst_share)}."
        )
    fix, changes = _fix(fetching, max(fetching.step_ms - saved, _READY_FETCH_MS))
    title = f"{who} waits for the data loader"
    return [
        Finding(
            kind="data_wait",
            saved_ms=saved,
            basis=basis,
            title=title,
            message=message,
            fix=fix,
            changes=changes,
            timeline=timeline,
        )
    ]


def _in_bursts(fetching: FetchTimes) -> bool:
    # Workers that are too slow deliver together, so one step in every few waits: that is no burst.
    workers = fetching.loader.workers if fetching.loader else 0
    return fetching.burst_ms > fetching.exposed_ms / 2 and fetching.burst_share < 0.7 / max(workers, 2)


def _before_more_workers(loader: Loader | None) -> str:
    """Each worker gets a copy of the dataset."""
    words = ""
    if loader is None or loader.iterable is not False:
        which = "This IterableDataset" if loader and loader.iterable else "An IterableDataset"
        words += (
            f" {which} must first split its work among the workers, by torch.utils.data.get_worker_info(): otherwise "
            "every sample comes once for each worker."
        )
    if loader is None or not loader.workers:
        words += " Workers have their own copies of the dataset: it must open its files in them, and not use the GPU."
    return words


def _fix(fetching: FetchTimes, fixed_ms: float) -> tuple[str, Effect]:
    loader, cores = fetching.loader, fetching.cores
    prefix = "dataloader_" if fetching.framework == "transformers" else ""
    # Workers draw other random numbers, and a stream that is split among them comes in another order.
    changes: Effect = "training" if loader and loader.iterable else "numerics"
    if loader is None or cores is None:
        start = "Raise num_workers" if fetching.has_workers else "Load in worker processes (DataLoader's num_workers)"
        return f"{start}, or do less for each sample: prepare it ahead of time.{_before_more_workers(loader)}", changes
    if loader.restarts_each_step:
        return (
            "Keep one iterator, and make a new one only when it ends: iter(loader) starts the loader again.",
            "training",
        )
    # Workers that set the pace take their number of steps for each batch.
    batch_ms = loader.workers * fetching.step_ms if loader.workers else fetching.host_ms
    room = max(cores - 1, 1)
    needed = max(math.ceil(_SPARE * batch_ms / fixed_ms), loader.workers + 1, min(2, room))
    if _in_bursts(fetching) and loader.workers:
        depth = math.ceil(fetching.burst_ms / fetching.burst_share / fixed_ms / loader.workers) + 2
        fix = f"Keep more batches ready, with {prefix}prefetch_factor={depth}, or find what makes some batches slow."
        changes = "nothing"
    elif needed <= room:
        fix = (
            f"Set {prefix}num_workers={needed} (it is {loader.workers}, and there are "
            f"{counted(cores, 'core')} for this process).{_before_more_workers(loader)}"
        )
    else:
        fix = (
            f"It would take {prefix}num_workers={needed} to keep up (it is {loader.workers}), "
            "and this process has only "
            f"{counted(cores, 'core')}. That works if the time goes on waiting for a disk or a network. If it goes on "
            f"computing, do less for each sample too: prepare it ahead of time.{_before_more_workers(loader)}"
        )
    if not fetching.on_gpu or loader.pin_memory:
        return fix, changes
    pin = (
        f"Set {prefix}pin_memory=True, if the dataset gives dense CPU tensors: another thread then unpacks the batches."
    )
    # Several workers that are too slow make some steps wait. A short wait in every step is the unpacking.
    unpacking = loader.workers > 1 and not fetching.burst_ms and fetching.host_ms < fetching.step_ms / 4
    return f"{pin} If a wait is left: {fix}" if unpacking else f"{fix} {pin}", changes
