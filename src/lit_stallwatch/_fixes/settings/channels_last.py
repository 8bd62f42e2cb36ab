"""Keeping images with their channels last."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.gpu_speeds import HALF
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._evidence.work import Kind as Work
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    Estimate,
    offer_alone,
)
from lit_stallwatch._fixes.fix import IMPORTS_US, Advised, Offer
from lit_stallwatch._fixes.settings.setting import Obstacle, Risk, Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._model.script_layout import Model, ModelName
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import for_each_model
from lit_stallwatch._source.project import Project
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

CHANGES_LAYOUT = re.compile(r"nchwToNhwc|nhwcToNchw")  # in the name of a kernel
_BATCH_NORM_SHARE = {"float32": 0.75, "half": 0.47}  # of its time with channels first, for library models on an H100
_LAYOUT = "memory_format=torch.channels_last"
_WITH_STATE = "lit_stallwatch.in_channels_last({})"


class ChannelsLast(Setting):
    name = "channels_last"
    advice = Advice(
        "the channels_last layout",
        "Keep images with their channels last, as the GPU's convolutions need them.",
        "numerics",
        f"model.to({_LAYOUT})",
        condition="Weights and convolutions' outputs are then not contiguous: a .view() of one must become .reshape(), "
        "and safetensors' save_file raises unless it is given each weight's .contiguous().",
    )
    needs_gpu = True
    intrusion = 2

    def is_in_use(self, compute: Compute) -> bool:
        """Then the layout is changed for hardly any convolution."""
        pieces = [piece for _, piece in compute.pieces() if piece.counted and piece.counted.kind is Work.CONVOLUTION]
        in_that_layout = [piece for piece in pieces if any("nhwc" in kernel for _, kernel, _ in piece.launches)]
        return sum(map(_changes_layout, pieces)) < len(in_that_layout) / 4

    def may_help(self, setup: Setup) -> bool:
        return (
            setup.on_gpu
            and not (setup.is_compiled or setup.framework == "transformers")
            and bool({"aten::conv2d", "aten::conv_transpose2d"} & setup.operators)
        )

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """Hugging Face's Trainer may save with safetensors, so a rehearsal would refuse it."""
        return () if project.framework == "transformers" else super().findings_to_try(results, project)

    def offer(self, evidence: Evidence) -> Offer | None:
        compute = evidence.compute
        changes_layout = any(_changes_layout(piece) for _, piece in compute.pieces())
        if not changes_layout or compute.is_compiled or self.is_in_use(compute):
            return None
        why = "Convolutions change the layout of their images on the way in, and back on the way out."
        return offer_alone(evidence, why, partial(_estimate, compute))

    def obstacles(self, setup: Setup) -> Iterator[Obstacle]:
        if call := setup.sources.strict_safetensors_save():
            yield Obstacle(Risk.NEEDS_A_CHANGE, f"This job saves with safetensors at {call.place}.")
        if setup.optimizers and setup.may_resume:  # fusing may be advised beside it
            words = (
                "A fused optimizer goes wrong with the state from an older checkpoint, which has the other layout: "
                "call lit_stallwatch.in_channels_last(model) instead."
            )
            is_fused = any(each.made_fused or each.is_fused for each in setup.optimizers)
            is_written_for_that = setup.sources.may_resume
            yield Obstacle(Risk.NEEDS_A_CHANGE if is_fused and not is_written_for_that else Risk.UNKNOWN, words)

    def write(self, project: Project, finding: Finding) -> Change | None:
        """A script's own flag comes first, as it may give the inputs that layout too."""

        def line(_: Model, name: ModelName) -> str:
            return f"torch.nn.Module.to({name.text}, {_LAYOUT})" if name.has_own_to else f"{name.text}.to({_LAYOUT})"

        models = [each for each in project.layout.models if each.has_convolutions]
        flag = project.origins.set_flag(self.name, True)
        if not project.sources.may_resume:
            return flag or for_each_model(project, models, "torch", line)
        change = for_each_model(project, models, "lit_stallwatch", lambda _, name: _WITH_STATE.format(name.text))
        return change and change + (flag or Change()) + Change(note=IMPORTS_US)

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        import torch

        weights = [each for model in job.models for each in model.parameters() if each.dim() == 4]
        weights = [each for each in weights if each.is_contiguous()]
        undo.callback(_lay_out, job, weights, torch.contiguous_format)
        _lay_out(job, weights, torch.channels_last)


def _lay_out(job: LiveJob, weights: list[Any], layout: Any) -> None:
    """A fused optimizer goes through a weight, its gradient and its state side by side, so they all get the layout."""
    for weight in weights:
        states = [value for each in job.optimizers for value in each.state.get(weight, {}).values()]
        for tensor in (weight, weight.grad, *states):
            if getattr(tensor, "shape", None) == weight.shape:
                tensor.data = tensor.data.to(memory_format=layout)


def _changes_layout(piece: Piece) -> bool:
    return any(CHANGES_LAYOUT.search(kernel) for _, kernel, _ in piece.launches)


def _estimate(compute: Compute, estimate: Estimate) -> None:
    for operator, piece in compute.pieces():
        estimate.remove_kernels(piece, CHANGES_LAYOUT)
        if operator.short_name == "batch_norm" and piece.inputs and len(piece.inputs.sizes[0]) == 4:
            estimate.scale(piece, _BATCH_NORM_SHARE["half" if piece.inputs.dtypes[0] in HALF else "float32"])
