"""The device, or a CPU job's loop, waits for the data loader."""

import math
from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.fetch_times import READY_FETCH_MS, FetchTimes
from lit_stallwatch._evidence.stall_groups import NEGLIGIBLE
from lit_stallwatch._findings.rule import Replayed, Rule, large_enough
from lit_stallwatch._model.journal import Loader, LoopEntry
from lit_stallwatch._model.report import Effect, Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.changes import AS_IT_IS, READY_FETCHES
from lit_stallwatch._replay.diagram import draw
from lit_stallwatch._words import counted, duration, percent

_SPARE = 1.2  # a choice: workers that only just keep up still stall now and then
_LESSON = (
    "The host (your Python code, on the CPU) only queues work, and the GPU runs it later. While the host loads a "
    "batch, the GPU has what was queued to get on with. When that runs out, it stands idle."
)


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    fetches, entry = evidence.fetches, evidence.times.entry
    replay, groups = evidence.traced.replay, evidence.traced.groups
    saved_ms, timeline = fetches.exposed_ms - fetches.ready_ms, None
    if not large_enough(saved_ms, fetches.step_ms):
        return
    who = "The GPU" if entry.device_clock or entry.device not in ("", "cpu") else "The loop"
    message = _what_happens(fetches, entry, who)
    if replay:
        # Where syncs are the main reason that a fetch shows, that time is theirs, and the loader has only the rest.
        after = groups.all_removed if groups.expose_fetch else AS_IT_IS
        saved_ms = replay.gain_ms(after | READY_FETCHES, after) + fetches.burst_ms
        if saved_ms < NEGLIGIBLE * replay.step_ms():
            return
        fetch = next((index for index, action in enumerate(replay.graph.actions) if action.part == Part.DATA_WAIT), 0)
        timeline = draw(replay, after | READY_FETCHES, fetch, after)
        if after:
            message += (
                " Part of that wait is a sync's doing, so this saving is what is left once that is fixed. "
                f"Alone it would be {percent(replay.gain_ms(READY_FETCHES) / replay.step_ms())}."
            )
    fix, changes = advise(fetches, entry, evidence.journal.header.cores if evidence.journal else 1, saved_ms)
    finding = Finding(
        kind="data_wait",
        saved_ms=saved_ms,
        basis=evidence.traced.basis if replay else "measured",
        title=f"{who} waits for the data loader",
        message=message,
        fix=fix,
        changes=changes,
        timeline=timeline,
    )
    yield Replayed(finding, READY_FETCHES, fetches.burst_ms) if replay else finding


def _what_happens(fetches: FetchTimes, entry: LoopEntry, who: str) -> str:
    message = f"{who} waits {duration(fetches.exposed_ms)} a step for data."
    if (hidden := fetches.host_ms - fetches.exposed_ms) > 0.05 * fetches.host_ms:
        message += (
            f" A fetch takes {duration(fetches.host_ms)}, of which {duration(hidden)} is hidden behind queued work."
        )
    if _in_bursts(fetches, entry.workers):
        message += (
            f" The wait comes in bursts: one step in {1 / fetches.burst_share:.0f} waits about "
            f"{duration(fetches.burst_ms / fetches.burst_share)}."
        )
    return message


def _in_bursts(fetches: FetchTimes, workers: int) -> bool:
    # Workers that are too slow deliver together, so one step in every few waits: that is no burst.
    return fetches.burst_ms > fetches.exposed_ms / 2 and fetches.burst_share < 0.7 / max(workers, 2)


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


def advise(fetches: FetchTimes, entry: LoopEntry, cores: int, saved_ms: float) -> tuple[str, Effect]:
    loader, fixed_ms = entry.loader, max(fetches.step_ms - saved_ms, READY_FETCH_MS)
    prefix = "dataloader_" if entry.framework == "transformers" else ""
    # Workers draw other random numbers, and a stream that is split among them comes in another order.
    changes: Effect = "training" if loader and loader.iterable else "numerics"
    if loader is None:
        start = "Raise num_workers" if fetches.has_workers else "Load in worker processes (DataLoader's num_workers)"
        return f"{start}, or do less for each sample: prepare it ahead of time.{_before_more_workers(loader)}", changes
    if loader.restarts_each_step:
        return (
            "Keep one iterator, and make a new one only when it ends: iter(loader) starts the loader again.",
            "training",
        )
    # Workers that set the pace take their number of steps for each batch.
    batch_ms = loader.workers * fetches.step_ms if loader.workers else fetches.host_ms
    room = max(cores - 1, 1)
    needed = max(math.ceil(_SPARE * batch_ms / fixed_ms), loader.workers + 1, min(2, room))
    if _in_bursts(fetches, loader.workers) and loader.workers:
        depth = math.ceil(fetches.burst_ms / fetches.burst_share / fixed_ms / loader.workers) + 2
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
    if entry.device == "cpu" or loader.pin_memory:
        return fix, changes
    pin = (
        f"Set {prefix}pin_memory=True, if the dataset gives dense CPU tensors: another thread then unpacks the batches."
    )
    # Several workers that are too slow make some steps wait. A short wait in every step is the unpacking.
    unpacking = loader.workers > 1 and not fetches.burst_ms and fetches.host_ms < fetches.step_ms / 4
    return f"{pin} If a wait is left: {fix}" if unpacking else f"{fix} {pin}", changes


RULE = Rule(("data_wait",), find, "data_bound", part=Part.DATA_WAIT, lesson=_LESSON)
