"""Python's garbage collector pauses the loop."""

from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import GC
from lit_stallwatch._statistics import RUN_FLOOR_MS, without_one_off
from lit_stallwatch._words import counted, duration


def find(evidence: Evidence) -> Iterator[Finding]:
    loop = evidence.times
    pause = loop.pauses[GC]
    ms, exposed = pause.ms[loop.past_start], pause.exposed_ms[loop.past_start]
    if ms.sum() < RUN_FLOOR_MS:
        return
    # One long pause says nothing of how often it will come.
    recurs = ms.sum() - ms.max() >= RUN_FLOOR_MS
    yield Finding(
        kind="gc",
        saved_ms=float(without_one_off(exposed).sum()) / loop.steps if recurs else None,
        basis="measured" if recurs else None,
        title="Python's garbage collector pauses the loop",
        message=f"Garbage collection paused {counted(int((ms > 0).sum()), 'step')}, for {duration(ms.sum())} in "
        f"all and {duration(ms.max())} at the longest. A full collection visits every live Python object.",
        fix="Call gc.collect() and gc.freeze() once the model and data are loaded, and make fewer reference cycles "
        "in the step.",
        changes="nothing",
    )


RULE = Rule(("gc",), find, "host_bound")
