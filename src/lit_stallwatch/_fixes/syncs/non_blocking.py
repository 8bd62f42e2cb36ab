"""Copying a tensor to the GPU without waiting for the copy."""

from __future__ import annotations

from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.syncs.sync_edit import SyncEdit
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.tree import (
    Tree,
    argument,
    called,
    cst,
    last_name,
    positional,
    receiver,
)
from lit_stallwatch._source.usage import names_host


class NonBlocking(SyncEdit):
    name = "non_blocking"
    advice = Advice(
        "a tensor is copied to the GPU",
        "Copy with non_blocking=True. Past about 2 MB the source must also be pinned (pin_memory=True on the "
        "DataLoader).",
        "nothing",
        "batch = batch.to(device, non_blocking=True)",
        "Do that only for a copy to the GPU, never from it, whose source is not written to again, and whose result is "
        "used on the same stream.",
        copy=True,
    )

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        """It is unsafe if the host may write to the pinned source again, or if another stream may read the result."""
        operands, callers = location.operands, code.callers
        if not isinstance(node, cst.Call) or called(node) not in ("to", "cuda") or not receiver(node):
            return None
        if not operands or not all(operand.on_host and not operand.sparse for operand in operands):
            return None
        function = tree.enclosing(node, cst.FunctionDef)
        files = {tree, *(use.tree for use in (callers.uses_of(tree, function) if function else ()))}
        calls = [each for file in files for each in file.find(cst.Call)]
        if any(called(each) in ("stream", "Stream", "set_stream") for each in calls):
            return None
        if _may_be_given_the_host(tree, node, callers):
            return None
        pinned = {operand.pinned for operand in operands}
        # A DataLoader pins new memory for each batch. Memory that was pinned in any other way may be a reused buffer.
        loader_pins = code.loop and code.loop.loader and code.loop.loader.pin_memory
        may_be_pinned = pinned != {False} or callers.differ(tree, node.func, by_arguments=False)
        if (True in pinned and not loader_pins) or (may_be_pinned and any(map(_pins_by_hand, calls))):
            return None
        # `non_blocking` may be among them, given by position.
        has_flag = argument(node, "non_blocking") or {"True", "False"} & set(map(last_name, positional(node)))
        if has_flag or len(positional(node)) > (2 if called(node) == "to" else 1):
            return None
        return [edit] if (edit := tree.set_keyword(node, "non_blocking", "True")) else None


def _may_be_given_the_host(tree: Tree, move: cst.Call, callers: Callers) -> bool:
    """A helper such as `move(tensors, device)` may also fetch results, outside the steps that were recorded."""
    if called(move) == "cuda":
        return False
    place = argument(move, "device", 0)
    passed = [each.node for each in callers.passed_for(tree, place)] if place else []
    return callers.differ(tree, place) or any(map(names_host, passed)) if place else False


def _pins_by_hand(call: cst.Call) -> bool:
    """Whether the call pins memory other than through a DataLoader."""
    return called(call) == "pin_memory" or (bool(argument(call, "pin_memory")) and "DataLoader" not in called(call))
