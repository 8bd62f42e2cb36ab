"""Starting the job without CUDA_LAUNCH_BLOCKING."""

import os

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    Estimate,
    replayed_offer,
)
from lit_stallwatch._fixes.fix import Offer
from lit_stallwatch._fixes.settings.setting import Kind, Switch
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project

_VARIABLE = "CUDA_LAUNCH_BLOCKING"
_BLOCKED_US = 9.0  # from one job on an H100: what a launch that waits takes beyond its kernel


class LaunchBlocking(Switch):
    name = "launch_blocking"
    kind = Kind.DEBUGGING
    label = f"No {_VARIABLE}"
    advice = Advice(_VARIABLE, f"Start the job without {_VARIABLE}=1, except while you debug.", "nothing")
    variables = (_VARIABLE,)

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, replay = evidence.compute, evidence.traced.replay
        if not (compute.on_gpu and compute.settings and compute.settings.launch_blocking):
            return None
        title = f"{_VARIABLE} is on"
        why = "The host waits for each kernel before it launches the next, so the two never work at once."
        if not replay:
            return Offer(why, min(compute.total_ms, evidence.times.step_ms / 2), title=title)
        estimate, actions = Estimate(replay), replay.graph.actions
        for part in Part:
            waited_us = sum(each.work.us + _BLOCKED_US for each in actions if each.work and each.part == part)
            estimate.scale_host(part, max(1 - waited_us / max(estimate.host_us(part), 1e-9), 0))
        return replayed_offer(replay, estimate.changes, title, why)

    def write(self, project: Project, finding: Finding) -> Change | None:
        return Change(unset=(_VARIABLE,), to_set=f"Unset {_VARIABLE}") if os.environ.get(_VARIABLE) == "1" else None
