"""Waiting for the loader."""

import math
from dataclasses import dataclass

from lit_stallwatch._model.report import Basis, Finding, Timeline
from lit_stallwatch._model.run import Loader
from lit_stallwatch._model.steps import Part
from lit_stallwatch._rules.recurring import first_fetch_excess, large_enough
from lit_stallwatch._rules.timings import Timings
from lit_stallwatch._words import counted, duration

_READY_FETCH_MS = 0.1
_SPARE = 1.2  # workers that only just keep up still stall now and then
_STARVED_SHARE, _STARVED_MS = 0.05, 2.0
_LONE_BURST_MS = 1000.0


@dataclass(frozen=True, slots=True)
class Fetching:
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

    @property
    def starved(self) -> bool:
        """Workers set the pace. Time that is saved elsewhere in the step then only makes the wait longer."""
        return bool(self.has_workers) and self.exposed_ms > max(_STARVED_SHARE * self.step_ms, _STARVED_MS)


def fetching_of(loop: Timings, cores: int) -> Fetching:
    wait = loop.base[:, Part.DATA_WAIT] - first_fetch_excess(loop)
    bursts, calm = loop.bursts & loop.steady & ~loop.first, loop.steady & ~loop.bursts
    excess = float((wait[bursts] - wait[calm].mean()).clip(0).sum())
    exposed, burst_ms = float(loop.mean(wait)), excess / int(loop.steady.sum())
    if bursts.sum() == 1 and excess < _LONE_BURST_MS:  # any machine hiccups once
        exposed, burst_ms = exposed - burst_ms, 0.0
    entry = loop.entry
    return Fetching(
        loop.step_ms,
        float(loop.mean(loop.host)[Part.DATA_WAIT]),
        exposed,
        burst_ms,
        float(loop.mean(bursts)),
        entry.loader,
        entry.loader.workers > 0 if entry.loader else None,
        cores,
        entry.batch_tensors,
        entry.device != "cpu",
        entry.framework,
    )


def find_data_wait(
    fetching: Fetching, replayed_ms: float | None = None, basis: Basis = "measured", timeline: Timeline | None = None
) -> list[Finding]:
    """`replayed_ms` is what a fast loader gains in a step with no burst."""
    if not large_enough(fetching.exposed_ms, fetching.step_ms):
        return []
    saved = fetching.exposed_ms - _READY_FETCH_MS if replayed_ms is None else replayed_ms + fetching.burst_ms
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
    fix = _fix(fetching, max(fetching.step_ms - saved, _READY_FETCH_MS))
    title = f"{who} waits for the data loader"
    return [
        Finding(kind="data_wait", saved_ms=saved, basis=basis, title=title, message=message, fix=fix, timeline=timeline)
    ]


def _in_bursts(fetching: Fetching) -> bool:
    # Workers that are too slow deliver together, so one step in every few waits: that is no burst.
    workers = fetching.loader.workers if fetching.loader else 0
    return fetching.burst_ms > fetching.exposed_ms / 2 and fetching.burst_share < 0.7 / max(workers, 2)


def _fix(fetching: Fetching, fixed_ms: float) -> str:
    loader, cores = fetching.loader, fetching.cores
    prefix = "dataloader_" if fetching.framework == "transformers" else ""
    if loader is None or cores is None:
        start = "Raise num_workers" if fetching.has_workers else "Load in worker processes (DataLoader's num_workers)"
        return f"{start}, or do less for each sample: decode and resize ahead of time, or cache."
    # Workers that set the pace take their number of steps for each batch.
    batch_ms = loader.workers * fetching.step_ms if loader.workers else fetching.host_ms
    room = max(cores - 1, 1)
    needed = max(math.ceil(_SPARE * batch_ms / fixed_ms), loader.workers + 1, min(2, room))
    if _in_bursts(fetching) and loader.workers:
        depth = math.ceil(fetching.burst_ms / fetching.burst_share / fixed_ms / loader.workers) + 2
        fix = f"Keep more batches ready, with {prefix}prefetch_factor={depth}, or find what makes some batches slow."
    elif needed <= room:
        fix = (
            f"Set {prefix}num_workers={needed} (it is {loader.workers}, and there are "
            f"{counted(cores, 'core')} for this process)."
        )
    else:
        more = f"Set {prefix}num_workers={room}, and do" if room > loader.workers else "Do"
        fix = (
            f"It would take about {needed} workers to keep up, and this process has {counted(cores, 'core')}. {more} "
            "less for each sample: decode and resize ahead of time, or cache."
        )
    if fetching.on_gpu and not loader.pin_memory and (loader.workers or (fetching.batch_tensors or 0) > 4):
        fix += f" Set {prefix}pin_memory=True too: batches are then unpacked and pinned on another thread."
    return fix
