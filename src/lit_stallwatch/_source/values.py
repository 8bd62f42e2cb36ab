"""Follows an argument back to the place where its value is written."""

import libcst as cst

from lit_stallwatch._source.settings import arguments_passed_for
from lit_stallwatch._source.switches import is_literal
from lit_stallwatch._source.tree import Tree, argument, last_name, positional, string_in

_MAX_HOPS = 4  # a choice: enough for a value that is passed through a few functions, and it ends any cycle


def origin_of(tree: Tree, node: cst.BaseExpression, hops: int = _MAX_HOPS) -> cst.BaseExpression:
    """The expression that a plain variable or parameter stands for, as far as the file shows exactly one."""
    if not (hops and isinstance(node, cst.Name)) or is_literal(node):
        return node
    mentions = tree.mentions(node)
    sources: list[cst.BaseExpression | None] = [*tree.values_of(node)]
    for bound in (each for each in mentions if tree.is_bound_unseen(each)):
        parameter = tree.parent(bound)
        passed = arguments_passed_for(tree, parameter) if isinstance(parameter, cst.Param) else [None]
        sources += [each or getattr(parameter, "default", None) for each in passed]
    if any(isinstance(tree.parent(each), cst.AugAssign) for each in mentions):
        return node
    return origin_of(tree, sources[0], hops - 1) if sources and sources[0] and len(set(sources)) == 1 else node


def is_used_once(tree: Tree, node: cst.BaseExpression, keyword: str) -> bool:
    """Whether a variable is given to nothing but that keyword, so that changing it changes nothing else."""
    reads = [each for each in tree.mentions(node) if not (tree.assigned_value(each) or tree.is_bound_unseen(each))]
    return all(last_name(getattr(tree.parent(each), "keyword", None)) == keyword for each in reads)


def key_of(node: cst.BaseExpression) -> str | None:
    """The `workers` of `args.workers`, `config["workers"]` and `config.get("workers")`."""
    if isinstance(node, cst.Subscript) and isinstance(index := node.slice[0].slice, cst.Index):
        return string_in(index.value)
    if isinstance(node, cst.Call) and last_name(node.func) in ("get", "getenv"):
        return string_in(next(iter(positional(node)), None))
    return last_name(node) or None


def default_of_flag(tree: Tree, flag: str) -> cst.BaseExpression | None:
    """The default that the file gives an argparse flag, if it is a literal."""
    calls = [call for call in tree.calls_to("add_argument") if flag in map(string_in, positional(call))]
    default = argument(calls[0], "default") if len(calls) == 1 else None
    return default if default and is_literal(default) else None


def values_under_key(tree: Tree, key: str) -> list[cst.BaseExpression]:
    """What the file puts under that key of any dictionary, as in `{"key": 1}` and `dict(key=1)`."""
    in_braces = [each.value for each in tree.find(cst.DictElement) if string_in(each.key) == key]
    return in_braces + [value for call in tree.calls_to("dict") if (value := argument(call, key))]
