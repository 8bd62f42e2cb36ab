"""A new finding. Such a file goes in `_findings/`, and its `RULE` in `RULES` there.

The saving, severity, ranking and joint figure follow from `saved_ms`. To price a fix on a GPU, give
`evidence.traced.replay.gain_ms()` some changes from `_replay/changes.py`, and yield `Replayed(finding, changes)`.
"""

from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding


def find(evidence):
    parts = evidence.figures.breakdown_ms
    if (excess_ms := (parts["optimizer"] or 0) - (parts["forward"] or 0)) > 1:
        title = "The optimizer takes longer than the forward pass"
        yield Finding(kind="slow_optimizer", saved_ms=excess_ms, basis="measured", title=title, message="", fix="")


RULE = Rule(("slow_optimizer",), find, verdict="host_bound")
