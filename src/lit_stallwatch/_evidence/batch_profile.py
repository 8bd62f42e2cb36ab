"""Where the time of a step's batches goes, in the loop and in the loader's workers."""

from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import takewhile

import numpy as np

from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.spots import CallStack, PlaceOf, Sample, Spot, read_samples, tally, total_ms
from lit_stallwatch._model.samples import Line, LoaderProfile, LoopSamples, Tick, WorkerSamples
from lit_stallwatch._model.steps import Part
from lit_stallwatch._statistics import spikes

_MIN_SAMPLED_SHARE = 0.4  # of the measured fetch. Samples that hold less are of batches unlike those that were timed
_SATURATED_SHARE = 0.8  # cores or workers this busy have no room to spare, as work never spreads evenly
_LOADER = "torch.utils.data.dataloader"
_PROBES = "lit_stallwatch._record.probes."
_NOT_A_DATASET = ("torch", "lit_stallwatch", "functools", "contextlib")
_TRAINERS = ("lightning", "pytorch_lightning", "accelerate", "transformers", "tqdm")


class LoaderPhase(str, Enum):
    """What a DataLoader does by itself."""

    ROWS = "fetching samples"
    COLLATE = "collating"
    SAMPLER = "the sampler"
    PINNING = "pinning"
    SENDING = "sending the batch from its worker"
    RECEIVING = "taking the batch over from its worker"
    STARTING = "starting the loader"
    WAITING = "waiting for the workers"
    TENSOR_ROWS = "taking rows one by one, and stacking them again"
    OTHER = "the DataLoader's own work"


@dataclass(frozen=True, slots=True)
class BatchProfile:
    """Times are for one step's batches."""

    in_loop: list[Spot]  # what the loop does itself, and would still do with more workers
    for_workers: list[Spot]  # what workers do, or could do
    facts: LoaderProfile | None  # None where the batches come from no DataLoader
    loop_cores: float  # that the rest of a step keeps busy
    cores: float  # that the loop and the workers share
    threads: float = 1.0  # that each worker keeps busy, or would if it could
    saturated: bool = False  # those cores are all in use
    loop_crowding: float = 1.0  # how much longer the loop's own work takes, for want of a core
    in_time: list[Spot] = field(default_factory=list)  # the work of workers that keep up, which is no part of the wait

    @property
    def is_loops_part(self) -> bool:
        """Whether the spots leave out the making of the batch, as the workers keep up or were not sampled."""
        loader = self.facts.loader if self.facts else None
        return bool(loader and loader.workers and not (loader.restarts_each_step or self.for_workers))

    @property
    def spots(self) -> list[Spot]:
        return sorted([*self.in_loop, *self.for_workers], key=lambda spot: -spot.ms)

    @property
    def computing_ms(self) -> float:
        return sum(spot.cpu_ms for spot in self.for_workers)

    @property
    def waiting_ms(self) -> float:
        return sum(spot.waiting_ms for spot in self.for_workers)


def profile_batches(
    window: LoopSamples, samples: list[Sample], facts: LoaderProfile | None, fetches: FetchTimes
) -> BatchProfile | None:
    """`samples` are the window's. It is None where they don't show the wait that was measured."""
    fetching = _samples_of_fetches(samples, fetches)
    place_of = _place_in_table if facts and facts.tensor_rows else _place_of
    workers, sampled_ms = facts.loader.workers if facts else 0, total_ms(fetching) / max(window.steps, 1)
    computing = [tick for tick in window.samples.ticks if _part_of(tick, window) != Part.DATA_WAIT]
    loop_cores = max(sum(tick.process_cpu_ms for tick in computing) / max(sum(tick.ms for tick in computing), 1e-9), 1)
    profile = BatchProfile([], [], facts, loop_cores, facts.machine.cores if facts else 1)
    if facts and workers and not facts.loader.restarts_each_step:
        own = [spot for spot in tally(fetching, window.steps, place_of) if spot.name != LoaderPhase.WAITING.value]
        # A worker that is busy in Python is slow to answer for a batch's shared memory. Its work causes that wait.
        own = [replace(spot, ms=spot.cpu_ms) if spot.name == LoaderPhase.RECEIVING.value else spot for spot in own]
        profile = replace(profile, in_loop=own)
        workers_keep_up = _interval_ms(facts, _making_ms(facts)) < _SATURATED_SHARE * fetches.step_ms
        if workers_keep_up and total_ms(own) > (1 - _MIN_SAMPLED_SHARE) * fetches.host_ms:
            return replace(profile, in_time=tally(*_samples_of_workers(facts), place_of))
        return _with_workers(profile, facts, fetches, window, place_of) if facts.workers else None
    # The rows of a table cost the same in every batch, so any samples of them will do.
    if sampled_ms <= (0 if facts and facts.tensor_rows else _MIN_SAMPLED_SHARE * fetches.host_ms):
        return None
    steps = window.steps * sampled_ms / max(fetches.host_ms, 1e-9)  # so that they add up to the measured fetch
    if facts and facts.loader.restarts_each_step:
        return replace(profile, in_loop=tally(fetching, steps, _place_in_restart))
    spots = tally(fetching, steps, place_of)
    movable = [spot for spot in spots if _in_fetcher(spot.stack)]
    return replace(profile, in_loop=[spot for spot in spots if spot not in movable], for_workers=movable)


def batch_interval_ms(facts: LoaderProfile | None) -> float | None:
    """How often its workers could deliver a step's batches, if they were sampled.

    One thread makes a worker's batches and another sends them, so the busier of the two sets its pace.
    """
    if not (facts and facts.workers and facts.loader.workers):
        return None
    return _interval_ms(facts, max(_making_ms(facts), sum(each.sending_ms for each in facts.workers), 1e-6))


def _making_ms(facts: LoaderProfile) -> float:
    return sum(tick.ms for each in facts.workers for tick in each.samples.ticks)


def _interval_ms(facts: LoaderProfile, busy_ms: float) -> float:
    """The time between one step's batches and the next's, where all that were sampled took `busy_ms`."""
    return busy_ms / max(sum(each.batches for each in facts.workers), 1) * facts.per_step / facts.loader.workers


def _samples_of_fetches(samples: list[Sample], fetches: FetchTimes) -> list[Sample]:
    """Without StallWatch's own work around a fetch, and without pauses of the whole process.

    A sample stands for all the time since the one before it, so a pause goes to whichever line it happens to stop.
    Where the run has no bursts, a sample that is several times as long as both a whole fetch and the usual sample is
    such a pause.
    """
    fetching = [each for each in samples if each.stack.part == Part.DATA_WAIT and not _is_watching(each.stack)]
    if fetches.burst_ms or not fetching:
        return fetching
    usual_ms = max(fetches.host_ms, float(np.median([each.ms for each in samples])))
    paused = spikes(np.array([each.ms for each in fetching]), np.array([usual_ms]))
    return [each for each, is_pause in zip(fetching, paused, strict=True) if not is_pause]


def _is_watching(stack: CallStack) -> bool:
    """Whether a probe is at work, and has not yet called the loader, or is back from it."""
    in_probe = any(line.module.startswith(_PROBES) for line in stack.called)
    return in_probe and all(line.module != _LOADER for line in stack.lines)


def _part_of(tick: Tick, window: LoopSamples) -> int | None:
    return window.samples.stacks[tick.stack].part if 0 <= tick.stack < len(window.samples.stacks) else None


def _samples_of_workers(facts: LoaderProfile) -> tuple[list[Sample], float]:
    """Also for how many steps they made batches."""
    steps = max(sum(worker.batches for worker in facts.workers), 1) / max(facts.per_step, 1e-9)
    return [sample for worker in facts.workers for sample in read_samples(worker.samples, alone=True)], steps


def _with_workers(
    profile: BatchProfile, facts: LoaderProfile, fetches: FetchTimes, window: LoopSamples, place_of: PlaceOf
) -> BatchProfile | None:
    workers = facts.workers
    samples, steps = _samples_of_workers(facts)
    ticks = [tick for worker in workers for tick in worker.samples.ticks]
    thread_ms, process_ms = sum(tick.cpu_ms for tick in ticks), sum(tick.process_cpu_ms for tick in ticks)
    sending_ms, cores = sum(worker.sending_ms for worker in workers), _cores_of(workers, facts)
    spots, busy_ms = tally(samples, steps, place_of), fetches.step_ms - fetches.exposed_ms
    if fetches.starved and not fetches.burst_ms and total_ms(spots) < _MIN_SAMPLED_SHARE * fetches.host_ms:
        return None
    if not spots:
        return None

    saturated = (process_ms / steps + profile.loop_cores * busy_ms) / fetches.step_ms > _SATURATED_SHARE * cores
    if saturated and facts.loader.workers >= cores:
        spots = _with_own_cores(spots, process_ms / steps, (facts.loader.workers + 1) / cores)
    spots.append(
        Spot(None, LoaderPhase.SENDING.value, sending_ms / steps, sending_ms / steps, CallStack((), Part.DATA_WAIT))
    )
    launching = [tick for tick in window.samples.ticks if _part_of(tick, window) in (Part.FORWARD, Part.OPTIMIZER)]
    crowding = sum(tick.ms for tick in launching) / max(sum(tick.cpu_ms for tick in launching), 1e-9)
    tokenizes = spots[0].stack.tokenizes
    return replace(
        profile,
        for_workers=spots,
        cores=cores,
        threads=max((process_ms - sending_ms) / max(total_ms(samples) if tokenizes else thread_ms, 1e-9), 1),
        saturated=saturated,
        loop_crowding=min(max(crowding, 1), (facts.loader.workers + 1) / cores) if saturated else 1.0,
    )


def _with_own_cores(spots: list[Spot], used_ms: float, processes_per_core: float) -> list[Spot]:
    """Workers that share full cores are mostly waiting for one, and how long for says nothing of their work.

    A line that sleeps for far longer than the others' turns on its core would take keeps its time.
    """
    asleep = [spot for spot in spots if spot.sleeps and spot.waiting_ms > 2 * processes_per_core * spot.cpu_ms]
    working = [spot for spot in spots if spot not in asleep]
    factor = min(max(used_ms - sum(spot.cpu_ms for spot in asleep), 0) / max(total_ms(working), 1e-9), 1)
    working = [replace(spot, cpu_ms=spot.ms).scaled(factor) for spot in working]
    return sorted([*asleep, *working], key=lambda spot: -spot.ms)


def _cores_of(workers: list[WorkerSamples], facts: LoaderProfile) -> float:
    """Workers that all have one mask of their own share that. Those with different masks have been spread out."""
    masks, machine = {tuple(worker.cores) for worker in workers}, facts.machine
    if len(masks) > 1 or (len(workers) == 1 and facts.loader.workers > 1 and len(workers[0].cores) < machine.allowed):
        return machine.unpinned_cores
    size = len(masks.pop())
    return machine.cores if size == machine.allowed else min(size, machine.unpinned_cores)


def _place_of(stack: CallStack) -> tuple[Line | None, str | None]:
    """A transform at the line that builds it, or else the innermost line that the loader runs."""
    inside = _inside_loader(stack)
    user = next((line for line in inside if line.is_users), None)
    # Of a lone transform of the user's own, the slow line says more than the name.
    if stack.transform and not (len(stack.transform.pipeline) == 1 and user and user.function != "__getitem__"):
        return stack.built_at or user, stack.transform.name
    if user:
        return user, None
    dataset = [line for line in inside if line.package not in (*_NOT_A_DATASET, *_TRAINERS)]
    phase = _phase_of(inside)
    is_fetching = _in_fetcher(stack) or inside == list(stack.lines)
    if dataset and is_fetching and phase in (LoaderPhase.ROWS, LoaderPhase.OTHER):
        return next(line for line in dataset if line.package == dataset[-1].package), None
    return None, phase.value


def _place_in_table(stack: CallStack) -> tuple[Line | None, str | None]:
    """Making the rows of a TensorDataset, stacking them and freeing them are one cause, with one fix."""
    line, name = _place_of(stack)
    is_of_rows = name in (LoaderPhase.ROWS, LoaderPhase.COLLATE, LoaderPhase.OTHER)
    return (None, LoaderPhase.TENSOR_ROWS.value) if is_of_rows else (line, name)


def _place_in_restart(stack: CallStack) -> tuple[Line | None, str | None]:
    """All of it goes to the line that makes the iterator."""
    outside = stack.lines[len(_inside_loader(stack)) :] or stack.lines
    return next((line for line in outside if line.is_users), None), LoaderPhase.STARTING.value


def _inside_loader(stack: CallStack) -> list[Line]:
    """The frames from the DataLoader's outermost inwards, or all where it has none, as in a worker."""
    outside = sum(1 for _ in takewhile(lambda line: line.module != _LOADER, reversed(stack.lines)))
    return list(stack.lines[: len(stack.lines) - outside] or stack.lines)


def _in_fetcher(stack: CallStack) -> bool:
    return any(line.module == "torch.utils.data._utils.fetch" for line in stack.lines)


def _phase_of(lines: list[Line]) -> LoaderPhase:
    modules, functions = {line.module for line in lines}, {line.function for line in lines if line.module == _LOADER}
    tests = {
        LoaderPhase.COLLATE: "torch.utils.data._utils.collate" in modules,
        LoaderPhase.PINNING: "torch.utils.data._utils.pin_memory" in modules,
        LoaderPhase.ROWS: "torch.utils.data._utils.fetch" in modules,
        LoaderPhase.STARTING: functions & {"__iter__", "__del__", "_shutdown_workers"},
        LoaderPhase.SAMPLER: "_next_index" in functions,
        LoaderPhase.RECEIVING: "torch.multiprocessing.reductions" in modules
        or any("loads(" in (each.text or "") for each in lines),
        LoaderPhase.WAITING: "_get_data" in functions,
    }
    return next((phase for phase, applies in tests.items() if applies), LoaderPhase.OTHER)
