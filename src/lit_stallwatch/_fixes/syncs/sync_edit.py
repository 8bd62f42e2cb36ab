"""What the fixes share that edit the very call which syncs."""

from __future__ import annotations

from lit_stallwatch._evidence.user_code import Rewritten, UserCode
from lit_stallwatch._fixes.fix import Fix
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.tree import Tree, called, cst


class SyncEdit(Fix):
    """`choose.py` gives a sync its `advice`. Its edits are the report's drop-in, which `tune` pastes."""

    calls: tuple[str, ...] = ()  # the only functions whose calls it edits, if any are named

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        """None unless the code around the node, and what was recorded at `location`, show them to be safe."""
        raise NotImplementedError

    def rewrite(self, code: UserCode, location: CallSite) -> Rewritten | None:
        if not (tree := code.tree_at(location)):
            return None
        nodes = [node for node in code.expressions_at(tree, location) if not self.calls or called(node) in self.calls]
        edits_by_node = [self.edits(tree, node, location, code) for node in nodes]
        if not nodes or not all(edits_by_node):
            return None
        edits = [edit for found in edits_by_node for edit in found or ()]
        return Rewritten(min(tree.start(node)[0] for node in nodes), max(tree.end(node)[0] for node in nodes), edits)
