"""Training stops while checkpoints are written."""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes.estimate import large_enough
from lit_stallwatch._fixes.sampled_sites import site_at
from lit_stallwatch._fixes.syncs.libraries import at_least
from lit_stallwatch._model.report import Finding, Site
from lit_stallwatch._model.samples import SavedAt
from lit_stallwatch._model.steps import Part
from lit_stallwatch._statistics import EVENT_FLOOR_MS
from lit_stallwatch._words import counted, duration

_FIXES = {
    "lightning": "Save at a longer interval.",
    "transformers": "Save at a longer interval (save_steps). save_only_model=True is quicker too, but training "
    "can't resume from such a checkpoint.",
    None: "Save at a longer interval. To write in the background, first copy every tensor of the state: the next "
    "step changes them in place.",
}
# By whether Lightning is at least 2.5.4, which is the first to copy the weights before it writes them.
_IN_THE_BACKGROUND = {
    True: " Or save in the background, with Trainer(plugins=[AsyncCheckpointIO()]), if the GPU has room for a copy.",
    False: " Upgrade Lightning to 2.5.4 or later before you save in the background: this version would mix the "
    "weights of several steps in one file.",
    None: "",
}


def find(evidence: Evidence) -> Iterator[Finding]:
    loop = evidence.times
    times = np.r_[loop.base[loop.past_start, Part.CHECKPOINT], loop.gaps[:, Part.CHECKPOINT]]
    in_most_steps = large_enough(float(np.median(loop.base[:, Part.CHECKPOINT])), loop.step_ms)
    writes = times[times > 0 if in_most_steps else times >= EVENT_FLOOR_MS]
    if not len(writes):
        return
    fix = _FIXES.get(loop.entry.framework, _FIXES[None])
    if loop.entry.framework == "lightning":
        fix += _IN_THE_BACKGROUND[at_least(evidence.code.versions, "lightning", "2.5.4")]
    yield Finding(
        kind="checkpoint",
        saved_ms=float(writes.sum()) / loop.steps if len(writes) > 1 else None,
        basis="measured" if len(writes) > 1 else None,
        title="Training stops while checkpoints are written",
        sites=_lines(evidence, fix),
        message=f"{counted(len(writes), 'checkpoint')} took {duration(float(writes.mean()))} each.",
        fix=fix,
        changes="training",
    )


def _lines(evidence: Evidence, fix: str) -> list[Site]:
    """The user's own calls of `torch.save`."""
    latest = {each.line: each for each in evidence.journal.entries(SavedAt)} if evidence.journal else {}
    whole_ms = float(evidence.journal.table.host_ms[:, Part.CHECKPOINT].sum()) if evidence.journal else 0
    whole_ms = max(whole_ms, sum(each.ms for each in latest.values()), 1e-9)
    return [
        site_at(each.line, fix, op="torch.save", share=each.ms / whole_ms, changes="training")
        for each in sorted(latest.values(), key=lambda each: -each.ms)
    ]


RULE = Rule(("checkpoint",), find, "host_bound")
