"""Compiled code runs in many pieces, and pays for entering each.

The saving leaves out what one graph would fuse, and code that the compiler gives up on, so it errs on the low side.
"""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.host_timeline import HostTimeline, Span, union, within
from lit_stallwatch._findings.rule import Replayed
from lit_stallwatch._findings.wasted_work.kind import KIND, at_first, line_at, on_the_host
from lit_stallwatch._findings.wasted_work.saving import Saving, can_be_priced
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.sampled_sites import site_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.trace import Role

ONE_GRAPH = Advice(
    "it breaks the compiled graph",
    "Keep tensors' values out of Python here: select with torch.where, and print or log outside the compiled code. "
    "With fullgraph=True, torch.compile names any break that is left.",
    "numerics",
    "x = torch.where(peak > limit, x / peak, x)  # in place of: if peak > limit: x = x / peak",
)
_MIN_PIECES, _MAX_SITES = 4, 3


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    compute = evidence.compute
    if not (compute.calls.graph_breaks and compute.host and can_be_priced(evidence)):
        return
    if (pieces := len(compute.host.compiled_spans("region")) / compute.steps) < _MIN_PIECES:
        return
    # Between the first piece of a pass and its last, all but the graphs' own code and the operators is overhead.
    spans = [
        span for kind in ("region", "backward") for span in _whole_passes(evidence, compute.host.compiled_spans(kind))
    ]
    working = _lasting_code(compute.host) + [each.span for _, each in compute.pieces() if "aten::" in each.name]
    working = [
        span
        for span, is_in in zip(working, within(spans, np.array([each[0] for each in working])), strict=True)
        if is_in
    ]
    saving = Saving(evidence)
    saving.shorten_host(spans, (1 - 1 / pieces) * (1 - _us(working) / _us(spans)))
    if saving.is_large():
        lines = [
            (line, each.reason) for each in compute.calls.graph_breaks if (line := line_at(evidence, each.location))
        ]
        sites = [site_of(line, ONE_GRAPH) for line, _ in lines[:_MAX_SITES]]
        finding = Finding(
            kind=KIND,
            subject="graph_breaks",
            title=f"Graph breaks cut the compiled code into {pieces:,.0f} pieces{at_first(sites)}",
            sites=sites,
            message="Each piece has its own guards and wrappers, in the forward and the backward pass."
            + "".join(f" The compiler's reason: {reason.rstrip('.')}." for _, reason in lines[:1]),
            fix=ONE_GRAPH.fix,
            changes=ONE_GRAPH.changes,
        )
        yield from saving.priced(finding)


def _lasting_code(host: HostTimeline) -> list[Span]:
    """What would be left of each graph's own code in a joined graph.

    Up to its first launch it checks its inputs and enters the device, and after its last it packs its outputs. The
    first launch goes too, as the kernels on both sides of a break are fused. A CPU's kernels leave no such marks.
    """
    launched = np.sort(host.trace.end[host.trace.rows(Role.LAUNCH)])
    lasting = []
    for span in host.compiled_spans("graph"):
        first, end = np.searchsorted(launched, span)
        lasting.append((float(launched[first]), float(launched[end - 1])) if first < end else span)
    return lasting


def _whole_passes(evidence: Evidence, spans: list[Span]) -> list[Span]:
    """Joins those that lie in one part of one step."""
    assert evidence.compute.host
    by_part: dict[int, Span] = {}
    for start, end in union(spans):
        part = int(np.searchsorted(evidence.compute.host.layout.part_start, start))
        by_part[part] = by_part.get(part, (start, end))[0], end
    return list(by_part.values())


def _us(spans: list[Span]) -> float:
    return sum(end - start for start, end in union(spans))


RULE = on_the_host(find, subjects=("graph_breaks",))
