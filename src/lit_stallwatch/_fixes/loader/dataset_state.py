"""What a dataset's state means for advice on its loader's workers."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._fixes.sampled_sites import place_of, site_at
from lit_stallwatch._model.journal import Loader
from lit_stallwatch._model.report import Effect, Finding, most_changed
from lit_stallwatch._model.samples import DatasetStates, State, StateKind
from lit_stallwatch._model.steps import Part

_NEGLIGIBLE_SHARE_OF_FIRST_WAIT = 0.1  # for the epochs after the first
_MIN_LATER_STEPS = 10
_MAX_STATES_SHOWN = 2  # the log has room for three lines, and one of them is the slow line


class _Words(NamedTuple):
    harm: str
    fix: str
    changes: Effect


_OR_FORK = 'On Linux, you can start the script with multiprocessing.set_start_method("fork") instead.'
_WORDS: dict[StateKind, _Words] = {
    "generator": _Words(
        "{it} holds a random generator. Workers copy it, so they all draw the same numbers, and again in each epoch.",
        "Draw from the global generator of torch, NumPy or random, which torch seeds for each worker.",
        "numerics",
    ),
    "file": _Words(
        "{it} is open before workers start. They share its position, and can read each other's rows.",
        "Open it inside __getitem__, or once in each process: whenever os.getpid() has changed.",
        "nothing",
    ),
    "cache": _Words(
        "{it} is a cache that fetching fills. Each worker fills a copy of its own. Workers that end lose it, which can "
        "make the whole run slower. In workers that stay it can grow, or repeat an augmentation.",
        "Fill it before training, in parallel if you can. If it holds all the data, only the first epoch waits.",
        "nothing",
    ),
    "disk_cache": _Words(
        "Fetching fills a cache on disk{at}, so this wait may end with the first epoch.",
        "Fill the cache ahead of time, or measure again once it is full.",
        "nothing",
    ),
    "overwritten": _Words(
        "{it} is overwritten by fetches, and a later fetch may read it. Each worker sees only its own.",
        "If each sample sets it anew, keep it in a local variable, or set it on a copy of its object.",
        "nothing",
    ),
    "value": _Words(
        "{it} changes with the fetches. Each worker changes only a copy of its own.",
        "Work it out from the sample's index, or return it with the sample.",
        "training",
    ),
    "stream": _Words(
        "This IterableDataset{at} doesn't split its work, so every sample comes once for each worker.",
        "Split it among the workers, by torch.utils.data.get_worker_info().",
        "training",
    ),
    "device": _Words(
        "Fetching uses the GPU{at}, which a forked worker can't.",
        "Return tensors on the CPU and move each batch in the loop, or index whole batches on the GPU.",
        "nothing",
    ),
    "unguarded": _Words(
        "Workers are not forked here, so each would run the script again{at}.",
        f'Put its work under if __name__ == "__main__":. {_OR_FORK}',
        "nothing",
    ),
    "unpicklable": _Words(
        "{it} can't be pickled, which it must be for workers that are not forked.",
        f"Make it one that can, such as a function or class at the top level of a file. {_OR_FORK}",
        "nothing",
    ),
    "changed_in_steps": _Words(
        "{it} is changed by the loop during an epoch. Workers keep the copy that they started with.",
        "Keep it in shared memory, such as a tensor after share_memory_(), and change it in place.",
        "training",
    ),
    "changed_between_epochs": _Words(
        "{it} may be changed between epochs. Workers that stay keep the copy that they started with.",
        "Keep it in shared memory, such as a tensor after share_memory_(), and change it in place.",
        "nothing",
    ),
    "unread_source": _Words(
        "There is too much source to check that the loop never changes the dataset.",
        "If it never does, workers may stay from one epoch to the next.",
        "numerics",
    ),
}
_ONLY_AGAINST_STAYING = ("changed_between_epochs", "unread_source")
_AGAINST_STAYING = (*_ONLY_AGAINST_STAYING, "changed_in_steps", "value", "cache", "overwritten")


def states_of(evidence: Evidence) -> list[State] | None:
    """None where no dataset was looked at."""
    entry = evidence.journal and evidence.journal.latest(DatasetStates, evidence.times.entry.name)
    return entry.states if entry else None


def against_more_workers(evidence: Evidence) -> list[State]:
    loader = evidence.times.entry.loader
    return [state for state in states_of(evidence) or () if _rules_out_more_workers(state, loader)]


def against_persistent_workers(evidence: Evidence) -> list[State]:
    return [state for state in states_of(evidence) or () if state.kind in _AGAINST_STAYING]


def waits_only_at_first(evidence: Evidence) -> bool:
    """As it does where a cache fills."""
    times = evidence.times
    starts, wait_ms = np.flatnonzero(times.first)[1:], times.base[:, Part.DATA_WAIT]
    if not len(starts) or times.steps - starts[0] < min(starts[0], _MIN_LATER_STEPS):
        return False
    first_ms, later_ms = wait_ms[1 : starts[0]], wait_ms[starts[0] :]
    return len(first_ms) > 1 and float(later_ms.mean()) < _NEGLIGIBLE_SHARE_OF_FIRST_WAIT * float(np.median(first_ms))


def with_states(finding: Finding, states: list[State], verdict: str) -> Finding:
    """Puts the states' lines and fixes first. `verdict` names the setting that they rule out."""
    states = sorted(states, key=lambda state: list(_WORDS).index(state.kind))[:_MAX_STATES_SHOWN]
    fixes = [f"{_harm(state)} {_WORDS[state.kind].fix}" for state in states]
    fixes[0] = f"{verdict}: {fixes[0] if states[0].name else fixes[0][0].lower() + fixes[0][1:]}"
    changes = [_WORDS[state.kind].changes for state in states]
    sites = [
        site_at(state.line, fix, op="the dataset's state", changes=its_changes)
        for state, fix, its_changes in zip(states, fixes, changes, strict=True)
        if state.line and state.kind != "stream"  # no one line of a stream is at fault
    ]
    return replace(
        finding,
        basis="bound",
        sites=[*sites, *finding.sites],
        fix=" ".join([*fixes, *(f"For the slowest line: {site.fix}" for site in finding.sites[:1])]),
        changes=most_changed(changes),
        advised={},
        timeline=None,
    )


def _rules_out_more_workers(state: State, loader: Loader | None) -> bool:
    if state.kind in ("cache", "overwritten", "device") and loader and loader.workers:
        # Workers that run can use the GPU, and those that end with each epoch lose what they keep already.
        return state.kind != "device" and loader.persistent_workers
    return state.kind not in _ONLY_AGAINST_STAYING


def _harm(state: State) -> str:
    at = f" at {place_of(state.line)}" if state.line else ""
    made = f" (from {place_of(state.made_at)})" if state.made_at and state.made_at != state.line else ""
    return _WORDS[state.kind].harm.format(it=f"{state.name}{at}{made}", at=at)
