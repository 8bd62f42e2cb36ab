"""Syncs, blocking copies and allocator calls."""

from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Replayed, Rule
from lit_stallwatch._findings.sync.libraries import find_in_libraries
from lit_stallwatch._findings.sync.retries import find_retries
from lit_stallwatch._findings.sync.traced import find_traced
from lit_stallwatch._findings.sync.untraced import find_untraced
from lit_stallwatch._model.report import Finding

_LESSON = (
    "Python only hands work to the GPU, which runs it later. A sync is a point where Python waits until the GPU has "
    "finished, and the GPU then stands idle until it is given more. Without the wait, Python stays ahead."
)


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    yield from (traced := list(find_traced(evidence)))
    if not any(each.finding.kind == "allocator" and each.finding.saved_ms for each in traced):
        yield from find_retries(evidence.times)
    yield from find_untraced(evidence)
    yield from find_in_libraries(evidence)


RULE = Rule(("sync", "blocking_copy", "allocator"), find, "sync_bound", needs_true_step=True, lesson=_LESSON)
