"""Tells a Python number from its source."""

import libcst as cst

from lit_stallwatch._source.tree import Tree, called, last_name, number_in, receiver

_LIGHTNING_COUNTS = ("global_step", "current_epoch", "batch_idx")
_MAX_HOPS = 3  # from a name to what was assigned to it


def is_number(tree: Tree, node: cst.BaseExpression, hops: int = _MAX_HOPS) -> bool:
    """Whether the source shows it to be a Python number, and no array or NumPy scalar."""
    if isinstance(node, cst.BinaryOperation):
        return is_number(tree, node.left, hops) and is_number(tree, node.right, hops)
    if isinstance(node, cst.Call):
        if receiver(node):
            return called(node) == "numel" or (called(node) == "size" and bool(node.args))
        return called(node) in ("len", "float", "int")
    if isinstance(node, cst.Subscript):
        return last_name(node.value) == "shape" and isinstance(node.slice[0].slice, cst.Index)
    if number_in(node) is not None or last_name(node) in _LIGHTNING_COUNTS:
        return True
    mentions = tree.mentions(node) if hops and isinstance(node, cst.Name) else []
    rebound = any(isinstance(tree.parent(each), cst.Param | cst.For | cst.AugAssign) for each in mentions)
    values = tree.values_of(node) if mentions and not rebound else []
    return bool(values) and all(is_number(tree, value, hops - 1) for value in values)
