"""What TF32 and mixed precision would do to a step.

The factors are estimates, most of them from traces of library models on an H100, in float32 and in bfloat16.
"""

import math
import re
from collections import Counter

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.gpu_speeds import HALF, KERNEL_US, GpuSpeeds
from lit_stallwatch._evidence.operators import Operator, Piece
from lit_stallwatch._evidence.work import Kind, OpCost, can_count
from lit_stallwatch._findings.estimate import Estimate
from lit_stallwatch._model.steps import Part

_OFF_TENSOR_CORES = re.compile(r"sgemm|ffma")  # in the name of a kernel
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
# What the host spends, as multiples of its mean time for a launch: more for a product, and for each cast.
_HOST_FOR_SEEN_SHAPE, _HOST_FOR_NEW_SHAPE, _CAST = 0.15, 0.8, 0.65
_CAST_BYTES = 6  # to read an element in float32, and write it in half precision
_CASTS = {Kind.PRODUCT: 2.3, Kind.CONVOLUTION: 1.2, Kind.GROUPED_CONVOLUTION: 1.2, Kind.ATTENTION: 0.0}  # for each call


def uses_half(compute: Compute) -> bool:
    counted = [(piece.counted.dtype in HALF, piece.counted.flops) for _, piece in compute.pieces() if piece.counted]
    return (
        compute.calls.autocast or sum(flops for half, flops in counted if half) > sum(flops for _, flops in counted) / 2
    )


def is_slow_product(piece: Piece) -> bool:
    """A matrix product in float32 that the tensor cores don't run."""
    is_product = piece.counted.kind is Kind.PRODUCT if piece.counted else can_count(piece.name) and "mm" in piece.name
    return is_product and any(_OFF_TENSOR_CORES.search(kernel) for _, kernel, _ in piece.launches)


def arithmetic_ms(compute: Compute) -> float:
    """What a step's counted work would take at the GPU's full speed, in the precision that it has now."""
    if not compute.speeds:
        return 0.0  # an unknown GPU sets no limit
    rates, us = compute.speeds.flops, 0.0
    for operator, piece in compute.pieces():
        if (work := piece.counted) and operator.part != Part.OPTIMIZER:
            precision = "half" if work.dtype in HALF else "float32" if is_slow_product(piece) else "tf32"
            us += min(work.flops / rates.get(precision, rates["float32"]), piece.us)
    return compute.per_step_ms(us)


def with_tf32(compute: Compute, speeds: GpuSpeeds, estimate: Estimate) -> None:
    _choose_kernels(compute, estimate)
    for _, piece in compute.pieces():
        if piece.counted and piece.counted.kind is Kind.PRODUCT and piece.counted.dtype == "float32":
            us = speeds.us_for(piece.counted, "tf32") * _tf32_penalty(piece.counted)
            estimate.scale(piece, min(us / piece.us, 1))
        elif is_slow_product(piece):  # of a trace with no shapes
            estimate.scale(piece, min(speeds.flops["float32"] / speeds.flops["tf32"] + 2 * KERNEL_US / piece.us, 1))


def _choose_kernels(compute: Compute, estimate: Estimate) -> None:
    """cuBLAS takes longer to launch a product on the tensor cores, most of all one of a size that it hasn't met."""
    products = [
        (each.step, piece, piece.counted.sizes)
        for each, piece in compute.pieces()
        if piece.counted and piece.counted.sizes
    ]
    steps_with = Counter(sizes for _, sizes in {(step, sizes) for step, _, sizes in products})
    launch_us = estimate.launch_us(Part.FORWARD, Part.BACKWARD)
    for _, piece, sizes in products:
        estimate.add_host(
            piece, launch_us * (_HOST_FOR_SEEN_SHAPE if steps_with[sizes] == compute.steps else _HOST_FOR_NEW_SHAPE)
        )


def _tf32_penalty(work: OpCost) -> float:
    return 2.0 if any(size % 4 for size in work.sizes[2:]) else 1.0


def with_mixed_precision(compute: Compute, speeds: GpuSpeeds, estimate: Estimate, *, channels_last: bool) -> None:
    """Kernels get shorter, but each cast of a weight or an input is one more launch, forward and backward."""
    launch_us = estimate.launch_us(Part.FORWARD, Part.BACKWARD)
    _choose_kernels(compute, estimate)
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
    if work.kind is Kind.PRODUCT:
        us = speeds.us_for(work, "half")
        return min(us * (_UNALIGNED if any(size % 8 for size in work.sizes[2:]) and work.sizes[0] == 1 else 1), now_us)
    if work.kind is Kind.GROUPED_CONVOLUTION:
        return min(
            now_us * _GROUPED, max(work.bytes / 2 / (_GROUPED_BANDWIDTH * speeds.bytes), speeds.us_for(work, "half"))
        )
    # A GPU whose half precision is less far ahead of its float32 gains less.
    if work.kind is Kind.ATTENTION:
        return now_us * max(_ATTENTION, speeds.flops["float32"] / speeds.flops["half"])
    return now_us * _CONVOLUTION


def _cast_elements(work: OpCost, operator: Operator) -> float:
    """The weight, and for a product half of its inputs: the others come from a product, and are in half precision."""
    if work.kind is not Kind.PRODUCT:
        return work.weights
    batch, rows, inner, columns = work.sizes
    weight = math.prod(sorted((rows, inner, columns))[:2]) if batch == 1 else 0
    return weight + batch * rows * (columns if operator.is_node else inner) / 2
