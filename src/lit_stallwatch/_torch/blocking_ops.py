"""Which operators would make the host wait, were their tensors on a CUDA device."""

from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

import torch

from lit_stallwatch._torch.torch_internals import named_arguments, tree_leaves
from lit_stallwatch._torch.versions import assigns_scalars_on_device

OnDevice = Callable[[Any], bool]

# Tensor methods that hand a value to Python, with the operation that a trace would show.
READS = {
    **dict.fromkeys(("item", "__float__", "__int__", "__index__", "__complex__"), "aten::item"),
    **dict.fromkeys(("tolist", "numpy", "__array__"), "aten::to"),
    **dict.fromkeys(("__repr__", "__format__"), "print"),
    "__bool__": "aten::is_nonzero",
}
# The CUDA kernels of these operators read a status or a size back, which neither a tag nor the CPU kernel shows.
_READ_INSIDE = frozenset(
    ("_linalg_check_errors", "_linalg_eigh", "_linalg_eigvals", "_linalg_svd", "cholesky", "cholesky_inverse",
     "linalg_eig", "linalg_eigvals", "linalg_matrix_exp", "linalg_pinv", "unique_consecutive", "unique_dim")
)  # fmt: skip
# These operators need the named argument as a number, or check its range, so a tensor given for it is read back.
_READ_ARGUMENT = {
    **dict.fromkeys(("masked_fill", "masked_fill_", "index_fill", "index_fill_"), "value"),
    "normal": "std",
}
# On the CPU these operators check their input by reading it. On CUDA they don't.
CHECKED_ON_CPU_ONLY = frozenset(("one_hot", "quantile", "nanquantile"))
_MASKS = (torch.bool, torch.uint8)
_INDEXING = frozenset(("index", "index_put", "index_put_", "_index_put_impl_"))


def operation_of(function: str) -> str:
    """Returns the name that a trace would give to a torch function."""
    others = {"__getitem__": "index", "__setitem__": "index_put_", "cpu": "to", "cuda": "to", "tensor": "to"}
    return READS.get(function) or "aten::" + others.get(function, function)


def operation_of_subscript(function: str, index: Any) -> str:
    """Returns the operation that syncs in `x[index]`, given that one does.

    It reads a mask's count, reads a tensor that is used as a number, or uploads the index.
    """
    leaves = tree_leaves(index)
    tensors = [each for each in leaves + _slice_bounds(leaves) if isinstance(each, torch.Tensor)]
    if any(each.dtype in _MASKS for each in tensors):
        return operation_of(function)
    return "aten::item" if any(each.ndim == 0 for each in tensors) else "aten::_to_copy"


def _slice_bounds(indices: Iterable[Any]) -> list[Any]:
    return [bound for each in indices if isinstance(each, slice) for bound in (each.start, each.stop, each.step)]


def is_assigned_on_device(target: torch.Tensor, value: Any, on_device: OnDevice) -> bool:
    """Whether CUDA has a path of its own for `target[index] = value`, which the operators on a CPU don't show."""
    is_scalar = value.ndim == 0 and value.dtype == target.dtype if on_device(value) else isinstance(value, Number)
    return is_scalar and on_device(target) and assigns_scalars_on_device()


def blocking_in_assignment(index: Any, value: Any, on_device: OnDevice) -> str | None:
    """Returns the operation that would sync on that path, or None."""
    indices = index if isinstance(index, tuple) else (index,)
    if any(map(on_device, _slice_bounds(indices))):
        return "aten::item"
    arrays = [each for each in indices if isinstance(each, list | tuple | range) or getattr(each, "ndim", 0) > 0]
    if not all(map(on_device, arrays)):
        return "aten::_to_copy"
    is_masked_fill = len(arrays) == 1 and isinstance(value, Number)
    return "aten::index_put_" if any(each.dtype in _MASKS for each in arrays) and not is_masked_fill else None


def blocking_operation(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_device: OnDevice) -> str | None:
    """Returns the name of the operation that would sync, or None. At least one argument must be on the device."""
    name = op.overloadpacket.__name__
    if name in _INDEXING:
        return _blocking_in_indexing(name, named_arguments(op, args, kwargs), on_device)
    return (
        f"aten::{name.replace('_local_scalar_dense', 'item')}" if _blocks(name, op, args, kwargs, on_device) else None
    )


def _blocks(name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_device: OnDevice) -> bool:
    if name == "copy_":
        given = named_arguments(op, args, kwargs)
        return on_device(given["self"]) != on_device(given["src"]) and not given["non_blocking"]
    if name in _READ_ARGUMENT:
        return on_device(named_arguments(op, args, kwargs).get(_READ_ARGUMENT[name]))
    if name == "equal":
        return bool(args[0].shape == args[1].shape)
    if name == "isin" and all(isinstance(each, torch.Tensor) for each in args[:2]):
        # This is the formula in torch's own `isin`. From this size on it sorts, and finds the distinct values first.
        return bool(args[1].numel() >= int(10 * args[0].numel() ** 0.145) and not kwargs.get("assume_unique"))
    if name == "histc":
        given = named_arguments(op, args, kwargs)
        return bool(given["min"] == given["max"])
    if torch.Tag.dynamic_output_shape in op.tags:
        return named_arguments(op, args, kwargs).get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or name in _READ_INSIDE


def _blocking_in_indexing(name: str, given: dict[str, Any], on_device: OnDevice) -> str | None:
    indices = [index for index in tree_leaves(given["indices"]) if isinstance(index, torch.Tensor)]
    masks = [index for index in indices if index.dtype in _MASKS]
    values = given.get("values")
    host_value = values is not None and not on_device(values)
    if host_value and given["values"].numel() == 1 and len(masks) == len(indices) == 1 and not given.get("accumulate"):
        masks, host_value = [], False  # torch turns this case into a masked_fill, which doesn't sync
    if host_value or not all(map(on_device, indices)):
        return "aten::_to_copy"
    return f"aten::{name}" if masks else None
