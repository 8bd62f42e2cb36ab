"""Computing attention in one kernel, where it is written out as two products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.gpu_speeds import HALF, GpuSpeeds
from lit_stallwatch._evidence.operators import Operator
from lit_stallwatch._evidence.work import Kind as Work
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    Estimate,
    offer_alone,
)
from lit_stallwatch._fixes.fix import Offer
from lit_stallwatch._fixes.settings.setting import Line, Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._source.tree import (
    cst,
    last_name,
    string_in,
)
from lit_stallwatch._words import file_name

# Of the speed of a large product, the share that fused attention reaches, for library models on an H100.
_SHARE_OF_PEAK = {"float32": 0.48, "half": 0.17}
_MAX_GAP = 16  # operators between its softmax and either product: scaling, masks, dropout and views


class Attention(Setting):
    name = "attention"
    advice = Advice(
        "a fused attention kernel",
        "Have one kernel compute the attention, without storing its scores.",
        "numerics",
        "mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)",
        condition="It scales the scores itself, and doesn't return their weights. For a Hugging Face model, load it "
        'with attn_implementation="sdpa".',
    )

    def is_in_use(self, compute: Compute) -> bool:
        kinds = {piece.counted.kind for _, piece in compute.pieces() if piece.counted}
        return compute.on_gpu and Work.ATTENTION in kinds

    def offer(self, evidence: Evidence) -> Offer | None:
        compute = evidence.compute
        if not (compute.speeds and (first := next(_written_out(compute), None))):
            return None
        at = f", from {file_name(line.file)}:{line.line}" if (line := first[0].location) else ""
        why = f"Attention is written out as two products and a softmax{at}."
        return offer_alone(evidence, why, partial(_estimate, compute, compute.speeds))

    def lines(self, setup: Setup) -> Iterator[Line]:
        for code in setup.sources.find(cst.Arg, "attn_implementation") if setup.sources.files else ():
            if last_name(code.node.keyword) == "attn_implementation" and string_in(code.node.value) == "eager":
                yield Line(code, code.tree.replace(code.node.value, '"sdpa"'))


def _written_out(compute: Compute) -> Iterator[list[Operator]]:
    """The operators from each product that makes scores, through their softmax, to the product that uses them."""
    forward = [each for each in compute.operators if not each.is_node and each.us > 0]
    scores = [_batched_product(each) for each in forward]
    for at, operator in enumerate(forward):
        inputs = operator.pieces[0].inputs if operator.short_name == "softmax" else None
        if not inputs or len(inputs.sizes[0]) < 3:
            continue
        size = math.prod(inputs.sizes[0])
        before = (back for back in range(at - 1, max(at - _MAX_GAP, -1), -1) if scores[back][1] == size)
        after = (on for on in range(at + 1, min(at + _MAX_GAP, len(forward))) if scores[on][0] == size)
        if (first := next(before, None)) is not None and (last := next(after, None)) is not None:
            yield forward[first : last + 1]


def _batched_product(operator: Operator) -> tuple[int, int]:
    """The elements of its first input and of its output, or zeros."""
    for piece in operator.pieces:
        if piece.counted and "bmm" in piece.name:
            batch, rows, inner, columns = piece.counted.sizes
            return batch * rows * inner, batch * rows * columns
    return 0, 0


def _estimate(compute: Compute, speeds: GpuSpeeds, estimate: Estimate) -> None:
    nodes: dict[Operator, list[Operator]] = {}
    for node in compute.operators:
        if node.forward:
            nodes.setdefault(node.forward, []).append(node)
    for forward in _written_out(compute):
        pieces = [piece for each in forward for one in (each, *nodes.get(each, ())) for piece in one.pieces]
        products = [piece.counted for piece in pieces if piece.counted and piece.counted.kind is Work.PRODUCT]
        precision = "half" if products[0].dtype in HALF else "float32"
        # The fused backward pass makes the scores again: seven products in all, in place of six.
        flops = sum(each.flops for each in products) * (7 / 6 if len(products) > 2 else 1)
        factor = flops / (_SHARE_OF_PEAK[precision] * speeds.flops[precision]) / sum(piece.us for piece in pieces)
        for piece in pieces:
            estimate.scale(piece, factor)
