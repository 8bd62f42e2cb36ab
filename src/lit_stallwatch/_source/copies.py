"""Edits for copies to the GPU."""

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import Operand
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.numbers import is_number
from lit_stallwatch._source.tree import Tree, argument, called, last_name, number_in, positional, receiver
from lit_stallwatch._source.usage import names_host

# The range that both int8 and uint8 hold. torch.full refuses a number that overflows its dtype; torch.tensor doesn't.
_FITS_ANY_DTYPE = (0, 127)


def upload_in_background(
    tree: Tree, call: cst.BaseExpression, operands: tuple[Operand, ...], loader_pins: bool | None, callers: Callers
) -> list[Edit] | None:
    """Returns the edit that adds `non_blocking=True` to an upload, or None if that may be unsafe.

    It is unsafe if the host may write to the pinned source again, or if another stream may read the result.
    """
    if not isinstance(call, cst.Call) or called(call) not in ("to", "cuda") or not receiver(call):
        return None
    if not operands or not all(operand.on_host and not operand.sparse for operand in operands):
        return None
    function = tree.enclosing(call, cst.FunctionDef)
    files = {tree, *(use.tree for use in (callers.uses_of(tree, function) if function else ()))}
    calls = [each for file in files for each in file.find(cst.Call)]
    if any(called(each) in ("stream", "Stream", "set_stream") for each in calls):
        return None
    if _may_be_given_the_host(tree, call, callers):
        return None
    pinned = {operand.pinned for operand in operands}
    # A DataLoader pins new memory for each batch. Memory that was pinned in any other way may be a reused buffer.
    may_be_pinned = pinned != {False} or callers.differ(tree, call.func, by_arguments=False)
    if (True in pinned and not loader_pins) or (may_be_pinned and any(map(_pins_by_hand, calls))):
        return None
    # `non_blocking` may be among them, given by position.
    has_flag = argument(call, "non_blocking") or {"True", "False"} & set(map(last_name, positional(call)))
    if has_flag or len(positional(call)) > 1 + (called(call) == "to"):
        return None
    return [edit] if (edit := tree.set_keyword(call, "non_blocking", "True")) else None


def make_on_device(tree: Tree, call: cst.BaseExpression) -> list[Edit] | None:
    """Returns the edits that make a tensor from Python data without a blocking copy, or None if none is safe."""
    if not isinstance(call, cst.Call) or len(positional(call)) != 1 or not (owner := receiver(call)):
        return None
    keywords = {last_name(each.keyword) for each in call.args[1:]}
    data, device = call.args[0].value, argument(call, "device")
    name = cst.ensure_type(call.func, cst.Attribute).attr
    is_method = called(call) == "new_tensor"
    if not (is_method or (last_name(owner) == "torch" and device)) or keywords - {"device", "dtype", "requires_grad"}:
        return None
    literal = number_in(data)
    fits = literal is not None and _FITS_ANY_DTYPE[0] <= literal <= _FITS_ANY_DTYPE[1]
    if fits or (not is_method and "dtype" not in keywords and is_number(tree, data)):
        at = tree.start(call.args[0])
        return [tree.replace(name, "new_full" if is_method else "full"), Edit(at, at, "(), ")]
    if called(call) != "tensor" or not device or "requires_grad" in keywords or tree.find(cst.Call, device):
        return None
    # Whatever the data is, this gives the same tensor. A small copy from new host memory doesn't wait.
    upload = f".to({tree.code(device)}, non_blocking=True)"
    return [tree.replace(device, '"cpu"'), Edit(tree.end(call), tree.end(call), upload)]


def fill_element(tree: Tree, target: cst.BaseExpression, callers: Callers) -> list[Edit] | None:
    """Returns the edit that turns `x[0] = 1.0` into `x[0].fill_(1.0)`, or None if that may be unsafe.

    Only a literal index is sure to give a view. With a list or a tensor, `fill_` would fill a copy.
    """
    statement = tree.enclosing(target, cst.Assign)
    if (
        not isinstance(target, cst.Subscript)
        or not statement
        or [each.target for each in statement.targets] != [target]
    ):
        return None
    if callers.differ(tree, target.value, by_arguments=False):
        return None  # another caller may pass a list or an array
    indices = [each.slice.value if isinstance(each.slice, cst.Index) else None for each in target.slice]
    if number_in(statement.value) is None or not all(isinstance(number_in(each), int) for each in indices):
        return None
    return [tree.replace(statement, f"{tree.code(target)}.fill_({tree.code(statement.value)})")]


def _may_be_given_the_host(tree: Tree, move: cst.Call, callers: Callers) -> bool:
    """A helper such as `move(tensors, device)` may also fetch results, outside the steps that were recorded."""
    if called(move) == "cuda":
        return False
    place = argument(move, "device", 0)
    passed = [each.node for each in callers.passed_for(tree, place)] if place else []
    return callers.differ(tree, place) or any(map(names_host, passed)) if place else False


def _pins_by_hand(call: cst.Call) -> bool:
    """Whether the call pins memory other than through a DataLoader."""
    return called(call) == "pin_memory" or (bool(argument(call, "pin_memory")) and "DataLoader" not in called(call))
