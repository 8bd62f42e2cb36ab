"""How long a step would take with another number of workers, and the best number that this machine has room for."""

import math
from dataclasses import dataclass

from lit_stallwatch._evidence.batch_profile import BatchProfile
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.spots import total_ms
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.samples import LoaderProfile
from lit_stallwatch._replay.changes import READY_FETCH_MS

SPARE = 1.2  # workers that only just keep up still stall now and then
_AS_GOOD_RATIO = 1.02  # more workers are not worth a gain that is smaller than the error of this model
_MAX_WORKERS = 64  # beyond this many, the disk or the server is what sets the pace
_MEMORY_SHARE = 0.5  # of what is free, as a forked worker's memory grows while it runs
_WORKER_BYTES = 100 << 20  # an estimate of a forked worker's own memory, where none has been measured
# Estimates: what handing over one tensor costs each side, and the speed of filling shared memory.
_TENSOR_MS, _SHARED_BYTES_PER_MS = 0.35, 1e6
_SEVERAL_THREADS = 1.5  # cores that the loop keeps busy: halfway between one thread and two
# How much longer work takes where its processes take turns on the cores, than in a loop that had a core to itself.
# Measured as 6 to 14%, with two workers and their loop on two cores.
_TAKING_TURNS = 1.1
_FORK_MS = 15.0  # an estimate, for a process that has imported torch


@dataclass(frozen=True, slots=True)
class Plan:
    workers: int
    step_ms: float
    batches_ms: float  # how often they deliver a step's batches
    loop_ms: float  # the step, if they always had a batch waiting
    limit: str | None  # what keeps more workers from helping, where the loop would still wait


class WorkerModel:
    """`ready_ms` is the step as it would be if every batch were waiting."""

    def __init__(
        self, profile: BatchProfile, facts: LoaderProfile, fetches: FetchTimes, entry: LoopEntry, ready_ms: float
    ) -> None:
        self._facts, self._loop_cores = facts, profile.loop_cores
        self._computing_ms, self._batch_ms = profile.computing_ms, profile.computing_ms + profile.waiting_ms
        in_loop_ms, workers = total_ms(profile.in_loop), facts.loader.workers
        # With workers, the loop's time has been measured beside them already.
        self._shares_out_operators = entry.device == "cpu" and not workers and profile.loop_cores > _SEVERAL_THREADS
        if not workers:
            tensors_ms = _TENSOR_MS * (entry.batch_tensors or 1) * facts.per_step
            sending_ms = tensors_ms + facts.batch_bytes * facts.per_step / _SHARED_BYTES_PER_MS
            self._computing_ms, self._batch_ms = self._computing_ms + sending_ms, self._batch_ms + sending_ms
            in_loop_ms += 0 if facts.loader.pin_memory else tensors_ms
        hidden_ms = max(fetches.host_ms - fetches.exposed_ms, 0)
        # `ready_ms` holds a guess for taking a batch over, which the samples show instead.
        guessed_ms = max(fetches.ready_ms - READY_FETCH_MS, 0)
        self._loop_ms = min(max(ready_ms - guessed_ms, 0) + max(in_loop_ms - hidden_ms, 0), fetches.step_ms)
        if workers and fetches.starved:
            # They set the pace, so the step shows their speed better than a few sampled batches do.
            spare_ms = profile.cores * fetches.step_ms - self._loop_cores * self._loop_ms
            factor = min(workers * fetches.step_ms / self._batch_ms, spare_ms / max(self._computing_ms, 1e-9))
            self._computing_ms, self._batch_ms = self._computing_ms * factor, self._batch_ms * factor

    def best(self, cores: float) -> Plan:
        """The fewest workers that do about as well as any number, and no fewer than there are."""
        limits = self._limits(cores)
        least = max(self._facts.loader.workers, 1)
        counts = range(least, max(min(limits.values()), least) + 1)
        spare_ms = {count: self._step_ms(count, cores, SPARE) + self._restart_ms(count) for count in counts}
        best = [count for count, ms in spare_ms.items() if ms <= _AS_GOOD_RATIO * min(spare_ms.values())]
        # Whether a first worker is enough by itself can change from one analysis to the next.
        workers = 2 if 2 in best and not self._facts.loader.workers else best[0]
        step_ms = self._step_ms(workers, cores)
        limit = min(limits, key=limits.__getitem__) if workers == counts[-1] else "cores"
        keeps_up = step_ms <= _AS_GOOD_RATIO * self._loop_ms
        total_ms = step_ms + self._restart_ms(workers) - self._restart_ms(self._facts.loader.workers)
        return Plan(workers, total_ms, step_ms, self._loop_ms, None if keeps_up else limit)

    def _step_ms(self, workers: int, cores: float, spare: float = 1.0) -> float:
        all_cores_ms = (self._loop_cores * self._loop_ms + self._computing_ms) / cores
        if not self._facts.loader.workers and self._lack_cores(workers, cores):
            all_cores_ms *= _TAKING_TURNS
        return max(self._loop_ms, spare * self._batch_ms / workers, all_cores_ms, self._crowded_ms(workers, cores))

    def _lack_cores(self, workers: int, cores: float) -> bool:
        return round(self._loop_cores) + workers > cores

    def _crowded_ms(self, workers: int, cores: float) -> float:
        """The threads of a CPU operator all wait for one that a worker has pushed off its core.

        On two cores, the loop and the workers were measured to run at about a third of their speed while they overlap.
        """
        if not (self._shares_out_operators and self._lack_cores(workers, cores)):
            return 0.0
        working_ms = self._computing_ms / min(workers, cores)
        return self._loop_ms + working_ms + min(self._loop_ms, working_ms)

    def _restart_ms(self, workers: int) -> float:
        """What each step pays for the start of its epoch, when no batch is ready yet."""
        facts = self._facts
        if not (workers and facts.batches):
            return 0.0
        forking_ms = 0 if facts.loader.persistent_workers else _FORK_MS * workers
        first_ms = self._batch_ms * (1 - 1 / workers) + forking_ms
        return first_ms * facts.per_step / facts.batches

    def _limits(self, cores: float) -> dict[str, int]:
        by_cores = min(cores * self._batch_ms / max(self._computing_ms, 1e-9), _MAX_WORKERS + 1)
        return {"cores": int(by_cores), **room_for_workers(self._facts)}

    @property
    def has_room(self) -> bool:
        """Whether there is the memory for even one worker."""
        limits = self._limits(1)
        return min(limits["memory"], limits.get("shared memory", 1)) >= 1


def room_for_workers(facts: LoaderProfile) -> dict[str, int]:
    """The most workers that each limit but the cores allows."""
    machine, queued_bytes = facts.machine, max(facts.batch_bytes, 1) * ((facts.prefetch or 2) + 1)
    worker_bytes = (machine.worker_bytes or _WORKER_BYTES) + queued_bytes
    limits = {
        "batches in an epoch": facts.batches or math.inf,
        "memory": facts.loader.workers + _MEMORY_SHARE * machine.free_bytes / worker_bytes,
        "storage": _MAX_WORKERS,
    }
    if machine.free_shared_bytes is not None:
        limits["shared memory"] = facts.loader.workers + _MEMORY_SHARE * machine.free_shared_bytes / queued_bytes
    return {name: int(min(count, _MAX_WORKERS + 1)) for name, count in limits.items()}
