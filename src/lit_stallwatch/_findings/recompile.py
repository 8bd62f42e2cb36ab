"""`torch.compile` compiles again after start-up."""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import COMPILE
from lit_stallwatch._words import counted, duration


def find(evidence: Evidence) -> Iterator[Finding]:
    loop = evidence.times
    pause = loop.pauses[COMPILE]
    steps = np.flatnonzero((pause.ms > 0) & loop.past_start)
    if not len(steps):
        return
    recurs = len(steps) > 1
    yield Finding(
        kind="recompile",
        saved_ms=float(pause.exposed_ms[steps].sum()) / loop.steps if recurs else None,
        basis="measured" if recurs else None,
        title="torch.compile compiles again in the middle of the run",
        message=f"There were {counted(len(steps), 'recompile')} after start-up, which took "
        f"{duration(pause.ms[steps].sum())}. The last was in step {loop.numbers[steps[-1]]}.",
        fix="Run once with TORCH_LOGS=recompiles to see what changes. For sizes that vary, compile with "
        "dynamic=True, or pad them to a few values if the model masks its padding.",
        changes="numerics",
    )


RULE = Rule(("recompile",), find, "host_bound", shortens_steps=False)
