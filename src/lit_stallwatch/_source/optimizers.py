"""Adds lines just after an optimizer is made, whatever makes it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.script_layout import Made
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import ReadyModel
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import Tree, cst

_NAMES_WEIGHTS = re.compile(r"model|net|module|param", re.IGNORECASE)
_RETURNS_AN_OPTIMIZER = "configure_optimizers"


def after_optimizer(project: Project, made: Made, alike: int, lines_for: Callable[[str, str], str]) -> Change | None:
    """At the outermost statement that names it, unless that makes more than the `alike` ones that a trial has seen.

    `lines_for` is given its name, and one level of indentation.
    """
    for call, names in _calls_that_made(project, made):
        tree, statement = call.tree, call.tree.parent(call.node)
        line = tree.parent(statement)
        if not (isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1):
            continue
        given = [each.value for each in call.node.args]
        weights = [each for each in given if _NAMES_WEIGHTS.search(tree.code(each))] or given
        counts = (project.sources.callers.count(tree, each, by_arguments=False) for each in weights)
        if max(counts, default=1) > alike:
            continue
        place, function = Code(call.path, tree, line), tree.enclosing(line, cst.FunctionDef)
        variables: list[cst.BaseExpression] = [*tree.find(cst.Name, line), *tree.find(cst.Attribute, line)]
        assigned = (tree.code(each) for each in variables if tree.assigned_value(each) is call.node)
        if name := next((each for each in assigned if each in names), None):
            code = lines_for(name, tree.one_level(line))
            return Change(ReadyModel(name, place, goes_before=False).with_import("torch", code))
        if isinstance(statement, cst.Return) and function and function.name.value == _RETURNS_AN_OPTIMIZER:
            name = free_name(tree, line)
            code = f"{lines_for(name, tree.one_level(line))}\nreturn {name}"
            row, column = tree.start(statement)
            naming = Edit((row, column), (row, column + len("return")), f"{name} =")
            return Change([(call.path, naming), *ReadyModel(name, place, goes_before=False).with_import("torch", code)])
    return None


def free_name(tree: Tree, statement: cst.CSTNode) -> str:
    taken = {each.value for each in tree.find(cst.Name, tree.enclosing(statement, cst.FunctionDef))}
    name = "optimizer"
    while name in taken:
        name = f"fused_{name}"
    return name


def _calls_that_made(project: Project, made: Made) -> Iterator[tuple[Code[cst.Call], list[str]]]:
    for at in reversed(made.stack):
        if tree := project.sources.tree_of(at.place[0]):
            yield from ((Code(at.place[0], tree, call), at.names) for call in tree.calls_at(at.place[1]))
