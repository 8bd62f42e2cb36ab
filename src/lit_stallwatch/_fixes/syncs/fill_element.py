"""Turning `x[0] = 1.0` into `x[0].fill_(1.0)`, which copies nothing to the GPU."""

from __future__ import annotations

from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.syncs.sync_edit import SyncEdit
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.tree import (
    Tree,
    cst,
    number_in,
)


class FillElement(SyncEdit):
    name = "fill_element"
    advice = Advice(
        "what is assigned here is copied to the GPU",
        "Fill the element on the GPU, or move the value there first with non_blocking=True.",
        "nothing",
        "x[0].fill_(number)",
        "fill_ needs an index of plain integers and slices: with a list or a tensor it would fill a copy.",
        copy=True,
    )

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        statement = tree.enclosing(node, cst.Assign)
        if not (isinstance(node, cst.Subscript) and statement) or [each.target for each in statement.targets] != [node]:
            return None
        if code.callers.differ(tree, node.value, by_arguments=False):
            return None  # another caller may pass a list or an array
        indices = [each.slice.value if isinstance(each.slice, cst.Index) else None for each in node.slice]
        if number_in(statement.value) is None or not all(isinstance(number_in(each), int) for each in indices):
            return None
        return [tree.replace(statement, f"{tree.code(node)}.fill_({tree.code(statement.value)})")]
