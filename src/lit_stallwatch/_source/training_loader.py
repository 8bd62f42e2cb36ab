"""Finds the call that makes the training's DataLoader, and sets a keyword for that loader alone."""

from __future__ import annotations

from itertools import compress

from lit_stallwatch._source import values
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import MAX_POSITIONAL, Project
from lit_stallwatch._source.shared_loader import CallChain, CannotTellApart, Link
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import argument, called, cst, is_literal, positional


class TrainingLoader:
    """`call` and `chain` are None where the source doesn't show it."""

    def __init__(self, project: Project) -> None:
        self.project, self.call = project, _call_of(project)
        self.chain = _chain_to(self.call, project) if self.call else None
        calls = project.sources.find(cst.Call, "DataLoader")
        self.has_others = sum(called(code.node).endswith("DataLoader") for code in calls) > 1

    def set_keyword(self, keyword: str, value: bool | int, default: str, code: str = "") -> Change | None:
        """`default` is what a DataLoader takes without it. `code` is as for `Project.set_keyword`.

        Raises `CannotTellApart` if other loaders would get it too.
        """
        if not (self.call and self.chain):
            return None
        if self.chain.may_get_another_dataset_later():
            raise CannotTellApart
        if self.chain.is_shared():
            is_plain = len(positional(self.call.node)) <= MAX_POSITIONAL
            return Change(self.chain.set_keyword(keyword, str(value), default)) if is_plain else None
        tree, given = self.call.tree, argument(self.call.node, keyword)
        if given and self._feeds_other_loaders(self.call, given):
            note = f"this loader no longer follows {tree.code(given)}, which other code reads too"
            return Change([(self.call.path, tree.replace(given, code or str(value)))], note=note)
        return self.project.set_keyword(self.call, keyword, value, code)

    def _feeds_other_loaders(self, call: Code[cst.Call], given: cst.BaseExpression) -> bool:
        """Whether changing the value where it is written might."""
        if is_literal(given) or not self.has_others:
            return False
        origin = values.origin_of(call.tree, given, hops=1)
        keys = {values.key_of(each) for each in (given, origin) if not is_literal(each)}
        if None in keys or origin is not values.origin_of(call.tree, given):
            return True
        return any(
            not (tree is call.tree and (read is origin or tree.within(read, call.node)))
            for key in filter(None, keys)
            for _, tree in self.project.sources.trees_with(key)
            for read in values.reads_of_key(tree, key)
        )


def _call_of(project: Project) -> Code[cst.Call] | None:
    layout = project.layout
    for path, line in layout.loaders:
        if tree := project.sources.tree_of(path):
            calls = [call for call in tree.calls_at(line) if called(call).endswith("DataLoader")]
            if len(calls) > 1 and (path, line) == layout.loaders[0] and len(layout.made_beside) == len(calls):
                calls = list(compress(sorted(calls, key=tree.end), layout.made_beside))
            if calls:
                return Code(path, tree, calls[0]) if len(calls) == 1 else None
    return None


def _chain_to(call: Code[cst.Call], project: Project) -> CallChain:
    stacks = (each for each in project.layout.loader_callers if each and each[0].place[0] == call.path)
    callers = next((each for each in stacks if call.tree.spans(call.node, each[0].place[1])), [])
    return CallChain(Link(call.path, call.tree, call.node, callers), project.sources)
