"""Each epoch starts with a wait for its first batch."""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.data_wait.state import against_persistent_workers, states_of, with_states
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._statistics import EVENT_FLOOR_MS
from lit_stallwatch._words import counted, duration

_UNLESS_IT_CHANGES = "unless you change the dataset between epochs: workers that stay keep their old copy of it"


def find(evidence: Evidence) -> Iterator[Finding]:
    loop = evidence.times
    starts = np.flatnonzero(loop.first)[1:]
    if not len(starts):
        return
    # Between the epochs of a plain loop, only the wait for the loader is known to be the loader's.
    parts = [Part.DATA_WAIT, Part.OTHER] if loop.entry.framework == "lightning" else [Part.DATA_WAIT]
    before = np.bincount(loop.gap_steps, loop.gaps[:, parts].sum(axis=1), loop.steps + 1)[starts]
    ms = before + loop.first_fetch_excess[starts]
    loader = loop.entry.loader
    restarts = loader is not None and loader.workers > 0 and not loader.persistent_workers
    if np.median(ms) < EVENT_FLOOR_MS or not (restarts or len(ms) > 1):
        return
    unless = "" if states_of(evidence) is not None else f", {_UNLESS_IT_CHANGES}"
    finding = Finding(
        kind="epoch_start",
        saved_ms=float(ms.sum()) / loop.steps,
        basis="measured",
        title=f"Each epoch starts with a wait{' for the workers' * restarts}",
        message=f"At the start of {counted(len(ms), 'epoch')} the {loop.entry.name} loop waited "
        f"{duration(float(ms.mean()))} for its first "
        f"batch{', while the workers were started again' if restarts else ''}.",
        fix=f"Give the DataLoader persistent_workers=True{unless}."
        if restarts
        else "Do less when an epoch starts (new loaders, shuffle buffers, opening files), or make epochs longer.",
        changes="numerics" if restarts else "training",
        advised={"persistent_workers": True} if restarts else {},
    )
    if restarts and (states := against_persistent_workers(evidence)):
        finding = with_states(finding, states, "Don't keep the workers between epochs yet")
    yield finding


RULE = Rule(("epoch_start",), find, "data_bound", is_between_steps=True)
