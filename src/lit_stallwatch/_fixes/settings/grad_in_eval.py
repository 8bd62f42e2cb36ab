"""Evaluating without recording gradients."""

from dataclasses import replace

from lit_stallwatch._evidence.compute import line_of
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    Estimate,
    replayed_offer,
)
from lit_stallwatch._fixes.fix import Offer
from lit_stallwatch._fixes.sampled_sites import site_of
from lit_stallwatch._fixes.settings.setting import Kind, Setting
from lit_stallwatch._model.steps import Part

_RECORDING_SHARE = 0.3  # an estimate: of the host's time for an operator, what goes on its autograd node
_MIN_NODES_IN_A_STEP = 3  # fewer may be a metric's or a logger's, and cost nothing


class GradInEval(Setting):
    name = "grad_in_eval"
    kind = Kind.MISTAKE
    advice = Advice(
        "recording gradients",
        "Evaluate under torch.no_grad(), unless you use these gradients.",
        "numerics",
        "with torch.no_grad():\n    outputs = model(inputs)",
    )

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, loop, replay = evidence.compute, evidence.times, evidence.traced.replay
        nodes = sum(end - first for first, end, _, _ in compute.calls.nodes)
        evaluates = loop.entry.name != "train" or compute.calls.training is False
        if not evaluates or nodes < _MIN_NODES_IN_A_STEP or any(each.is_node for each in compute.operators):
            return None
        line = next(filter(None, (line_of(each) for each in compute.operators if each.makes_node)), None)
        sites = [site_of(line, self.advice)] if line else []
        title = "Gradients are recorded in evaluation"
        why = (
            f"Each step makes {nodes:,} autograd nodes, and no backward pass uses them. They take the host's time, "
            "keep every activation in memory, and rule out the fast paths that some modules have for inference."
        )
        if replay:
            (estimate := Estimate(replay)).scale_host(Part.FORWARD, 1 - _RECORDING_SHARE)
            return replace(replayed_offer(replay, estimate.changes, title, why), sites=sites)
        kernels_us = sum(piece.us for _, piece in compute.pieces() if piece.counted or compute.on_gpu)
        host_ms = max(float(loop.mean(loop.base)[Part.FORWARD]) - compute.per_step_ms(kernels_us), 0)
        return Offer(why, _RECORDING_SHARE * host_ms, title=title, sites=sites)
