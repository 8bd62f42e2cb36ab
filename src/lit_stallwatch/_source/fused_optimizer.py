"""The edit that makes an optimizer fused, and keeps it so when a checkpoint is loaded.

`load_state_dict` takes all of a group's options from the checkpoint. One from before the edit puts `fused=None` back,
which loses the gain, and raises under a GradScaler, as the optimizer still tells the scaler that it is fused.
"""

import re

import libcst as cst

from lit_stallwatch._model.edit import Edit, apply_edits
from lit_stallwatch._model.settings import keep_fused
from lit_stallwatch._source.tree import Tree, argument, called, last_name, positional

_HOLDERS = (cst.Element, cst.DictElement, cst.Tuple, cst.List, cst.Dict)


def fuse(tree: Tree, call: cst.Call, *, may_resume: bool) -> tuple[cst.CSTNode, Edit | None]:
    """The code to show, and its edit if one is safe."""
    given = argument(call, "fused")
    clashes = any(argument(call, name) for name in ("foreach", "differentiable")) or len(positional(call)) > 2
    if clashes or not _is_torchs(tree, call) or (given and last_name(given) not in ("None", "True")):
        return call, None
    edit = tree.set_keyword(call, "fused", "True")
    if not (edit and may_resume):
        return call, None if last_name(given) == "True" else edit
    statement = tree.parent(call)
    while isinstance(statement, _HOLDERS):
        statement = tree.parent(statement)
    line = tree.parent(statement)
    has_own_line = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    if not (has_own_line and isinstance(statement, cst.Assign | cst.AnnAssign | cst.Return)):
        return call, None
    return statement, _with_hook(tree, statement, call, edit)


def _is_torchs(tree: Tree, call: cst.Call) -> bool:
    if not isinstance(call.func, cst.Name):
        return bool(re.fullmatch(r"(torch\.)?optim\.\w+", tree.code(call.func)))
    imported = [each for each in tree.find(cst.ImportFrom) if each.module and tree.code(each.module) == "torch.optim"]
    return any(re.search(rf"\b{called(call)}\b", tree.code(each)) for each in imported)


def _with_hook(tree: Tree, statement: cst.Assign | cst.AnnAssign | cst.Return, call: cst.Call, edit: Edit) -> Edit:
    """An optimizer that has no name, as in `return AdamW(...)`, gets one on a line of its own."""
    (first, column), last = tree.start(statement), tree.end(statement)[0]
    lines, margin = tree.lines[first - 1 : last], tree.lines[first - 1][:column]
    indent = "\t" if "\t" in margin else "    "
    targets = [each.target for each in statement.targets] if isinstance(statement, cst.Assign) else []
    target = statement.target if isinstance(statement, cst.AnnAssign) else next(iter(targets), None)
    if statement.value is call and target:
        name, made, rest = tree.code(target), apply_edits(lines, [edit], first).lstrip(), []
    else:
        name = _free_name(tree, statement)
        start, end = tree.start(call), tree.end(call)
        before = Edit((first, 0), start, "")
        after = Edit(end, (last, len(lines[-1])), "")
        made = f"{name} = {apply_edits(lines, [before, edit, after], first)}"
        rest = [apply_edits(lines, [tree.replace(call, name)], first).lstrip()]
    text = f"\n{margin}".join([made, *keep_fused(name, indent).split("\n"), *rest])
    return Edit((first, column), (last, len(lines[-1])), text)


def _free_name(tree: Tree, statement: cst.CSTNode) -> str:
    taken = {each.value for each in tree.find(cst.Name, tree.enclosing(statement, cst.FunctionDef))}
    name = "optimizer"
    while name in taken:
        name = f"fused_{name}"
    return name
