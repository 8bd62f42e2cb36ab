"""Finds a sync in its file, and tells what the code around it does with the result."""

from __future__ import annotations

from dataclasses import dataclass

from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.numbers import is_number
from lit_stallwatch._source.tree import Tree, argument, called, cst, last_name, positional, string_in

# Functions and methods, by what they do to a tensor.
READS = ("item", "float", "int", "bool", "tolist", "cpu", "numpy")
MOVES = ("to", "cuda", "type_as", "copy_")
FROM_DATA = ("tensor", "as_tensor", "new_tensor")
_PRINTS = ("print", "info", "debug", "warning", "write", "set_postfix", "set_description", "add_scalar", "format")
_FINITE_CHECKS = ("isnan", "isinf", "isfinite")


@dataclass(frozen=True, slots=True)
class Usage:
    """What the source shows about the expression that syncs. A field's comment gives code for which it is true."""

    call: str = ""  # the function that is called, or "index"
    assigned_to: bool = False  # x[i] = ...
    list_index: bool = False  # x[[0, 2]]
    rules_out_mask: bool = False  # x[:n], x[0] or x[i] = 0.5
    names_host: bool = False  # x.to("cpu")
    in_condition: bool = False
    checks_finite: bool = False  # if loss.isnan(): ...
    read_as_number: bool = False  # x.cpu().item()
    as_size: bool = False  # range(n), or x[:n]
    printed: bool = False
    beside_download: bool = False  # the file copies to the host with non_blocking=True


def expressions_at(tree: Tree, location: CallSite) -> list[cst.BaseExpression]:
    """Returns the call or subscript that syncs.

    Python 3.10 records only the line, so there may be several candidates.
    """
    nodes: list[cst.BaseExpression] = [*tree.find(cst.Call), *tree.find(cst.Subscript)]
    if location.span:
        start, end = location.span[:2], location.span[2:]
        # Python starts a method's call at the method's name, where that is on a later line than its object.
        return [node for node in nodes if tree.end(node) == end and start in (tree.start(node), _name_at(tree, node))]
    nodes = [node for node in nodes if _name_at(tree, node)[0] == location.line]
    if location.expression:
        return [node for node in nodes if tree.code(node) == location.expression]
    calls: list[cst.BaseExpression] = [node for node in nodes if isinstance(node, cst.Call)]
    if any(not frame.startswith("torch/") for frame in location.library):
        return calls
    choices = [READS, (*MOVES, *FROM_DATA)]
    if location.operands and all(operand.on_host for operand in location.operands):
        choices.reverse()
    return next((found for names in choices if (found := [call for call in calls if called(call) in names])), nodes[:1])


def usage_at(tree: Tree, location: CallSite) -> Usage:
    node = next(iter(expressions_at(tree, location)), None)
    test = _condition_at(tree, location.line, node)
    around = [each for each in tree.ancestors(node) if isinstance(each, cst.BaseExpression)] if node else []
    printers: list[cst.BaseExpression] = [*tree.find(cst.Call), *tree.find(cst.FormattedString)]
    on_line = [each for each in printers if tree.start(each)[0] == location.line]
    return Usage(
        call="index" if isinstance(node, cst.Subscript) else called(node),
        assigned_to=bool(node and tree.assigned_value(node)),
        list_index=isinstance(node, cst.Subscript) and any(map(_is_list, node.slice)),
        rules_out_mask=isinstance(node, cst.Subscript) and _rules_out_mask(tree, node),
        names_host=isinstance(node, cst.Call) and _moves_to_host(node),
        in_condition=test is not None,
        checks_finite=bool(test) and any(called(call) in _FINITE_CHECKS for call in tree.find(cst.Call, test)),
        read_as_number=called(tree.call_on(node)) == "item" or called(tree.call_with(node)) == "float",
        as_size=called(node) == "range"
        or any(called(each) == "range" or _is_index_of(tree, node, each) for each in around),
        printed=any(called(each) in _PRINTS or isinstance(each, cst.FormattedString) for each in around or on_line),
        beside_download=downloads_in_background(tree),
    )


def downloads_in_background(tree: Tree) -> bool:
    """Whether the file may start a copy to the host without waiting for it.

    Any sync may then be there to wait for it.
    """
    return any(
        last_name(argument(call, "non_blocking")) not in ("", "False")
        and (called(call) == "copy_" or _moves_to_host(call))
        for call in tree.find(cst.Call)
    )


def _name_at(tree: Tree, node: cst.BaseExpression) -> tuple[int, int]:
    """Returns the position of the method's name in a method call, or else the start of the node."""
    method = node.func if isinstance(node, cst.Call) else None
    return tree.start(method.attr if isinstance(method, cst.Attribute) else node)


def _condition_at(tree: Tree, line: int, node: cst.BaseExpression | None) -> cst.BaseExpression | None:
    conditions = cst.If, cst.While, cst.Assert, cst.IfExp, cst.CompIf
    for test in (each.test for kind in conditions for each in tree.find(kind)):  # type: ignore[attr-defined]
        if tree.within(node, test) if node else tree.spans(test, line):
            return test  # type: ignore[no-any-return]
    return None


def _is_list(element: cst.SubscriptElement) -> bool:
    return isinstance(element.slice, cst.Index) and isinstance(element.slice.value, cst.List | cst.ListComp)


def _rules_out_mask(tree: Tree, node: cst.Subscript) -> bool:
    """Whether the source shows that the index is not a boolean mask."""
    value = tree.assigned_value(node)
    if value and len(node.slice) == 1 and is_number(tree, value):
        return True  # assigning a number through a mask would not have synced
    indices = [each.slice.value for each in node.slice if isinstance(each.slice, cst.Index)]
    return all(isinstance(each, cst.Ellipsis) or last_name(each) == "None" or is_number(tree, each) for each in indices)


def _is_index_of(tree: Tree, node: cst.CSTNode | None, outer: cst.CSTNode) -> bool:
    return bool(node and isinstance(outer, cst.Subscript) and not tree.within(node, outer.value))


def _moves_to_host(call: cst.Call) -> bool:
    return called(call) == "to" and names_host(argument(call, "device", 0))


def names_host(target: cst.CSTNode | None) -> bool:
    """Whether a device argument looks like the CPU, by its text or its name."""
    if isinstance(target, cst.Call):  # torch.device("cpu")
        target = next(iter(positional(target)), None)
    name = (string_in(target) or last_name(target)).lower()
    return "cpu" in name or "host" in name
