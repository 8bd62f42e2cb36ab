"""Finds where a training step calls its models, and where they are ready to be trained."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.script_layout import Model, ModelName
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import Tree, cst

_STAY_INSIDE = {"graphed", "compile"}


class ReadyModel(NamedTuple):
    """A place for a line that changes a model once, before it is trained."""

    name: str
    statement: Code[cst.CSTNode]
    goes_before: bool  # that statement, or else after it
    may_be_another: bool = False  # in a call of that function which no trial has reached

    def line(self, code: str) -> tuple[str, Edit]:
        path, tree, node = self.statement.path, self.statement.tree, self._past_earlier_fixes()
        code = code.replace("\n", f"\n{tree.indentation(node)}")
        if not self.goes_before:
            return path, tree.line_after(node, code)
        line = tree.start(node)[0]
        while line > 1 and tree.lines[line - 2].lstrip().startswith("#"):  # a comment stays with its statement
            line -= 1
        return path, Edit((line, 0), (line, 0), f"{tree.indentation(node)}{code}\n")

    def with_import(self, module: str, code: str) -> list[tuple[str, Edit]]:
        """For a line that needs that module."""
        imports = import_of(module, self.statement)
        return [self.line(f"import {module}\n{code}")] if imports is None else [*imports, self.line(code)]

    def _past_earlier_fixes(self) -> cst.CSTNode:
        """`in_bfloat16` goes around what replays or compiles a model, so it stays the last of such lines."""
        tree, node = self.statement.tree, self.statement.node
        block = list(next(tree.ancestors(node)).children)
        at = block.index(node)
        others, words = (block[:at][::-1], {"in_bfloat16"}) if self.goes_before else (block[at + 1 :], _STAY_INSIDE)
        fixes = takewhile(lambda each: words & tree.words_in(each) and not tree.find(cst.Return, each), others)
        return [node, *fixes][-1]


def import_of(module: str, before: Code[cst.CSTNode]) -> list[tuple[str, Edit]] | None:
    """The edit that imports it among the file's first imports, if one is needed. None where the file has none."""
    tree = before.tree
    at_the_top = [each for each in tree.find(cst.SimpleStatementLine) if isinstance(tree.parent(each), cst.Module)]
    imports = [each for each in at_the_top if isinstance(each.body[0], cst.Import | cst.ImportFrom)]
    if any(re.fullmatch(rf"import (.+, *)?{module}(\.[\w.]+)?(,.+)?", tree.code(each.body[0])) for each in imports):
        return []
    earlier = [each for each in imports if tree.end(each) < tree.start(before.node)]
    return [(before.path, tree.line_after(earlier[-1], f"import {module}"))] if earlier else None


def calls_of(project: Project, model: Model, method: str = "") -> Iterator[Code[cst.Call]]:
    """Each `model(...)` of a step, or each call of a `method` such as ".forward"."""
    for (path, line), name in model.calls:
        if tree := project.sources.tree_of(path):
            calls = (call for call in tree.calls_at(line) if tree.code(call.func).replace('"', "'") == name + method)
            yield from (Code(path, tree, call) for call in calls)


def called_plainly(project: Project, models: list[Model], change: Change | None) -> Change | None:
    """Adds to a change of the models' calls what it needs: each `model.forward(...)` of a step becomes `model(...)`.

    None where such a line is given other things too, which may have nothing but a `forward`.
    """
    calls = [call for model in models for call in calls_of(project, model, ".forward")]
    if not change or any(serves_other_models(project, call) for call in calls):
        return None
    edits = [
        (call.path, call.tree.replace(method, call.tree.code(method.value)))
        for call in calls
        if isinstance(method := call.node.func, cst.Attribute)
    ]
    return Change(edits) + change


def serves_other_models(project: Project, call: Code[cst.Call]) -> bool:
    """Whether the line is given other models too, which no trial may reach."""
    return project.sources.callers.differ(call.tree, call.node.func)


def ready_models(project: Project, models: list[Model]) -> list[ReadyModel]:
    """Parts of one module have one place."""
    return list(dict.fromkeys(found[0] for each in models if (found := _best_place(project, each))))


def for_each_model(
    project: Project, models: list[Model], module: str, code_for: Callable[[Model, ModelName], str]
) -> Change | None:
    """Adds a line, which may need that module. Where other models may come by, it asks for the class that was tried."""
    lines: dict[tuple[ReadyModel, str], None] = {}
    for model in models:
        if found := _best_place(project, model):
            (at, name), code = found, code_for(model, found[1])
            if not at.may_be_another:
                lines[at, code] = None
            elif name.kind:
                test = f'type(getattr({at.name}, "module", {at.name})).__name__ == "{name.kind}"'
                indent = at.statement.tree.one_level(at.statement.node)
                lines[at, f"if {test}:  # the model that this was tried with\n{indent}{code}"] = None
    return Change.of_all([Change(at.with_import(module, code) if module else [at.line(code)]) for at, code in lines])


def before_training(project: Project, code: str) -> Change | None:
    """Adds a line that sets one of torch's switches."""
    at_the_loop = project.layout.loop and _ready(project, ModelName(project.layout.loop, "torch"))
    place = next(iter(ready_models(project, project.layout.models)), at_the_loop)
    return Change(place.with_import("torch", code)) if place else None


def _best_place(project: Project, model: Model) -> tuple[ReadyModel, ModelName] | None:
    """At the outermost of the user's lines that has a name for it."""
    places = [(place, name) for name in reversed(model.names) if (place := _ready(project, name))]
    # A line just before the training is sure to run. One after the model's making may be in a method that doesn't.
    return max(places, key=lambda each: each[0].goes_before, default=None)


def _ready(project: Project, name: ModelName) -> ReadyModel | None:
    path, line = name.place
    if not (tree := project.sources.tree_of(path)) or not (calls := tree.calls_at(line)):
        return None
    around = [each for each in tree.ancestors(calls[0]) if isinstance(each, cst.BaseStatement)][::-1]
    function = next((each for each in reversed(around) if isinstance(each, cst.FunctionDef)), None)
    statements = around[around.index(function) + 1 :] if function else around
    loops = [each for each in statements if isinstance(each, cst.For | cst.While)]
    calls_a_trainer = project.framework or (name.place == project.layout.loop and not loops)  # of any library
    if name.is_in_a_step or not (loops or calls_a_trainer):
        return _as_it_is_made(path, tree, around, name.text)
    root = name.text.partition(".")[0].partition("[")[0]
    uses: list[cst.BaseExpression] = [*tree.find(cst.Name, function), *tree.find(cst.Attribute, function)]
    uses = [each for each in uses if tree.code(each) in (root, name.text)]
    bound = [each for each in uses if tree.assigned_value(each) or tree.is_bound_unseen(each)]
    if not function:  # a function's own variable of that name is another one
        bound = [each for each in bound if not tree.enclosing(each, cst.FunctionDef)]
    candidates = [*loops, *statements[-1:]] if calls_a_trainer else loops
    statement = next((each for each in candidates if not any(tree.within(use, each) for use in bound)), None)
    variables = {next(iter(tree.mentions(each)), each): each for each in uses}  # one use of each
    may_be_another = any(project.sources.callers.differ(tree, each) for each in variables.values())
    return ReadyModel(name.text, Code(path, tree, statement), True, may_be_another) if statement else None


def _as_it_is_made(path: str, tree: Tree, around: list[cst.BaseStatement], name: str) -> ReadyModel | None:
    """Where only a method that runs in each step knows it, as with LightningCLI."""
    owner = next((each for each in reversed(around) if isinstance(each, cst.ClassDef)), None)
    if not owner or name.partition(".")[0] != "self":
        return None
    for variable in (each for each in tree.find(cst.Attribute, owner) if tree.code(each) == name):
        if statement := end_of_making(tree, variable):
            return ReadyModel(name, Code(path, tree, statement), False)
    makers = [each for each in owner.body.body if isinstance(each, cst.FunctionDef) and each.name.value == "__init__"]
    return ReadyModel(name, Code(path, tree, makers[0].body.body[-1]), False) if makers and name == "self" else None


def end_of_making(tree: Tree, variable: cst.Name | cst.Attribute) -> cst.CSTNode | None:
    """The statement after which the variable has its last value."""
    name = tree.code(variable)
    targets = [each for each in tree.mentions(variable) if tree.assigned_value(each) and tree.code(each) == name]
    if owner := tree.enclosing(variable, cst.ClassDef) if isinstance(variable, cst.Attribute) else None:
        targets = [each for each in targets if tree.within(each, owner)] or targets
    if not targets or not (last := tree.enclosing(targets[-1], cst.SimpleStatementLine)):
        return None
    # After the whole `if`, where the model is made in one of its branches.
    ends: cst.CSTNode = last
    for outer in tree.ancestors(last):
        if isinstance(outer, cst.FunctionDef) or (variable is not targets[-1] and tree.within(variable, outer)):
            break
        ends = outer if isinstance(outer, cst.If) and not isinstance(tree.parent(outer), cst.If) else ends
    return ends
