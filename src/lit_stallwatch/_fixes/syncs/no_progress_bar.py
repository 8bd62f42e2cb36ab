"""Taking a logged value off Lightning's progress bar."""

from __future__ import annotations

from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.syncs.sync_edit import SyncEdit
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.tree import (
    Tree,
    argument,
    called,
    cst,
)

_POSITIONS = {"log": 2, "log_dict": 1}  # of `prog_bar` in the signatures of LightningModule


class NoProgressBar(SyncEdit):
    name = "no_progress_bar"
    advice = Advice(
        "prog_bar=True makes Lightning read this value back at each step, even with the bar switched off",
        "Drop prog_bar=True. The bar then no longer shows the value. What the loggers get stays the same.",
        "nothing",
        'self.log("loss", loss, prog_bar=False)',
    )
    calls = tuple(_POSITIONS)

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        if tree.has_name("progress_bar_metrics", "get_metrics"):
            return None  # the file's own code may look the value up there
        shown = argument(cst.ensure_type(node, cst.Call), "prog_bar", _POSITIONS[called(node)])
        if not shown or tree.find(cst.Call, shown) or code.callers.differ(tree, shown):
            return None
        return [tree.replace(shown, "False")]
