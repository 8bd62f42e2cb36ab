"""Counts the work of a matrix product, a convolution or an attention, from its arguments."""

import math
import re
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from lit_stallwatch._model.trace import Inputs

_BYTES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2}
_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?")
_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}  # the place of the first matrix
# Operators that read none of their first argument, or only some of it.
_PICKS = re.compile(
    r"aten::_?(unsafe_|new_)?(select|slice|narrow|view|reshape|as_strided|expand|permute|transpose|t|(un)?squeeze|"
    r"(un)?flatten|unbind|split|chunk|detach|alias|contiguous|to|empty|resolve|result_type|index|gather|embedding)(_\w+)?"
)


class Kind(Enum):
    PRODUCT = "matrix product"
    CONVOLUTION = "convolution"
    GROUPED_CONVOLUTION = "grouped convolution"
    ATTENTION = "attention"


class OpCost(NamedTuple):
    kind: Kind
    dtype: str
    flops: float
    elements: float  # that it reads or writes
    sizes: tuple[int, ...] = ()  # of a product: its batch, its rows, its inner size and its columns
    weights: float = 0  # the elements of a convolution's weight

    @property
    def bytes(self) -> float:
        return self.elements * _BYTES.get(self.dtype, 1)


def can_count(name: str) -> bool:
    return _counter(name) is not None


def count(name: str, inputs: Inputs | None) -> OpCost | None:
    """None where the arguments were not recorded, or are not those that the operator is known to take."""
    try:
        return counter(name, inputs) if inputs and (counter := _counter(name)) else None
    except (ValueError, IndexError, ZeroDivisionError):
        return None


def input_bytes(inputs: Inputs) -> float:
    return sum(
        math.prod(size) * _BYTES.get(dtype, 1) for size, dtype in zip(inputs.sizes, inputs.dtypes, strict=True) if dtype
    )


def largest_input_bytes(inputs: Inputs) -> float:
    tensors = zip(inputs.sizes, inputs.dtypes, strict=True)
    return max((math.prod(size) * _BYTES.get(dtype, 1) for size, dtype in tensors if dtype), default=0)


def reads_its_inputs(name: str) -> bool:
    """False for a view, and for what only picks from a tensor."""
    return not _PICKS.fullmatch(name)


@lru_cache(maxsize=4096)  # it is asked for each operator in a trace
def _counter(name: str) -> Callable[[str, Inputs], OpCost] | None:
    if name in ("aten::convolution", "aten::convolution_backward"):
        return _convolution
    return _product if name in _PRODUCTS else _attention if _ATTENTION.fullmatch(name) else None


def _product(name: str, inputs: Inputs) -> OpCost:
    at = _PRODUCTS[name]
    (*batches, rows, inner), columns = inputs.sizes[at], inputs.sizes[at + 1][-1]
    batch = math.prod(batches)
    elements = batch * (rows * inner + inner * columns + rows * columns)
    sizes = batch, rows, inner, columns
    return OpCost(Kind.PRODUCT, inputs.dtypes[at] or "", 2.0 * math.prod(sizes), elements, sizes)


def _convolution(name: str, inputs: Inputs) -> OpCost:
    at = int(name.endswith("_backward"))  # which is first given the output's gradient
    image, weight = inputs.sizes[at], inputs.sizes[at + 1]
    stride, padding, dilation, (transposed,), _, (groups,) = inputs.values[at + 3 : at + 9]
    if at:
        output, passes = inputs.sizes[0], sum(inputs.values[10][:2])
    else:
        sides = [
            side * stride[axis % len(stride)]
            if transposed
            else (side + 2 * padding[axis % len(padding)] - dilation[axis % len(dilation)] * (kernel - 1) - 1)
            // stride[axis % len(stride)]
            + 1
            for axis, (side, kernel) in enumerate(zip(image[2:], weight[2:], strict=True))
        ]
        output, passes = (image[0], weight[1] * groups if transposed else weight[0], *sides), 1
    positions = image[0] * math.prod((image if transposed else output)[2:])
    elements = passes * sum(map(math.prod, (image, weight, output)))
    kind = Kind.GROUPED_CONVOLUTION if groups > 1 else Kind.CONVOLUTION
    return OpCost(
        kind, inputs.dtypes[at] or "", 2.0 * passes * positions * math.prod(weight), elements, weights=math.prod(weight)
    )


def _attention(name: str, inputs: Inputs) -> OpCost:
    at = int(name.endswith("_backward"))
    query, key = inputs.sizes[at], inputs.sizes[at + 1]
    products = 5 if at else 2  # the backward pass makes the scores again
    elements = 2 * (1 + at) * (math.prod(query) + math.prod(key))
    return OpCost(Kind.ATTENTION, inputs.dtypes[at] or "", 2.0 * products * math.prod(query) * key[-2], elements)
