"""Decides from the source whether an expression is a Python number."""

from __future__ import annotations

import re

from lit_stallwatch._source.tree import Tree, called, cst, last_name, number_in, receiver

_LIGHTNING_COUNTS = ("global_step", "current_epoch")
_LIGHTNING_HOOK = re.compile(r"(training|validation|test|predict)_step|on_\w+")
_NAMED_AS_A_COUNT = re.compile(r"n|bs|bsz|(n|num)_\w+|\w*(size|steps|batches|accum\w*)", re.IGNORECASE)
_MAX_ASSIGNMENTS_FOLLOWED = 3


def is_number(tree: Tree, node: cst.BaseExpression, hops: int = _MAX_ASSIGNMENTS_FOLLOWED) -> bool:
    """Whether the source shows the expression to be a Python number, and not an array or a NumPy scalar."""
    if isinstance(node, cst.BinaryOperation):
        return is_number(tree, node.left, hops) and is_number(tree, node.right, hops)
    if isinstance(node, cst.Call):
        if receiver(node):
            return called(node) in ("numel", "item") or (called(node) == "size" and bool(node.args))
        return called(node) in ("len", "float", "int")
    if isinstance(node, cst.Subscript):
        return last_name(node.value) == "shape" and isinstance(node.slice[0].slice, cst.Index)
    if number_in(node) is not None or _is_lightning_counter(tree, node):
        return True
    mentions = tree.mentions(node) if hops and isinstance(node, cst.Name) else []
    rebound = any(tree.is_bound_unseen(each) or isinstance(tree.parent(each), cst.AugAssign) for each in mentions)
    values = tree.values_of(node) if mentions and not rebound else []
    return bool(values) and all(is_number(tree, value, hops - 1) for value in values)


def is_plain_factor(tree: Tree, node: cst.BaseExpression, hops: int = _MAX_ASSIGNMENTS_FOLLOWED) -> bool:
    """Whether the expression is a number, or a setting such as `args.batch_size` or a parameter `n=1`."""
    if is_number(tree, node) or last_name(node) == "shape" or called(node) == "size":  # batch, length = x.shape
        return True
    if isinstance(node, cst.BinaryOperation):
        return is_plain_factor(tree, node.left, hops) and is_plain_factor(tree, node.right, hops)
    if not hops or not isinstance(node, cst.Name | cst.Attribute):
        return False
    values = tree.values_of(node)
    defaults = [each.default for each in map(tree.parent, tree.mentions(node)) if isinstance(each, cst.Param)]
    unseen = not values or any(map(tree.is_bound_unseen, tree.mentions(node)))
    is_setting = _NAMED_AS_A_COUNT.fullmatch(last_name(node)) or any(number_in(each) is not None for each in defaults)
    return bool(is_setting or not unseen) and all(is_plain_factor(tree, value, hops - 1) for value in values)


def _is_lightning_counter(tree: Tree, node: cst.BaseExpression) -> bool:
    """Whether the expression is one of Lightning's integers: a hook's `batch_idx`, `global_step` or `current_epoch`."""
    hook = tree.enclosing(node, cst.FunctionDef)
    in_hook = isinstance(node, cst.Name) and hook and _LIGHTNING_HOOK.fullmatch(hook.name.value)
    named = (
        last_name(node) == "batch_idx"
        if in_hook
        else isinstance(node, cst.Attribute) and last_name(node) in _LIGHTNING_COUNTS
    )
    return named and not tree.values_of(node)
