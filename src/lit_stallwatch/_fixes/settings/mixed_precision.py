"""Running the forward pass in half precision."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.gpu_speeds import HALF, KERNEL_US, GpuSpeeds
from lit_stallwatch._evidence.operators import Operator
from lit_stallwatch._evidence.work import Kind as Work
from lit_stallwatch._evidence.work import OpCost
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import MIN_BUSY_SHARE, Estimate, offer_alone
from lit_stallwatch._fixes.fix import IMPORTS_US, Advised, Offer
from lit_stallwatch._fixes.settings.channels_last import ChannelsLast
from lit_stallwatch._fixes.settings.fused_optimizer import LIGHTNING_REFUSES_TO_CLIP
from lit_stallwatch._fixes.settings.setting import Obstacle, Risk, Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._fixes.settings.tf32 import add_tensor_core_launches, why_full_precision
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._model.script_layout import Model, ModelName
from lit_stallwatch._model.steps import Part
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.forward_pass import around_each_call
from lit_stallwatch._source.model_call import called_plainly, calls_of, for_each_model
from lit_stallwatch._source.numpy_reads import first_output_to_numpy
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code, Sources
from lit_stallwatch._source.tree import Constant, cst, last_name, receiver
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._words import duration

_AUTOCAST = 'with torch.autocast("cuda", dtype=torch.{}):'
_IN_BFLOAT16 = _AUTOCAST.format("bfloat16")
_FORWARD = "    loss = loss_of(model(inputs), targets)"
_WITH_FLOAT16 = f"""scaler = torch.amp.GradScaler("cuda")
# in each step:
{_AUTOCAST.format("float16")}
{_FORWARD}
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()"""
_FLOAT16_ARGUMENTS: dict[str | None, tuple[str, Constant]] = {
    "lightning": ("precision", "16-mixed"),
    "transformers": ("fp16", True),
}
# These have no kernel for half precision, and autocast on a GPU doesn't widen their inputs.
_NEEDS_FLOAT32 = re.compile(
    r"aten::(fft_(?!i?fftshift)\w+|i?stft|view_as_complex|complex|polar|(nan)?quantile|histc|p?inverse|(s?log)?det|svd|qr"
    r"|cholesky\w*|triangular_solve|lu_solve|linalg_(?!(vector_|matrix_)?norm|cross|matmul|vecdot|multi_dot|diagonal)\w+)"
)
_RECURRENT = re.compile(r"aten::(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn)")

# Estimates, most of them from traces of library models on an H100, in float32 and in bfloat16.
_UNALIGNED = 5.0  # how much longer a half-precision product takes if its sizes aren't multiples of 8
_CONVOLUTION, _ATTENTION = 0.62, 0.2  # of their time in float32, in which convolutions use TF32 already
_GROUPED, _GROUPED_BANDWIDTH = 0.8, 0.11  # at most that share of its time, and at least that share of the bandwidth
# For operators that only move memory. Those that follow a product get half as much, and autocast keeps others whole.
_FACTORS = [
    (
        re.compile(
            r"(leaky_)?relu6?_?|[gs]elu|silu_?|hard(swish|sigmoid|tanh)_?|sigmoid|add_|linear|addmm|conv\dd|matmul"
        ),
        0.55,
    ),
    (re.compile(r"dropout_?|add|mul|div|reshape|contiguous|cat"), 0.88),
    (re.compile(r"softmax"), 1.3),
    (re.compile(r"layer_norm"), 1.08),
]
_BATCH_NORM = {False: 1.25, True: 0.75}  # by whether channels come last
_CAST = 0.65  # what the host spends on a cast, as a multiple of its mean time for a launch
_CAST_BYTES = 6  # to read an element in float32, and write it in half precision
_CASTS = {Work.PRODUCT: 2.3, Work.CONVOLUTION: 1.2, Work.GROUPED_CONVOLUTION: 1.2, Work.ATTENTION: 0.0}  # for each call


class MixedPrecision(Setting):
    name = "mixed_precision"
    advice = Advice(
        "mixed precision",
        "Run the forward pass in half precision, with the weights kept in float32. Check that the loss still falls "
        "as it did.",
        "numerics",
        f"{_IN_BFLOAT16}\n{_FORWARD}\nloss.backward()\noptimizer.step()",
        condition="Autocast refuses BCELoss, and NumPy needs an output's .float().",
    )
    trainer_arguments = {"lightning": ("precision", "bf16-mixed"), "transformers": ("bf16", True)}
    needs_gpu = True
    intrusion = 3

    def is_in_use(self, compute: Compute) -> bool:
        work = [piece.counted for _, piece in compute.pieces() if piece.counted]
        mostly_half = sum(each.flops for each in work if each.dtype in HALF) > sum(each.flops for each in work) / 2
        return compute.on_gpu and (compute.calls.autocast or mostly_half)

    def may_help(self, setup: Setup) -> bool:
        return setup.on_gpu and setup.has_bfloat16

    def clashes_with(self, project: Project) -> tuple[str, ...]:
        return ("fused_optimizer",) if project.sources.clips_through_lightning else ()

    def offer(self, evidence: Evidence) -> Offer | None:
        compute = evidence.compute
        full_us = sum(piece.us for _, piece in compute.pieces() if piece.counted and piece.counted.dtype == "float32")
        if not (full_us and compute.speeds) or self.is_in_use(compute):
            return None
        why = f"Products, convolutions and attention in float32 take {duration(compute.per_step_ms(full_us))} a step."
        return offer_alone(evidence, why, partial(_estimate, compute, compute.speeds))

    def obstacles(self, setup: Setup) -> Iterator[Obstacle]:
        if "aten::binary_cross_entropy" in setup.operators:
            words = "Autocast refuses BCELoss. BCEWithLogitsLoss, with no sigmoid, would allow it."
            yield Obstacle(Risk.RULED_OUT, words)
        elif calls := _losses_on_probabilities(setup.sources):
            words = f"Autocast refuses the loss at {calls[0].place}: give it logits, as BCEWithLogitsLoss."
            yield Obstacle(Risk.UNKNOWN, words)  # no step has called it, and `write` keeps it out of autocast
        if any(map(_RECURRENT.fullmatch, setup.operators)) and setup.on_gpu:
            words = "Autocast runs cuDNN's recurrent layers in float16 even so, where gradients need a GradScaler."
            yield Obstacle(Risk.NEEDS_A_CHANGE, words)
        if setup.may_clip and any(each.made_fused for each in setup.optimizers):
            yield Obstacle(Risk.RULED_OUT if setup.trainer.clips else Risk.NEEDS_A_CHANGE, LIGHTNING_REFUSES_TO_CLIP)
        if name := min(filter(_NEEDS_FLOAT32.fullmatch, setup.with_gradients), default="").removeprefix("aten::"):
            yield Obstacle(Risk.UNKNOWN, f"{name} has no half precision: give it .float() inputs.")
        if setup.framework == "lightning":  # only it also evaluates under autocast, and leaves the outputs as they are
            if setup.has_bfloat16 and (call := first_output_to_numpy(setup.sources)):
                words = f"NumPy has no bfloat16: add .float() before the conversion at {call.place}."
                yield Obstacle(Risk.UNKNOWN, words)  # `write` has an edit that needs no such change
            elif not setup.sources.complete:
                yield Obstacle(Risk.UNKNOWN)
        if reason := why_full_precision(setup):
            yield Obstacle(Risk.NEEDS_A_CHANGE, f"{reason} Keep that where you need it.")

    def trainer_argument(self, setup: Setup) -> tuple[str, Constant] | None:
        return (self.trainer_arguments if setup.has_bfloat16 else _FLOAT16_ARGUMENTS).get(setup.framework)

    def advice_for(self, setup: Setup) -> Advice:
        needs_scaler = not (setup.has_bfloat16 or setup.framework)
        return replace(self.advice, example=_WITH_FLOAT16) if needs_scaler else super().advice_for(setup)

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """It is worth a trial in compiled code, whatever it was priced at or has gained without compiling.

        Compiling makes casts cheap, and hides the operators from which a saving could be estimated.
        """
        loop = results.loops["train"]
        busy, in_use = loop.device_busy or 0, loop.settings_in_use
        if not project.has_bfloat16:  # float16 can overflow long after a trial has ended
            return ()
        if "compile" not in in_use or self.name in in_use or busy < MIN_BUSY_SHARE:
            return super().findings_to_try(results, project)
        return [self.worth_a_trial("Mixed precision, now that the GPU is busy", busy * (loop.step_ms or 0))]

    def write(self, project: Project, finding: Finding) -> Change | None:
        """A Trainer's own setting comes first, then plain autocast, and then a line that suits any model."""
        if losses := _losses_on_probabilities(project.sources):
            return None if _may_be_in_a_model(losses, project) else _for_the_models(project)
        if not project.framework:  # it may have an Accelerator
            change = project.set_on_trainer("mixed_precision", "bf16")
        elif project.framework == "lightning" and _must_keep_its_precision(project.sources):
            change = None
        else:
            change = super().write(project, finding)
        return change or around_each_call(project, _IN_BFLOAT16) or _for_the_models(project)

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        from lit_stallwatch._fixes.in_bfloat16 import autocast_until_undone

        for model in job.models:
            autocast_until_undone(model, next(model.parameters()).device.type, undo, evaluation=True)


def _losses_on_probabilities(sources: Sources) -> list[Code[cst.Call]]:
    """A method of the user's that has such a name is no danger. What it calls is looked at like all else."""
    calls = sources.calls_to("BCELoss", "binary_cross_entropy")
    return [each for each in calls if last_name(receiver(each.node)) != "self"]


def _may_be_in_a_model(losses: list[Code[cst.Call]], project: Project) -> bool:
    """A model's classes or the arguments of its calls name one of them, or anything that leads to one."""
    models = project.layout.models
    names = project.sources.names_leading_to(losses)
    calls = [call for each in models for method in ("", ".forward") for call in calls_of(project, each, method)]
    is_handed_one = any(names & call.tree.words_in(argument) for call in calls for argument in call.node.args)
    return is_handed_one or any((names | {"BCELoss"}) & {*each.classes} for each in models)


def _must_keep_its_precision(sources: Sources) -> bool:
    """Lightning takes no `precision` beside a precision plugin, and hands outputs on in bfloat16."""
    return bool(any(sources.values_given("plugins")) or first_output_to_numpy(sources))


def _for_the_models(project: Project) -> Change | None:
    def line(model: Model, name: ModelName) -> str:
        options = ", evaluation=True" if model.is_only_evaluated else ""
        return f'lit_stallwatch.in_bfloat16({name.text}{name.part}, "cuda"{options})'

    models = project.layout.models
    # NumPy has no bfloat16, and a line that needs it may run only long after a trial has ended.
    if any(each.gives_own_objects for each in models) and first_output_to_numpy(project.sources):
        return None
    change = for_each_model(project, models, "lit_stallwatch", line)
    return called_plainly(project, models, change and replace(change, note=IMPORTS_US))


def _estimate(compute: Compute, speeds: GpuSpeeds, estimate: Estimate) -> None:
    """Kernels get shorter, but each cast of a weight or an input is one more launch, forward and backward."""
    launch_us, channels_last = estimate.launch_us(Part.FORWARD, Part.BACKWARD), ChannelsLast().is_in_use(compute)
    add_tensor_core_launches(compute, estimate)
    cast_in_node: set[Operator] = set()
    for operator, piece in compute.pieces():
        work = piece.counted
        if work and work.dtype == "float32":
            # A node of two products, for the gradients of the input and the weight, undoes its casts once.
            casts = 0.0 if operator in cast_in_node else 1.0 if "bmm" in piece.name else _CASTS[work.kind]
            cast_in_node |= {operator} if operator.is_node else set()
            cast_us = casts and casts * KERNEL_US + _cast_elements(work, operator) * _CAST_BYTES / speeds.bytes
            estimate.scale(piece, (_half_us(work, piece.us, speeds) + cast_us) / piece.us)
            estimate.add_host(piece, casts * _CAST * launch_us)
        elif operator.short_name == "batch_norm":
            estimate.scale(piece, _BATCH_NORM[channels_last])
        elif operator.part != Part.OPTIMIZER:
            estimate.scale(
                piece, next((factor for names, factor in _FACTORS if names.fullmatch(operator.short_name)), 1)
            )


def _half_us(work: OpCost, now_us: float, speeds: GpuSpeeds) -> float:
    if work.kind is Work.PRODUCT:
        us = speeds.us_for(work, "half")
        return min(us * (_UNALIGNED if any(size % 8 for size in work.sizes[2:]) and work.sizes[0] == 1 else 1), now_us)
    if work.kind is Work.GROUPED_CONVOLUTION:
        return min(
            now_us * _GROUPED, max(work.bytes / 2 / (_GROUPED_BANDWIDTH * speeds.bytes), speeds.us_for(work, "half"))
        )
    # A GPU whose half precision is less far ahead of its float32 gains less.
    if work.kind is Work.ATTENTION:
        return now_us * max(_ATTENTION, speeds.flops["float32"] / speeds.flops["half"])
    return now_us * _CONVOLUTION


def _cast_elements(work: OpCost, operator: Operator) -> float:
    """The weight, and for a product half of its inputs: the others come from a product, and are in half precision."""
    if work.kind is not Work.PRODUCT:
        return work.weights
    batch, rows, inner, columns = work.sizes
    weight = math.prod(sorted((rows, inner, columns))[:2]) if batch == 1 else 0
    return weight + batch * rows * (columns if operator.is_node else inner) / 2
