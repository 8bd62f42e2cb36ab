"""Advice on a loader's settings, from the times of its fetches alone."""

import math
from typing import NamedTuple

from lit_stallwatch._advice.slow_code import KEEP_THE_ITERATOR
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._findings.data_wait.workers import SPARE
from lit_stallwatch._model.journal import Loader, LoopEntry
from lit_stallwatch._model.report import Effect
from lit_stallwatch._replay.changes import READY_FETCH_MS
from lit_stallwatch._words import counted

Advised = dict[str, bool | int]


class LoaderFix(NamedTuple):
    fix: str
    changes: Effect
    advised: Advised


def setting(name: str, entry: LoopEntry) -> str:
    return f"dataloader_{name}" if entry.framework == "transformers" else name


def changed_by_workers(loader: Loader | None) -> Effect:
    """Workers draw other random numbers, and a stream that is split among them comes in another order."""
    return "training" if loader and loader.iterable else "numerics"


def pinning(entry: LoopEntry) -> str:
    if entry.device == "cpu" or not entry.loader or entry.loader.pin_memory:
        return ""
    name = setting("pin_memory", entry)
    return f"Set {name}=True, if the dataset gives dense CPU tensors: another thread then unpacks the batches."


def with_pinning(advised: Advised, entry: LoopEntry) -> Advised:
    return advised | {"pin_memory": True} if pinning(entry) and entry.batch_on_host is not False else advised


def in_bursts(fetches: FetchTimes, workers: int) -> bool:
    # Workers that are too slow deliver together, so one step in every few waits: that is no burst.
    return fetches.burst_ms > fetches.exposed_ms / 2 and fetches.burst_share < 0.7 / max(workers, 2)


def before_more_workers(loader: Loader | None) -> str:
    """The conditions for a dataset that has not been looked at, as in a trace file."""
    if loader and loader.iterable is not None:
        return ""
    return (
        " Each worker has its own copy of the dataset, which must then have no random generator, open file or cache "
        "of its own, and not use the GPU. An IterableDataset must split its work, by "
        "torch.utils.data.get_worker_info()."
    )


def advise(fetches: FetchTimes, entry: LoopEntry, cores: int, saved_ms: float, *, computes: bool = False) -> LoaderFix:
    """`computes` says that a batch is known to take its time on a core, where it might otherwise be waiting."""
    loader, fixed_ms = entry.loader, max(fetches.step_ms - saved_ms, READY_FETCH_MS)
    workers, changes = setting("num_workers", entry), changed_by_workers(loader)
    if loader is None:
        start = "Raise num_workers" if fetches.has_workers else "Load in worker processes (DataLoader's num_workers)"
        fix = f"{start}, or do less for each sample: prepare it ahead of time.{before_more_workers(loader)}"
        return LoaderFix(fix, changes, {})
    if loader.restarts_each_step:
        return LoaderFix(KEEP_THE_ITERATOR.fix, "training", {})
    # Workers that set the pace take their number of steps for each batch.
    batch_ms = loader.workers * fetches.step_ms if loader.workers else fetches.host_ms
    room = max(cores - 1, 1)
    needed = max(math.ceil(SPARE * batch_ms / fixed_ms), loader.workers + 1, min(2, room))
    needed = min(needed, room) if computes else needed
    advised: Advised = {"num_workers": needed}
    if in_bursts(fetches, loader.workers) and loader.workers:
        depth = math.ceil(fetches.burst_ms / fetches.burst_share / fixed_ms / loader.workers) + 2
        prefetch = setting("prefetch_factor", entry)
        fix = f"Keep more batches ready, with {prefetch}={depth}, or find what makes some batches slow."
        changes, advised = "nothing", {"prefetch_factor": depth}
    elif needed <= loader.workers:
        fix = f"More workers would gain next to nothing, as this process has only {counted(cores, 'core')}."
        changes, advised = "nothing", {}
    elif needed <= room:
        fix = (
            f"Set {workers}={needed} (it is {loader.workers}, and there are "
            f"{counted(cores, 'core')} for this process).{before_more_workers(loader)}"
        )
    else:
        fix = (
            f"It would take {workers}={needed} to keep up (it is {loader.workers}), "
            "and this process has only "
            f"{counted(cores, 'core')}. That works if the time goes on waiting for a disk or a network. If it goes on "
            f"computing, do less for each sample too: prepare it ahead of time.{before_more_workers(loader)}"
        )
    if not (pin := pinning(entry)):
        return LoaderFix(fix, changes, advised)
    # Several workers that are too slow make some steps wait. A short wait in every step is the unpacking.
    unpacking = loader.workers > 1 and not fetches.burst_ms and fetches.host_ms < fetches.step_ms / 4
    fix = f"{pin} If a wait is left: {fix}" if unpacking else f"{fix} {pin}"
    return LoaderFix(fix, changes, with_pinning({} if unpacking else advised, entry))
