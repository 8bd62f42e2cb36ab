"""Training stops while checkpoints are written."""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._advice.libraries import at_least
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import EVENT_FLOOR_MS, Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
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
    writes = times[times >= EVENT_FLOOR_MS]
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
        message=f"{counted(len(writes), 'checkpoint')} took {duration(float(writes.mean()))} each.",
        fix=fix,
        changes="training",
    )


RULE = Rule(("checkpoint",), find, "host_bound")
