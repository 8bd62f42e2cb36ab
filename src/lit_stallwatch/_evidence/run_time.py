"""Where the whole of a live run's time has gone."""

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.journal import RankJournal
from lit_stallwatch._model.samples import SetUp
from lit_stallwatch._model.steps import GAP, Part

_NAMES = {"train": "training", "validate": "validation", "test": "testing", "predict": "prediction"}


def split_run(journal: RankJournal, loops: list[LoopTimes]) -> dict[str, float] | None:
    """The values add up to the run. `other` is the opening and closing of windows, and shut-down."""
    if not loops:
        return None
    parts_ms = journal.table.device_ms.astype(np.float64)
    row_ms = parts_ms.sum(axis=1) - parts_ms[:, Part.CHECKPOINT]
    first_step = int(np.argmin(journal.table.flagged(GAP)))
    split = dict.fromkeys(("start_up", "training", "validation", "checkpoints", "epoch_boundaries"), 0.0)
    split["start_up"], split["checkpoints"] = row_ms[:first_step].sum(), parts_ms[:, Part.CHECKPOINT].sum()
    for loop in loops:
        name = _NAMES.get(loop.entry.name, loop.entry.name)
        gaps_ms = row_ms[loop.gap_rows[loop.gap_rows > first_step]].sum()
        excess_ms = max(row_ms[loop.rows[: loop.start_up]].sum() - loop.start_up * loop.step_ms, 0)
        split["start_up"] += excess_ms
        split[name] = split.get(name, 0.0) + row_ms[loop.rows].sum() - excess_ms
        split["epoch_boundaries" if name == "training" else name] += gaps_ms
    split["other"] = max(parts_ms.sum() - sum(split.values()), 0)
    split["start_up"] += sum(entry.ms for entry in journal.entries(SetUp))
    return {name: float(ms) for name, ms in split.items()}
