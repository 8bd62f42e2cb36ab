"""Chooses the fix for a loader whose batches have been sampled, and says what that fix leaves of the step."""

from typing import NamedTuple

from lit_stallwatch._advice import slow_code
from lit_stallwatch._evidence.batch_profile import BatchProfile
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.data_wait.lines import advise_line, name_of
from lit_stallwatch._findings.data_wait.settings import (
    Advised,
    advise,
    before_more_workers,
    changed_by_workers,
    in_bursts,
    pinning,
    setting,
    with_pinning,
)
from lit_stallwatch._findings.data_wait.workers import Plan, WorkerModel
from lit_stallwatch._findings.sampled_sites import site_at
from lit_stallwatch._model.report import Effect, Finding, most_changed
from lit_stallwatch._model.samples import LoaderProfile
from lit_stallwatch._words import duration, number, percent

_WIDER = 1.5  # a choice: a mask that leaves out fewer cores than this is someone's deliberate reserve
_MANY_THREADS = 1.5  # a choice: the threads of ours and of torch's in a worker add far less than half a core
_HARDLY_WAITS = 0.1  # of a batch's computing. A choice: a spare worker could fill only that much of a core
_SIDE_ISSUE = 0.2  # a choice: a gain under this share of the slowest line's time must not stand for the whole finding


class Remedy(NamedTuple):
    fix: str
    changes: Effect | None
    step_ms: float | None  # once it is applied. None where it takes new code, whose speed can't be known
    batches_ms: float = 0.0  # how often a step's batches then come
    cause: str = ""  # what the message should add
    mistake: Finding | None = None  # a setting that crowds the cores. `step_ms` is then what its fix leaves
    advised: Advised = {}


def choose_remedy(evidence: Evidence, profile: BatchProfile, ready_ms: float, uncrowded_ms: float) -> Remedy:
    """The two times are of a step whose batch is waiting: as the cores are shared now, and with a core to itself."""
    facts, fetches, entry, first = profile.facts, evidence.fetches, evidence.times.entry, profile.spots[0]
    advice = advise_line(first)
    cheaper = Remedy(f"For {name_of(first)}: {advice.fix}", advice.changes, None)
    if advice is slow_code.TENSOR_ROWS:
        return Remedy(advice.fix, advice.changes, ready_ms, advised={"index_by_batch": True})
    if advice is slow_code.KEEP_THE_ITERATOR:
        return Remedy(advice.fix, advice.changes, ready_ms + fetches.ready_ms)
    if not facts or in_bursts(fetches, facts.loader.workers) or (facts.loader.workers and not fetches.starved):
        computes = profile.waiting_ms < _HARDLY_WAITS * profile.computing_ms
        fix, changes, advised = advise(
            fetches, entry, int(profile.cores), fetches.step_ms - ready_ms, computes=computes
        )
        only_new_code_helps = entry.loader and not (advised or entry.loader.restarts_each_step)
        step_ms = None if only_new_code_helps else ready_ms
        return Remedy(f"{fix} {cheaper.fix}", most_changed([changes, advice.changes]), step_ms, advised=advised)
    if not profile.for_workers:
        return cheaper._replace(fix=f"{cheaper.fix} {pinning(entry) if facts.loader.workers else ''}".strip())

    workers, cores = facts.loader.workers, profile.cores
    model = WorkerModel(profile, facts, fetches, entry, uncrowded_ms)
    if profile.saturated and workers > cores and facts.machine.unpinned_cores >= _WIDER * cores:
        return _widen(evidence, facts, cores, model.best(facts.machine.unpinned_cores), cheaper)
    if profile.saturated and profile.threads > _MANY_THREADS:
        return _fewer_threads(profile, workers, cheaper)
    plan = model.best(cores)
    gain_ms = fetches.step_ms - plan.step_ms
    if plan.workers == workers or gain_ms < evidence.warn_ms or not model.has_room:
        limit = _limit(plan.limit if model.has_room else "shared memory", cores)
        return cheaper._replace(cause=f"More workers would gain next to nothing{limit}.")
    if first in profile.in_loop and gain_ms < _SIDE_ISSUE * first.ms:
        cause = f"More workers would gain only {duration(gain_ms)} a step, as the loop does most of this work itself."
        return cheaper._replace(cause=cause)
    fix = f"Set {setting('num_workers', entry)}={plan.workers} (it is {workers})."
    if plan.workers > cores:
        fix += f" That is more than your {_cores(cores)}, as they mostly wait, and holds if the storage keeps up."
    fix += before_more_workers(facts.loader)
    if plan.limit:
        fix += (
            f" More would not help{_limit(plan.limit, cores)}. The loader would still cost "
            f"{duration(plan.batches_ms - plan.loop_ms)} a step, so make it cheaper too."
        )
    return Remedy(
        " ".join(filter(None, [fix, pinning(entry), cheaper.fix])),
        changed_by_workers(facts.loader),
        plan.step_ms,
        plan.batches_ms,
        advised=with_pinning({"num_workers": plan.workers}, entry),
    )


def _widen(evidence: Evidence, facts: LoaderProfile, cores: float, plan: Plan, cheaper: Remedy) -> Remedy:
    more = plan.workers > facts.loader.workers
    fix = (
        "If the other cores are yours to use, widen the workers' affinity: call "
        "os.sched_setaffinity(0, range(os.cpu_count())) in the DataLoader's worker_init_fn."
    )
    fix += f" Then set {setting('num_workers', evidence.times.entry)}={plan.workers}." * more
    changes = changed_by_workers(facts.loader) if more else "nothing"
    mistake = Finding(
        kind="setting",
        subject="cpu_affinity",
        title=f"The loader's {facts.loader.workers} workers share {_cores(cores)}",
        sites=[site_at(line, fix, op="sets an affinity mask", changes=changes) for line in facts.affinity_lines],
        message=f"A CPU affinity mask keeps them from the {_cores(facts.machine.unpinned_cores)} that this process "
        "could use, so more workers would buy nothing."
        + " The mask may come from taskset, KMP_AFFINITY or OMP_PROC_BIND."
        * (not facts.affinity_lines),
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
