"""Letting float32 matrix products use the tensor cores."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.gpu_speeds import KERNEL_US, GpuSpeeds
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._evidence.work import Kind as Work
from lit_stallwatch._evidence.work import can_count
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import Estimate, offer_alone
from lit_stallwatch._fixes.fix import Advised, Offer
from lit_stallwatch._fixes.settings.setting import Line, Obstacle, Risk, Setting, chosen_or_added
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import before_training
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code, Sources
from lit_stallwatch._source.tree import argument, cst, string_in
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._words import duration

_SWITCH_ON = 'torch.set_float32_matmul_precision("high")'
_FLAGS = ("tf32", "allow_tf32", "use_tf32", "enable_tf32")  # by which scripts switch it on
_OFF_TENSOR_CORES = re.compile(r"sgemm|ffma")  # in the name of a kernel
_UNALIGNED = 2.0  # how much longer a product takes if its sizes aren't multiples of 4
# What the host spends more on a product on the tensor cores, as multiples of its mean time for a launch.
_HOST_FOR_SEEN_SHAPE, _HOST_FOR_NEW_SHAPE = 0.15, 0.8


class Tf32(Setting):
    name = "tf32"
    advice = Advice(
        "TF32 matrix products",
        "Let float32 products use TF32, which rounds their inputs to 10 bits of mantissa.",
        "numerics",
        _SWITCH_ON,
        condition="Leave it out if the job needs full precision.",
    )
    trainer_arguments = {"transformers": ("tf32", True)}
    needs_gpu = True

    def is_in_use(self, compute: Compute) -> bool:
        return bool(compute.on_gpu and compute.settings and compute.settings.tf32)

    def may_help(self, setup: Setup) -> bool:
        return setup.on_gpu and setup.has_bfloat16

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, speeds = evidence.compute, evidence.compute.speeds
        slow_ms = compute.per_step_ms(sum(piece.us for _, piece in compute.pieces() if is_slow_product(piece)))
        if not (slow_ms and speeds and "tf32" in speeds.flops) or self.is_in_use(compute):
            return None
        why = f"Matrix products in float32 take {duration(slow_ms)} a step, off the GPU's tensor cores."
        return offer_alone(evidence, why, partial(_estimate, compute, speeds))

    def obstacles(self, setup: Setup) -> Iterator[Obstacle]:
        if reason := why_full_precision(setup):
            yield Obstacle(Risk.RULED_OUT, reason)
        elif line := next(setup.sources.assignments_to("fp32_precision"), None):
            words = f"Set it with fp32_precision, as at {line.place}: torch raises if the two ways disagree."
            yield Obstacle(Risk.UNKNOWN, words)
        elif any(call.has_word("highest") for call in _precision_calls(setup.sources)):
            yield Obstacle(Risk.UNKNOWN)

    def lines(self, setup: Setup) -> Iterator[Line]:
        """A line that sets the precision is the user's choice, and would undo one of ours, so it is only shown.

        Where no such line is known to have run, none is.
        """
        if self.trainer_argument(setup):
            yield from super().lines(setup)
            return
        sources = setup.sources
        chosen: list[Code[cst.CSTNode]] = [
            *(
                call
                for call in _precision_calls(sources)
                if string_in(argument(call.node, "precision", 0)) not in ("high", "medium")
            ),
            *sources.assignments_to("matmul.allow_tf32", "matmul.fp32_precision"),
        ]
        seen = {path: text for path, text in sources.files.items() if text and path in setup.ran}
        running = Sources(seen or sources.files)
        lines = chosen_or_added(chosen, running, _SWITCH_ON)
        yield from (line for line in lines if line.code.path in running.files and _has_run(line.code, setup))

    def write(self, project: Project, finding: Finding) -> Change | None:
        """Where a drop-in has no place, as in a script that never says `import torch`."""
        flags = (project.origins.set_flag(name, True) for name in _FLAGS)
        change = super().write(project, finding) or next(filter(None, flags), None)
        return change or (None if _may_switch_it_off(project.sources) else before_training(project, _SWITCH_ON))

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        import torch

        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")


def why_full_precision(setup: Setup) -> str | None:
    """It is torch's default for products, so a job that asks for it means it. It may ask only later, or for a part."""
    sources = setup.sources
    lines = [
        *(value.place for value in sources.values_given("fp32_precision") if value.has_word("ieee")),
        *(call.place for call in _precision_calls(sources) if _precision_in(call) == "highest"),
        *(value.place for value in sources.values_given("tf32", "allow_tf32") if value.has_word("False")),
    ]
    switch = "tf32=False" if setup.trainer.tf32 is False else setup.settings and setup.settings.full_precision
    if not (lines or switch):
        return None
    return f"The job asks for full float32 precision, {f'at {lines[0]}' if lines else f'with {switch}'}."


def _may_switch_it_off(sources: Sources) -> bool:
    """A line that only switches it on, and that the run has passed by, is no choice against it."""
    return (
        any(_precision_in(call) not in ("high", "medium") for call in _precision_calls(sources))
        or any(each.tree.code(each.node) != "True" for each in sources.values_given("allow_tf32"))
        or bool(sources.first_use("fp32_precision"))
    )


def _has_run(code: Code[cst.CSTNode], setup: Setup) -> bool:
    """It is at the top level of its file, or comes before a line of its own block that was seen to run."""
    block = code.tree.enclosing(code.node, cst.IndentedBlock, cst.SimpleStatementSuite)
    return not block or any(line >= code.line and code.tree.spans(block, line) for line in setup.ran.get(code.path, ()))


def _precision_calls(sources: Sources) -> list[Code[cst.Call]]:
    return sources.calls_to("set_float32_matmul_precision")


def _precision_in(call: Code[cst.Call]) -> str | None:
    """Of `a if b else c`, the job is taken to want `a`."""
    given = argument(call.node, "precision", 0)
    return string_in(given.body if isinstance(given, cst.IfExp) else given)


def is_slow_product(piece: Piece) -> bool:
    """A matrix product in float32 that the tensor cores don't run."""
    is_product = piece.counted.kind is Work.PRODUCT if piece.counted else can_count(piece.name) and "mm" in piece.name
    return is_product and any(_OFF_TENSOR_CORES.search(kernel) for _, kernel, _ in piece.launches)


def add_tensor_core_launches(compute: Compute, estimate: Estimate) -> None:
    """cuBLAS takes longer to launch a product on the tensor cores, most of all one of a size that it hasn't met."""
    products = [(each.step, piece, piece.counted.sizes) for each, piece in compute.pieces() if piece.counted]
    steps_with = Counter(sizes for _, sizes in {(step, sizes) for step, _, sizes in products})
    launch_us = estimate.launch_us(Part.FORWARD, Part.BACKWARD)
    for _, piece, sizes in products:
        if sizes:
            is_seen = steps_with[sizes] == compute.steps
            estimate.add_host(piece, launch_us * (_HOST_FOR_SEEN_SHAPE if is_seen else _HOST_FOR_NEW_SHAPE))


def _estimate(compute: Compute, speeds: GpuSpeeds, estimate: Estimate) -> None:
    add_tensor_core_launches(compute, estimate)
    for _, piece in compute.pieces():
        if (work := piece.counted) and work.kind is Work.PRODUCT and work.dtype == "float32":
            us = speeds.us_for(work, "tf32") * (_UNALIGNED if any(size % 4 for size in work.sizes[2:]) else 1)
            estimate.scale(piece, min(us / piece.us, 1))
        elif is_slow_product(piece):  # of a trace with no shapes
            estimate.scale(piece, min(speeds.flops["float32"] / speeds.flops["tf32"] + 2 * KERNEL_US / piece.us, 1))
