"""Follows an argument back to the place where its value is written."""

import libcst as cst

from lit_stallwatch._source.settings import arguments_passed_for
from lit_stallwatch._source.switches import is_literal
from lit_stallwatch._source.tree import Tree, argument, called, last_name, positional, string_in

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


def is_used_once(tree: Tree, node: cst.BaseExpression, call: cst.Call) -> bool:
    """Whether a variable is read by nothing but that call, so that changing it changes nothing else."""
    reads = [each for each in tree.mentions(node) if not (tree.assigned_value(each) or tree.is_bound_unseen(each))]
    return all(tree.within(each, call) for each in reads)


def parameter_for(
    tree: Tree, function: cst.FunctionDef, call: cst.Call, given: cst.BaseExpression | None
) -> cst.Param | None:
    """The function's parameter that is `given` to the call, if it has no other use."""
    if not (isinstance(given, cst.Name) and is_used_once(tree, given, call)) or tree.values_of(given):
        return None
    parameters = (*function.params.params, *function.params.kwonly_params)
    return next((each for each in parameters if each.name.value == given.value), None)


def variables_in(tree: Tree, node: cst.CSTNode) -> set[str]:
    """The plain names in it, without attributes and keywords."""
    return {name.value for name in tree.find(cst.Name, node) if not _is_label(tree, name)}


def references(tree: Tree, name: str, *, is_method: bool) -> list[cst.Name]:
    """Where a function or a class of that name may be called or handed on."""
    imported = {alias.evaluated_alias or alias.evaluated_name for alias in tree.find(cst.ImportAlias)}
    found = []
    for each in (each for each in tree.find(cst.Name) if each.value == name):
        parent = tree.parent(each)
        if isinstance(parent, cst.Attribute) and parent.attr is each:
            found += [each] if is_method or tree.code(parent.value) in imported else []
        elif isinstance(parent, cst.ImportAlias):
            found += [each] if parent.asname else []  # its calls then have another name
        elif not (is_method or _is_label(tree, each) or isinstance(parent, cst.FunctionDef | cst.ClassDef)):
            found.append(each)
    return found


def reads_of_key(tree: Tree, key: str) -> list[cst.BaseExpression]:
    """Where a flag, a constant or a config's key of that name is read, other than to be shown."""
    nodes: list[cst.BaseExpression] = [*tree.find(cst.Attribute), *tree.find(cst.Subscript), *tree.find(cst.Call)]
    nodes += [name for name in tree.find(cst.Name) if name.value == key and not _is_label(tree, name)]
    return [
        each
        for each in nodes
        if key_of(each) == key and not (tree.assigned_value(each) or tree.is_bound_unseen(each))
        if not tree.enclosing(each, cst.FormattedString, cst.ImportAlias) and called(tree.call_with(each)) != "print"
    ]


def _is_label(tree: Tree, name: cst.Name) -> bool:
    parent = tree.parent(name)
    return name is getattr(parent, "attr", None) or name is getattr(parent, "keyword", None)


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
