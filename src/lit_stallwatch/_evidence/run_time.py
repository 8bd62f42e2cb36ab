"""Where the whole of a live run's time has gone."""

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._model.journal import RankJournal
from lit_stallwatch._model.samples import SetUp
from lit_stallwatch._model.steps import GAP, OURS, Part

_NAMES = {"train": "training", "validate": "validation", "test": "testing", "predict": "prediction"}
_MIN_OWN_SHARE = 0.001  # of the run. Less counts as `other`


def split_run(journal: RankJournal, loops: list[Evidence]) -> dict[str, float] | None:
    """The values add up to the run. `stallwatch` is windows and our work between steps, and `other` is shut-down."""
    if not loops:
        return None
    parts_ms = journal.table.device_ms.astype(np.float64)
    row_ms = parts_ms.sum(axis=1) - parts_ms[:, Part.CHECKPOINT]
    first_step, is_ours = int(np.argmin(journal.table.flagged(GAP))), journal.table.flagged(OURS)
    own_ms, row_ms = row_ms[is_ours].sum(), np.where(is_ours, 0, row_ms)
    split = dict.fromkeys(("start_up", "training", "validation", "checkpoints", "epoch_boundaries"), 0.0)
    split["start_up"], split["checkpoints"] = row_ms[:first_step].sum(), parts_ms[:, Part.CHECKPOINT].sum()
    for evidence in loops:
        loop, series = evidence.times, evidence.figures.series
        name = _NAMES.get(loop.entry.name, loop.entry.name)
        gaps_ms = row_ms[loop.gap_rows[loop.gap_rows > first_step]].sum()
        steps_ms = loop.measured.sum(axis=1, dtype=np.float64) - loop.measured[:, Part.CHECKPOINT]
        beyond_ms = steps_ms - loop.mean(steps_ms)
        start_up_ms = max(beyond_ms[: loop.start_up].sum(), 0)
        windows = series.windows if series else []
        slowed_ms = sum(max(beyond_ms[max(first, loop.start_up) : end].sum(), 0) for first, end in windows)
        own_ms += slowed_ms + row_ms[loop.rows].sum() - steps_ms.sum()
        split["start_up"] += start_up_ms
        split[name] = split.get(name, 0.0) + steps_ms.sum() - start_up_ms - slowed_ms
        split["epoch_boundaries" if name == "training" else name] += gaps_ms
    if own_ms > _MIN_OWN_SHARE * parts_ms.sum():
        split["stallwatch"] = own_ms
    split["other"] = max(parts_ms.sum() - sum(split.values()), 0)
    split["start_up"] += sum(entry.ms for entry in journal.entries(SetUp))
    return {name: float(ms) for name, ms in split.items()}
