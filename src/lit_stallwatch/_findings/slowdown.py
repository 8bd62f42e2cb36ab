"""The loop has become slower, and stayed so.

The window that a slowdown opens counts only the slower steps, so a stall that was there before gains more than is said.
"""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._words import duration, percent

_FIXES = {
    Part.DATA_WAIT: "Look at the storage and at other users of the machine's cores, and at what the dataset "
    "reaches then.",
    Part.CALLBACKS: "Look for a callback whose work grows, such as one that goes through all that it has gathered.",
    Part.LOGGING: "Look for a logger whose work grows, or whose server has become slow.",
    Part.OTHER: "Look for a list that grows at each step, and at other users of the machine.",
}
_COMPUTE_FIX = (
    "Look for larger inputs, layers that were unfrozen or a graph that is kept from step to step, and check "
    "nvidia-smi for throttling or another process."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    loop, since = evidence.times, evidence.times.slower_from
    if since is None:
        return
    later = np.arange(loop.steps) >= since
    before, after = (loop.base[loop.steady & rows].mean(axis=0, dtype=np.float64) for rows in (~later, later))
    part, rise = Part(int((after - before).argmax())), float(after.sum() - before.sum())
    if rise <= 0:
        return
    yield Finding(
        kind="slowdown",
        saved_ms=rise * int(later.sum()) / loop.steps,
        basis="measured",
        subject=part.key,
        title=f"The {loop.entry.name} loop has been slower since step {loop.numbers[since]}",
        message=f"At step {loop.numbers[since]} a step went from {duration(before.sum())} to {duration(after.sum())} "
        f"(+{percent(rise / before.sum())}), and stayed there. Most of that is {part.key}, which went from "
        f"{duration(before[part])} to {duration(after[part])}.",
        fix=_FIXES.get(part, _COMPUTE_FIX),
        changes="nothing",
    )


RULE = Rule(("slowdown",), find, adds_up=False, shortens_steps=False)
