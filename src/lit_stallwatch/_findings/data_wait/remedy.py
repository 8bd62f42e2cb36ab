"""Chooses among the fixes for a slow loader. Where its batches have been sampled, it says what is left of the step."""

from typing import NamedTuple

from lit_stallwatch._evidence.batch_profile import BatchProfile
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._findings.data_wait.lines import advise_line, name_of
from lit_stallwatch._fixes import FIXES, slow_code
from lit_stallwatch._fixes.fix import Advised
from lit_stallwatch._fixes.loader.index_by_batch import IndexByBatch
from lit_stallwatch._fixes.loader.num_workers import NumWorkers
from lit_stallwatch._fixes.loader.pin_memory import PinMemory
from lit_stallwatch._fixes.loader.setting import DataWait, LoaderAdvice, LoaderSetting
from lit_stallwatch._fixes.loader.worker_model import Plan, WorkerModel
from lit_stallwatch._fixes.sampled_sites import site_at
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.report import Effect, Finding, most_changed
from lit_stallwatch._model.samples import LoaderProfile
from lit_stallwatch._replay.changes import READY_FETCH_MS
from lit_stallwatch._words import duration, number, percent

_MIN_TIMES_MORE_CORES = 1.5  # a mask that leaves out fewer cores than that is someone's deliberate reserve
_MANY_THREADS = 1.5  # the threads of ours and of torch's in a worker add far less than half a core
_HARDLY_WAITS_SHARE = 0.1  # of a batch's computing. A spare worker could fill only that much of a core
_MIN_SHARE_OF_SLOWEST_LINE = 0.2  # a smaller gain must not stand for the whole finding
_CROWDED = 2.0  # a loop that takes this many times as long for want of a core mostly waits for one
_WORKERS, _PINNING = NumWorkers(), PinMemory()


class Remedy(NamedTuple):
    fix: str
    changes: Effect | None
    step_ms: float | None  # once it is applied. None where it takes new code, whose speed can't be known
    batches_ms: float = 0.0  # how often a step's batches then come
    cause: str = ""  # what the message should add
    mistake: Finding | None = None  # a setting that crowds the cores. `step_ms` is then what its fix leaves
    advised: Advised = {}


def advise(
    fetches: FetchTimes, entry: LoopEntry, cores: int, saved_ms: float, *, computes: bool = False
) -> LoaderAdvice:
    """From the times of the fetches alone. `computes` says that a batch is known to take its time on a core."""
    if not (loader := entry.loader):
        return _WORKERS.for_unknown_loader(has_workers=fetches.has_workers)
    if loader.restarts_each_step:
        return LoaderAdvice(slow_code.KEEP_THE_ITERATOR.fix, "training", {})
    wait = DataWait(fetches, entry, loader, cores, max(fetches.step_ms - saved_ms, READY_FETCH_MS), computes)
    advice = next(filter(None, (fix.advise(wait) for fix in FIXES if isinstance(fix, LoaderSetting))))
    pinning = _PINNING.for_data_wait(entry)
    # Several workers that are too slow make some steps wait. A short wait in every step is the unpacking.
    if pinning.fix and loader.workers > 1 and not fetches.burst_ms and fetches.host_ms < fetches.step_ms / 4:
        return LoaderAdvice(f"{pinning.fix} If a wait is left: {advice.fix}", advice.changes, pinning.advised)
    return advice.followed_by(pinning)


def choose_remedy(evidence: Evidence, profile: BatchProfile, ready_ms: float, uncrowded_ms: float) -> Remedy:
    """The two times are of a step whose batch is waiting: as the cores are shared now, and with a core to itself."""
    facts, fetches, entry, first = profile.facts, evidence.fetches, evidence.times.entry, profile.spots[0]
    advice = advise_line(first, profile)
    cheaper = Remedy(f"For {name_of(first)}: {advice.fix}", advice.changes, None)
    if advice is IndexByBatch.advice:
        return Remedy(advice.fix, advice.changes, ready_ms, advised={IndexByBatch.name: True})
    if advice is slow_code.KEEP_THE_ITERATOR:
        return Remedy(advice.fix, advice.changes, ready_ms + fetches.ready_ms)
    if not facts or fetches.come_in_bursts(facts.loader.workers) or (facts.loader.workers and not fetches.starved):
        computes = profile.waiting_ms < _HARDLY_WAITS_SHARE * profile.computing_ms
        fix, changes, advised = advise(
            fetches, entry, int(profile.cores), fetches.step_ms - ready_ms, computes=computes
        )
        only_new_code_helps = entry.loader and not (advised or entry.loader.restarts_each_step)
        step_ms = None if only_new_code_helps else ready_ms
        workers_keep_up = profile.in_time and not fetches.come_in_bursts(entry.workers)
        if not (workers_keep_up and _WORKERS.name in advised):
            return Remedy(f"{fix} {cheaper.fix}", most_changed([changes, advice.changes]), step_ms, advised=advised)
    pinning = _PINNING.for_data_wait(entry)
    if profile.is_loops_part:
        if advice is slow_code.HANDS_OVER and evidence.sampled.crowding > _CROWDED:
            cheaper = _free_cores(evidence.sampled.crowding)
        return cheaper._replace(fix=f"{cheaper.fix} {pinning.fix}".strip(), advised=pinning.advised)
    if not (facts and profile.for_workers):
        return cheaper

    workers, cores = facts.loader.workers, profile.cores
    model = WorkerModel(profile, facts, fetches, entry, uncrowded_ms)
    if profile.saturated and workers > cores and facts.machine.unpinned_cores >= _MIN_TIMES_MORE_CORES * cores:
        return _widen(evidence, facts, cores, model.best(facts.machine.unpinned_cores), cheaper)
    if profile.saturated and profile.threads > _MANY_THREADS:
        return _fewer_threads(profile, workers, cheaper)
    plan = model.best(cores)
    gain_ms = fetches.step_ms - plan.step_ms
    if plan.workers == workers or gain_ms < evidence.warn_ms or not model.has_room:
        limit = _limit(plan.limit if model.has_room else "shared memory", cores)
        return cheaper._replace(cause=f"More workers would gain next to nothing{limit}.")
    if first in profile.in_loop and gain_ms < _MIN_SHARE_OF_SLOWEST_LINE * first.ms:
        cause = f"More workers would gain only {duration(gain_ms)} a step, as the loop does most of this work itself."
        return cheaper._replace(cause=cause)
    fix = f"Set {_WORKERS.name_in(entry.framework)}={plan.workers} (it is {workers})."
    if plan.workers > cores:
        fix += f" That is more than your {_cores(cores)}, as they mostly wait, and holds if the storage keeps up."
    if plan.limit:
        limit = "" if plan.limit == "cores" and plan.workers > cores else _limit(plan.limit, cores)
        fix += (
            f" More would not help{limit}. The loader would still cost "
            f"{duration(plan.batches_ms - plan.loop_ms)} a step, so make it cheaper too."
        )
    fix, changes, advised = _WORKERS.raised_to(plan.workers, facts.loader, fix).followed_by(pinning)
    return Remedy(f"{fix} {cheaper.fix}", changes, plan.step_ms, plan.batches_ms, advised=advised)


def _free_cores(crowding: float) -> Remedy:
    cause = f"The cores are busy, so the loop's work takes {number(crowding)} times as long as it needs to."
    return Remedy("Stop other work on these cores, or give the job more of them.", "nothing", None, cause=cause)


def _widen(evidence: Evidence, facts: LoaderProfile, cores: float, plan: Plan, cheaper: Remedy) -> Remedy:
    fix = (
        "If the other cores are yours to use, widen the workers' affinity: call "
        "os.sched_setaffinity(0, range(os.cpu_count())) in the DataLoader's worker_init_fn."
    )
    changes: Effect = "nothing"
    if plan.workers > facts.loader.workers:
        fix += f" Then set {_WORKERS.name_in(evidence.times.entry.framework)}={plan.workers}."
        fix, changes, _ = _WORKERS.raised_to(plan.workers, facts.loader, fix)
    source = "" if facts.affinity_lines else " The mask may come from taskset, KMP_AFFINITY or OMP_PROC_BIND."
    mistake = Finding(
        kind="setting",
        subject="cpu_affinity",
        title=f"The loader's {facts.loader.workers} workers share {_cores(cores)}",
        sites=[site_at(line, fix, op="sets an affinity mask", changes=changes) for line in facts.affinity_lines],
        message=f"A CPU affinity mask keeps them from the {_cores(facts.machine.unpinned_cores)} that this process "
        f"could use, so more workers would buy nothing.{source}",
        fix=fix,
        changes=changes,
    )
    first = "First widen the workers' CPU affinity: until then, more workers buy nothing."
    return Remedy(f"{first} {cheaper.fix}", cheaper.changes, plan.step_ms, plan.batches_ms, mistake=mistake)


def _fewer_threads(profile: BatchProfile, workers: int, cheaper: Remedy) -> Remedy:
    mistake = Finding(
        kind="setting",
        subject="threads",
        title="The loader's workers run too many threads",
        message=f"Each of the {workers} workers runs several, which compete for {_cores(profile.cores)}: "
        f"{percent(1 - 1 / profile.threads)} of their processor time is on threads beyond the first.",
        fix="Give each worker one thread: start the job with OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1 and "
        "MKL_NUM_THREADS=1, and for OpenCV call cv2.setNumThreads(0). If the model runs on the CPU, give it its "
        "threads back with torch.set_num_threads().",
        changes="numerics",
    )
    return cheaper._replace(fix=f"First give each worker one thread. {cheaper.fix}", mistake=mistake)


def _limit(limit: str | None, cores: float) -> str:
    reasons: dict[str | None, str] = {
        "cores": f", as they and the loop have only {_cores(cores)}",
        "batches in an epoch": ", as an epoch has too few batches",
        "memory": ", as there is no memory for them",
        "shared memory": ", as /dev/shm has no room for their batches (in Docker, raise --shm-size)",
    }
    return reasons.get(limit, "")


def _cores(cores: float) -> str:
    return "1 core" if cores == 1 else f"{number(cores).removesuffix('.0')} cores"
