"""What other kernels would do to a step. The factors are estimates, checked on library models on an H100."""

import math
import re
from collections.abc import Iterator

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.gpu_speeds import HALF, GpuSpeeds
from lit_stallwatch._evidence.operators import COMPILED, Operator, Piece
from lit_stallwatch._evidence.work import Kind, can_count
from lit_stallwatch._findings.estimate import Estimate
from lit_stallwatch._model.steps import Part

_CHANGES_LAYOUT = re.compile(r"nchwToNhwc|nhwcToNchw")  # in the name of a kernel
_BATCH_NORM_LAST = {"float32": 0.75, "half": 0.47}  # of its time with channels first
FUSABLE = ("Adam", "AdamW", "SGD")
FUSED_KERNELS = 0.35  # of their time apart
_FUSED_HOST, _FUSED_HOST_FROM_LOOP = 0.72, 0.25  # against foreach, and against a loop over the weights
_ATTENTION_SHARE = {"float32": 0.48, "half": 0.17}  # of the speed of a large product, which fused attention reaches
_LONGEST_ATTENTION = 16  # operators between its two products. A choice: scaling, masks, softmax, dropout and views
_DETERMINISTIC = re.compile(
    r"convolution|index_(put|add|copy)|scatter|embedding_\w*backward|attention_backward|upsample|cumsum"
)


def changes_layout(compute: Compute) -> bool:
    return any(_CHANGES_LAYOUT.search(kernel) for _, piece in compute.pieces() for _, kernel, _ in piece.launches)


def has_channels_last(compute: Compute) -> bool:
    """Then the layout is changed for hardly any convolution."""
    convolutions = [piece for _, piece in compute.pieces() if piece.counted and piece.counted.kind is Kind.CONVOLUTION]
    changing = [
        piece for piece in convolutions if any(_CHANGES_LAYOUT.search(kernel) for _, kernel, _ in piece.launches)
    ]
    in_that_layout = [piece for piece in convolutions if any("nhwc" in kernel for _, kernel, _ in piece.launches)]
    return len(changing) < len(in_that_layout) / 4


def with_channels_last(compute: Compute, estimate: Estimate) -> None:
    for operator, piece in compute.pieces():
        for row, kernel, _ in piece.launches:
            estimate.scale_launch(row, not _CHANGES_LAYOUT.search(kernel))
        if operator.short_name == "batch_norm" and piece.inputs and len(piece.inputs.sizes[0]) == 4:
            estimate.scale(piece, _BATCH_NORM_LAST["half" if piece.inputs.dtypes[0] in HALF else "float32"])


def is_fused(compute: Compute) -> bool:
    return any(
        operator.name.startswith("aten::_fused_") for operator in compute.operators if operator.part == Part.OPTIMIZER
    )


def optimizer_pieces(compute: Compute) -> list[Piece]:
    """Those of the update itself. Plain SGD has one operator, and nothing to fuse."""
    updating = [each for each in compute.operators if each.part == Part.OPTIMIZER and each.us > 0]
    return [piece for each in updating for piece in each.pieces] if len({each.name for each in updating}) > 1 else []


def with_fused_optimizer(compute: Compute, estimate: Estimate) -> None:
    pieces = optimizer_pieces(compute)
    for piece in pieces:
        estimate.scale(piece, FUSED_KERNELS)
    if pieces:
        estimate.scale_host(
            Part.OPTIMIZER, _FUSED_HOST if any("_foreach_" in each.name for each in pieces) else _FUSED_HOST_FROM_LOOP
        )


def written_out_attentions(compute: Compute) -> Iterator[list[Operator]]:
    """The operators from each product that makes scores, through their softmax, to the product that uses them."""
    forward = [each for each in compute.operators if not each.is_node and each.us > 0]
    scores = [_batched_product(each) for each in forward]
    for at, operator in enumerate(forward):
        inputs = operator.pieces[0].inputs if operator.short_name == "softmax" else None
        if not inputs or len(inputs.sizes[0]) < 3:
            continue
        size = math.prod(inputs.sizes[0])
        before = (back for back in range(at - 1, max(at - _LONGEST_ATTENTION, -1), -1) if scores[back][1] == size)
        after = (on for on in range(at + 1, min(at + _LONGEST_ATTENTION, len(forward))) if scores[on][0] == size)
        if (first := next(before, None)) is not None and (last := next(after, None)) is not None:
            yield forward[first : last + 1]


def _batched_product(operator: Operator) -> tuple[int, int]:
    """The elements of its first input and of its output, or zeros."""
    for piece in operator.pieces:
        if piece.counted and "bmm" in piece.name:
            batch, rows, inner, columns = piece.counted.sizes
            return batch * rows * inner, batch * rows * columns
    return 0, 0


def with_fused_attention(compute: Compute, speeds: GpuSpeeds, estimate: Estimate) -> None:
    nodes: dict[Operator, list[Operator]] = {}
    for node in compute.operators:
        if node.forward:
            nodes.setdefault(node.forward, []).append(node)
    for forward in written_out_attentions(compute):
        pieces = [piece for each in forward for one in (each, *nodes.get(each, ())) for piece in one.pieces]
        products = [piece.counted for piece in pieces if piece.counted and piece.counted.kind is Kind.PRODUCT]
        precision = "half" if products[0].dtype in HALF else "float32"
        # The fused backward pass makes the scores again: seven products in all, in place of six.
        flops = sum(each.flops for each in products) * (7 / 6 if len(products) > 2 else 1)
        factor = flops / (_ATTENTION_SHARE[precision] * speeds.flops[precision]) / sum(piece.us for piece in pieces)
        for piece in pieces:
            estimate.scale(piece, factor)


def is_compiled(compute: Compute) -> bool:
    return any(
        piece.name == COMPILED or "triton_" in kernel
        for _, piece in compute.pieces()
        for _, kernel, _ in piece.launches
    )


def compiled_at_best(compute: Compute, estimate: Estimate) -> None:
    """All but the products and convolutions cost nothing, and nor does any launch."""
    for operator, piece in compute.pieces():
        if operator.part in (Part.FORWARD, Part.BACKWARD):
            if not can_count(piece.name):
                estimate.remove(piece)
            for row, kernel, _ in piece.launches:  # the compiler chooses the layout too
                estimate.scale_launch(row, not _CHANGES_LAYOUT.search(kernel))
    for part in (Part.FORWARD, Part.BACKWARD):
        estimate.scale_host(part, 0)


def nondeterministic_at_best(compute: Compute, estimate: Estimate) -> None:
    """Deterministic mode fills each new tensor, and has slower kernels for some operators."""
    for operator, piece in compute.pieces():
        fills = piece.name == "aten::fill_" and (piece.caller or "").startswith(("aten::empty", "aten::resize_"))
        if fills:
            estimate.remove(piece)
        elif _DETERMINISTIC.search(f"{piece.name} {piece.caller} {operator.name}"):
            estimate.scale(piece, 0)
