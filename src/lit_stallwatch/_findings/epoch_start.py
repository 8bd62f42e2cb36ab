"""Each epoch starts with a wait for its first batch."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes.loader.dataset_state import against_persistent_workers, with_states
from lit_stallwatch._fixes.loader.persistent_workers import PersistentWorkers
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._statistics import EVENT_FLOOR_MS
from lit_stallwatch._words import counted, duration


def find(evidence: Evidence) -> Iterator[Finding]:
    loop = evidence.times
    starts = np.flatnonzero(loop.first)[1:]
    if not len(starts):
        return
    # Between the epochs of a plain loop, only the wait for the loader is known to be the loader's.
    parts = [Part.DATA_WAIT, Part.OTHER] if loop.entry.framework == "lightning" else [Part.DATA_WAIT]
    before = np.bincount(loop.gap_steps, loop.gaps[:, parts].sum(axis=1), loop.steps + 1)[starts]
    ms = before + loop.first_fetch_excess[starts]
    keep_workers = PersistentWorkers().for_epoch_start(evidence)
    if np.median(ms) < EVENT_FLOOR_MS or not (keep_workers or len(ms) > 1):
        return
    waited = f"At the start of {counted(len(ms), 'epoch')} the {loop.entry.name} loop waited {duration(ms.mean())}"
    finding = Finding(
        kind="epoch_start",
        saved_ms=float(ms.sum()) / loop.steps,
        basis="measured",
        title="Each epoch starts with a wait",
        message=f"{waited} for its first batch.",
        fix="Do less when an epoch starts (new loaders, shuffle buffers, opening files), or make epochs longer.",
        changes="training",
    )
    if keep_workers:
        message = f"{waited} for its first batch, while the workers were started again."
        finding = replace(finding, title=f"{finding.title} for the workers", message=message, **keep_workers._asdict())
        if states := against_persistent_workers(evidence):
            finding = with_states(finding, states, "Don't keep the workers between epochs yet")
    yield finding


RULE = Rule(("epoch_start",), find, "data_bound", is_between_steps=True)
