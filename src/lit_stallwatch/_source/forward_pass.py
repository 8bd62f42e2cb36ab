"""Puts a step's calls of its models in a `with` block, for autocast."""

from __future__ import annotations

from lit_stallwatch._model.edit import Edit, apply_edits
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import calls_of, import_of, serves_other_models
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import cst


def around_each_call(project: Project, opening: str) -> Change | None:
    """Each statement that calls a model, whose one tensor is turned back into float32. None unless all can have it."""
    widened: dict[Code[cst.CSTNode], list[Edit]] = {}
    for model in project.layout.models:
        calls = list(calls_of(project, model))
        if not (model.gives_one_tensor and 0 < len(model.calls) <= len(calls)):
            return None
        for call in calls:
            statement, end = call.tree.enclosing(call.node, cst.SimpleStatementLine), call.tree.end(call.node)
            if not statement or serves_other_models(project, call):
                return None
            widened.setdefault(Code(call.path, call.tree, statement), []).append(Edit(end, end, ".float()"))
    return Change.of_all([_in_block(statement, opening, edits) for statement, edits in widened.items()])


def _in_block(statement: Code[cst.CSTNode], opening: str, edits: list[Edit]) -> Change | None:
    tree, node = statement.tree, statement.node
    start, end = tree.start(node)[0], tree.end(node)[0]
    lines = apply_edits(tree.lines[start - 1 : end], edits, start).split("\n")
    has_long_string = any(quotes in line for line in lines for quotes in ('"""', "'''"))  # indenting would change it
    if has_long_string or (imports := import_of("torch", statement)) is None:
        return None
    text = "\n".join([tree.indentation(node) + opening, *(line and tree.one_level(node) + line for line in lines)])
    return Change([*imports, (statement.path, Edit((start, 0), (end, len(tree.lines[end - 1])), text))])
