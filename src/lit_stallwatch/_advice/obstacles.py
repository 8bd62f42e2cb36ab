"""What stands between a job and a setting. A setting gets a drop-in edit only where nothing does."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from lit_stallwatch._advice.switches import Script
from lit_stallwatch._model.journal import LoopEntry, TrainerFacts
from lit_stallwatch._model.settings import OptimizerFacts, Settings
from lit_stallwatch._words import file_name

_ASKS_FOR_FULL_PRECISION = re.compile(
    r"""fp32_precision\s*=\s*["']ieee|matmul_precision\((precision=)?["']highest|\b(allow_)?tf32\s*=\s*False"""
)
_REFUSED_BY_AUTOCAST = "aten::binary_cross_entropy"
# These have no kernel for half precision, and autocast on a GPU doesn't widen their inputs.
_NEEDS_FLOAT32 = re.compile(
    r"aten::(fft_(?!i?fftshift)\w+|i?stft|view_as_complex|complex|polar|(nan)?quantile|histc|p?inverse|(s?log)?det|svd|qr"
    r"|cholesky\w*|triangular_solve|lu_solve|linalg_(?!(vector_|matrix_)?norm|cross|matmul|vecdot|multi_dot|diagonal)\w+)"
)
_LIGHTNING_REFUSES = "Lightning refuses to clip gradients under mixed precision with a fused optimizer."


class Risk(IntEnum):
    UNKNOWN = 0  # it is an example, which a trial may check
    NEEDS_A_CHANGE = 1  # it is an example, and the user must change something else with it
    RULED_OUT = 2  # it would raise, or override the user's choice, so it isn't offered


class Obstacle(NamedTuple):
    risk: Risk
    words: str  # the condition that is shown with the example, or the reason


@dataclass(frozen=True, slots=True)
class Job:
    """What was recorded of one loop. A trace file has only its operators."""

    script: Script
    loop: LoopEntry
    settings: Settings | None
    on_gpu: bool
    autocast: bool
    operators: set[str]
    with_gradients: set[str]  # those of the operators whose inputs come from the weights
    adds_to_gradients: bool  # a backward pass found gradients there already

    @property
    def trainer(self) -> TrainerFacts:
        return self.loop.trainer or TrainerFacts()

    @property
    def optimizers(self) -> tuple[OptimizerFacts, ...]:
        return (self.settings and self.settings.optimizers) or ()

    @property
    def may_clip(self) -> bool:
        """Through Lightning or Fabric."""
        return self.trainer.clips or bool(self.script.line_with(r"\.clip_gradients\("))


def obstacles_to(switch: str, job: Job) -> list[Obstacle]:
    """The worst first. `switch` is a finding's subject, or "cuda_graphs"."""
    if switch not in FINDERS:
        return []
    found = list(FINDERS[switch](job))
    if not (job.settings and job.settings.optimizers is not None):
        found.append(Obstacle(Risk.UNKNOWN, ""))  # an older journal: the advice's own condition says what to check
    return sorted(dict.fromkeys(found), key=lambda each: -each.risk)


def _to_fused_optimizer(job: Job) -> Iterator[Obstacle]:
    named = [each for each in job.optimizers if each.name == job.script.optimizer]
    found = [list(_to_fusing(each, job)) for each in named] or [[Obstacle(Risk.UNKNOWN, "")]]
    some_can = any(all(each.risk < Risk.RULED_OUT for each in its) for its in found)
    for each in (each for its in found for each in its):
        yield each._replace(risk=min(each.risk, Risk.NEEDS_A_CHANGE)) if some_can else each
    is_mixed = job.autocast or "mixed" in (job.loop.precision or "")
    if is_mixed and job.trainer.clips:
        yield Obstacle(Risk.RULED_OUT, _LIGHTNING_REFUSES)
    elif job.may_clip and (is_mixed or job.on_gpu):  # where mixed precision may be offered beside it
        yield Obstacle(Risk.UNKNOWN, _LIGHTNING_REFUSES)


def _to_fusing(optimizer: OptimizerFacts, job: Job) -> Iterator[Obstacle]:
    if optimizer.cannot_fuse:
        yield Obstacle(
            Risk.RULED_OUT, f"This job has one {optimizer.name} that can't be fused: {optimizer.cannot_fuse}."
        )
    if optimizer.made_fused is False:
        is_written = job.script.line_with(r"\bfused\s*=\s*False")
        yield Obstacle(Risk.RULED_OUT if is_written else Risk.UNKNOWN, "The job asks for fused=False.")
    if optimizer.has_unusual_weights:
        yield Obstacle(Risk.UNKNOWN, "Check that torch has a fused kernel for these weights' class and device.")
    if not optimizer.contiguous and job.script.may_resume:
        yield Obstacle(Risk.UNKNOWN, "A checkpoint from before the weights got their memory layout can't be resumed.")
    if optimizer.momentum:
        # Fused SGD allocates all its momentum in the first step, and leaves it unwritten if the scaler skips that step.
        scales = any("_amp_" in name for name in job.operators)
        if scales or not job.script.bfloat16:
            words = "Fused SGD starts its momentum from random memory if a GradScaler skips the first step."
            yield Obstacle(Risk.RULED_OUT if scales else Risk.UNKNOWN, words)
        if optimizer.lacks_gradients:
            yield Obstacle(Risk.UNKNOWN, "Fused SGD raises if a weight gets its first gradient later than the others.")


def _to_mixed_precision(job: Job) -> Iterator[Obstacle]:
    script = job.script
    if _REFUSED_BY_AUTOCAST in job.operators:
        yield Obstacle(Risk.RULED_OUT, "Autocast refuses BCELoss. BCEWithLogitsLoss, with no sigmoid, would allow it.")
    elif line := script.line_with(r"\b(BCELoss|binary_cross_entropy)\("):
        yield Obstacle(
            Risk.NEEDS_A_CHANGE, f"Autocast refuses the loss at {line}: give it logits, as BCEWithLogitsLoss."
        )
    if job.may_clip and any(each.made_fused for each in job.optimizers):
        yield Obstacle(Risk.RULED_OUT if job.trainer.clips else Risk.NEEDS_A_CHANGE, _LIGHTNING_REFUSES)
    if name := min(filter(_NEEDS_FLOAT32.fullmatch, job.with_gradients), default=None):
        yield Obstacle(Risk.UNKNOWN, f"{name.removeprefix('aten::')} has no half precision: give it .float() inputs.")
    # Only Lightning also evaluates under autocast, and leaves the outputs as they are.
    if script.bfloat16 and script.framework == "lightning" and (place := script.output_to_numpy()):
        words = f"NumPy has no bfloat16: add .float() before the conversion at {file_name(place[0])}:{place[1]}."
        yield Obstacle(Risk.NEEDS_A_CHANGE, words)
    elif script.framework == "lightning" and not script.has_all_files:
        yield Obstacle(Risk.UNKNOWN, "")
    if reason := _full_precision(job):
        yield Obstacle(Risk.NEEDS_A_CHANGE, f"{reason} Keep that where you need it.")


def _to_tf32(job: Job) -> Iterator[Obstacle]:
    if reason := _full_precision(job):
        yield Obstacle(Risk.RULED_OUT, reason)
    elif line := job.script.line_with(r"\.fp32_precision\s*=[^=]"):
        yield Obstacle(
            Risk.UNKNOWN, f"Set it with fp32_precision, as at {line}: torch raises if the two ways disagree."
        )


def _full_precision(job: Job) -> str | None:
    """It is torch's default for products, so a job that asks for it means it. It may ask only later, or for a part."""
    line = job.script.line_with(_ASKS_FOR_FULL_PRECISION)
    asked = job.settings and job.settings.full_precision
    how = f"at {line}" if line else "with tf32=False" if job.trainer.tf32 is False else asked and f"with {asked}"
    return f"The job asks for full float32 precision, {how}." if how else None


def _to_channels_last(job: Job) -> Iterator[Obstacle]:
    if job.script.line_with(r"\bsafetensors\b") and (line := job.script.line_with(r"\bsave_file\((?!.*contiguous)")):
        yield Obstacle(Risk.NEEDS_A_CHANGE, f"This job calls save_file at {line}.")
    if job.script.may_resume and job.optimizers:  # fusing may be advised beside it
        words = "A fused optimizer goes wrong with the state from an older checkpoint, which has the other layout."
        is_fused = any(each.made_fused for each in job.optimizers)
        yield Obstacle(Risk.NEEDS_A_CHANGE if is_fused else Risk.UNKNOWN, words)


def _to_compile(job: Job) -> Iterator[Obstacle]:
    if job.script.framework == "transformers" and job.trainer.tf32 is None and _full_precision(job):
        yield Obstacle(Risk.NEEDS_A_CHANGE, "The Trainer then switches TF32 on too, unless you give it tf32=False.")


def _to_cuda_graphs(job: Job) -> Iterator[Obstacle]:
    if job.adds_to_gradients or job.trainer.accumulates:
        yield Obstacle(Risk.RULED_OUT, "CUDA graphs would overwrite the gradients that the job accumulates.")
    if job.trainer.keeps_outputs:
        yield Obstacle(Risk.RULED_OUT, "CUDA graphs would overwrite the logits that the Trainer collects.")
    elif job.script.framework == "transformers" and job.script.may_keep_outputs():
        yield Obstacle(Risk.NEEDS_A_CHANGE, "This job keeps outputs: clone them.")
    yield from _to_compile(job)


FINDERS: dict[str, Callable[[Job], Iterator[Obstacle]]] = {
    "tf32": _to_tf32,
    "mixed_precision": _to_mixed_precision,
    "channels_last": _to_channels_last,
    "fused_optimizer": _to_fused_optimizer,
    "compile": _to_compile,
    "cuda_graphs": _to_cuda_graphs,
}
