"""Switching anomaly detection off."""

from collections.abc import Iterator

import numpy as np

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.operators import ANOMALY_CHECKS
from lit_stallwatch._evidence.spots import total_ms
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    Estimate,
    replayed_offer,
)
from lit_stallwatch._fixes.fix import Advised, Offer
from lit_stallwatch._fixes.settings.setting import Kind, Line, Switch
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.steps import COMPUTE, Part
from lit_stallwatch._replay.changes import removing
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

_MAX_SHARE_OF_PART = 0.9  # samples are taken in slowed steps, and may claim more than the part takes


class AnomalyMode(Switch):
    name = "anomaly_mode"
    kind = Kind.DEBUGGING
    label = "No anomaly detection"
    advice = Advice("anomaly detection", "Switch it off, except while you look for a NaN.", "nothing")
    functions = ("set_detect_anomaly",)
    keywords = ("detect_anomaly",)

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, replay = evidence.compute, evidence.traced.replay
        if not (compute.calls.anomaly_mode or _checks_gradients(compute)):
            return None
        title = "Anomaly detection is on"
        why = "Each operator records its Python stack, and each gradient is checked for NaN."
        host_ms, stacks_ms = evidence.times.mean(evidence.times.host), _recording_stacks_ms(evidence)
        checks = [piece for each, piece in compute.pieces() if each.is_node and piece.name in ANOMALY_CHECKS]
        if not replay:
            stacks_ms[Part.BACKWARD] += compute.per_step_ms(sum(piece.us for piece in checks))
            saved_ms = sum(min(ms, _MAX_SHARE_OF_PART * host_ms[part]) for part, ms in stacks_ms.items())
            return Offer(why, saved_ms, title=title)
        estimate, actions = Estimate(replay), replay.graph.actions
        is_check = [bool(each.context and each.context.node and each.context.op in ANOMALY_CHECKS) for each in actions]
        for piece in checks:
            estimate.remove(piece)
        estimate.scale_host(np.array(is_check), 0)
        for part, ms in stacks_ms.items():
            estimate.scale_host(part, 1 - min(ms / max(host_ms[part], 1e-9), _MAX_SHARE_OF_PART))
        waits = (each.stall for each, check in zip(actions, is_check, strict=True) if check and each.wait)
        return replayed_offer(replay, estimate.changes | removing(waits), title, why)

    def lines(self, setup: Setup) -> Iterator[Line]:
        yield from super().lines(setup)
        yield from map(Line, setup.sources.calls_to("detect_anomaly"))  # no argument turns this one off

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        import torch

        undo.enter_context(torch.autograd.set_detect_anomaly(False))


def _checks_gradients(compute: Compute) -> bool:
    """For a trace file, which doesn't say what mode it was in."""
    nodes = [each for each in compute.operators if each.is_node]
    checking = [each for each in nodes if any(piece.name == "aten::_is_any_true" for piece in each.pieces)]
    return 2 * len(checking) > len(nodes) > 0


def _recording_stacks_ms(evidence: Evidence) -> dict[Part, float]:
    samples, steps = evidence.sampled.samples, evidence.sampled.steps
    recording = [each for each in samples if any(line.module.endswith("traceback") for line in each.stack.called)]
    return {part: total_ms(each for each in recording if each.stack.part == part) / steps for part in COMPUTE}
