"""Finds every use of one variable in a file, if the user's files can show that there are no others."""

from __future__ import annotations

from lit_stallwatch._source.callers import Callers, global_uses
from lit_stallwatch._source.tree import Tree, called, cst, inherits, last_name

_SEE_ALL_NAMES = ("locals()", "globals()", "vars()")
_SEE_ALL_ATTRIBUTES = ("vars", "asdict", "astuple")


def all_mentions(tree: Tree, variable: cst.BaseExpression, callers: Callers) -> list[cst.BaseExpression] | None:
    """Returns every use of the variable, or None if it may also be used in a way that the source doesn't show."""
    if isinstance(variable, cst.Name):
        dumps = [call for call in tree.find(cst.Call) if not call.args and tree.code(call) in _SEE_ALL_NAMES]
        return None if dumps or _is_imported(tree, variable, callers) else tree.mentions(variable)
    owner = tree.enclosing(variable, cst.ClassDef)
    if not (isinstance(variable, cst.Attribute) and owner and _is_self(variable.value)):
        return None  # another class's code may read it
    dumped = [call.args[0].value for call in tree.find(cst.Call) if called(call) in _SEE_ALL_ATTRIBUTES and call.args]
    dumped += [each.value for each in tree.find(cst.Attribute) if last_name(each) == "__dict__"]
    if any(_is_instance(tree, each, owner) for each in dumped):
        return None
    name = variable.attr.value
    elsewhere = [(other, each) for other in callers.others_with(tree, f".{name}") for each in other.find(cst.Attribute)]
    if any(last_name(each) == name and _may_be_ours(other, each, owner) for other, each in elsewhere):
        return None  # only this file is edited
    verdicts = {
        each: _belongs_to(tree, cst.ensure_type(each, cst.Attribute), owner) for each in tree.mentions(variable)
    }
    return None if None in verdicts.values() else [each for each, is_ours in verdicts.items() if is_ours]


def _is_imported(tree: Tree, variable: cst.Name, callers: Callers) -> bool:
    """Whether another file takes a global of that name from a module."""
    if all(tree.enclosing(each, cst.FunctionDef) for each in tree.mentions(variable)):
        return False
    others = callers.others_with(tree, variable.value)
    return any(global_uses(other, variable.value, is_defined_here=False) for other in others)


def _may_be_ours(other: Tree, attribute: cst.Attribute, owner: cst.ClassDef) -> bool:
    """For an attribute in another file. It is not if it is a module's, as `np.sum` is."""
    imported = {alias.evaluated_alias or last_name(alias.name) for alias in other.find(cst.ImportAlias)}
    return last_name(attribute.value) not in imported and _belongs_to(other, attribute, owner) is not False


def _belongs_to(tree: Tree, attribute: cst.Attribute, owner: cst.ClassDef) -> bool | None:
    """Whether the attribute is on an instance of `owner`. None if the source doesn't show that either way."""
    if isinstance(call := tree.parent(attribute), cst.Call) and call.func is attribute:
        return False  # a method, as in x.sum()
    return _is_instance(tree, attribute.value, owner)


def _is_instance(tree: Tree, node: cst.BaseExpression, owner: cst.ClassDef) -> bool | None:
    if _is_self(node) and (holder := tree.enclosing(node, cst.ClassDef)):
        return holder is owner or inherits(holder, owner) or inherits(owner, holder)
    mentions = tree.mentions(node)
    makers = {called(value) for value in tree.values_of(node)}
    return True if makers == {owner.name.value} and not any(map(tree.is_bound_unseen, mentions)) else None


def _is_self(node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Name) and node.value == "self"
