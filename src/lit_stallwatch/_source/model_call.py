"""Finds where a training step calls its model, and where that model is made."""

from __future__ import annotations

from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import Tree, argument, cst
from lit_stallwatch._source.values import origin_of


def called_model(project: Project) -> Code[cst.BaseExpression] | None:
    """The `model` of the step's `model(...)`."""
    for path, line in project.layout.model_stack[:1]:
        if tree := project.sources.tree_of(path):
            named = (call.func for call in tree.calls_at(line) if tree.code(call.func) == project.layout.model)
            return next((Code(path, tree, each) for each in named), None)
    return None


def serves_other_models(project: Project) -> bool:
    """Whether the line that calls the model is given others too, which no trial may reach."""
    model = called_model(project)
    return bool(model and project.sources.callers.differ(model.tree, model.node))


def call_on_model(project: Project, method: str) -> Change | None:
    """Adds `model.method` after the last assignment to the model."""
    if not (made := made_model(project)):
        return None
    name, statement = made
    return Change.of(statement.path, statement.tree.line_after(statement.node, f"{name}.{method}"))


def made_model(project: Project) -> tuple[str, Code[cst.CSTNode]] | None:
    """The model's name where it is made, and the statement after which it is ready."""
    if not (model := called_model(project)) or serves_other_models(project):
        return None
    tree = model.tree
    variable: cst.BaseExpression | None = model.node
    if project.layout.model == "self":  # a LightningModule, which is made just before it is given to `fit`
        fitted = [argument(call, "model", 0) for call in tree.calls_to("fit")]
        variable = fitted[0] if len(fitted) == 1 else None
    if variable and not tree.values_of(variable):
        variable = origin_of(tree, variable, hops=1)
    if not (isinstance(variable, cst.Name | cst.Attribute) and (statement := end_of_making(tree, variable))):
        return None
    return tree.code(variable), Code(model.path, tree, statement)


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
        if isinstance(outer, cst.FunctionDef) or tree.within(variable, outer):
            break
        ends = outer if isinstance(outer, cst.If) and not isinstance(tree.parent(outer), cst.If) else ends
    return ends
