"""Logging a tensor in place of a Python number, which Lightning would copy to the GPU."""

from __future__ import annotations

from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.syncs.sync_edit import SyncEdit
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.numbers import is_number
from lit_stallwatch._source.tree import (
    Tree,
    argument,
    called,
    cst,
    last_name,
    number_in,
    receiver,
    string_in,
)

_MODULE_HOOKS = {"training_step", "validation_step", "test_step", "configure_optimizers"}


class LogATensor(SyncEdit):
    name = "log_a_tensor"
    advice = Advice(
        "Lightning copies a logged Python number to the GPU",
        "Log a tensor, not a Python number: the tensor that the number came from, or one made with torch.full.",
        "nothing",
        'module.log("rate", torch.full((), float(rate), dtype=torch.float32, device=module.device))',
        "The device is the LightningModule's, which in a Callback is pl_module.",
        copy=True,
    )
    calls = ("log",)

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        call, precision = cst.ensure_type(node, cst.Call), (code.loop and code.loop.precision) or ""
        # Under true half precision, torch.full would make a half inside a step, where Lightning would log a float32.
        if not (value := argument(call, "value", 1)) or precision.endswith("16-true") or not tree.imports_torch():
            return None
        if not (module := _module_of(tree, call)):
            return None
        if called(value) == "float" or any(called(each) == "item" for each in tree.find(cst.Call, value)):
            return None  # the number may come from a tensor, and then that read is the sync to remove
        # A line that logs many values may get tensors and metrics too, and so may a function with other callers.
        has_one_source = string_in(argument(call, "name", 0)) and not code.callers.differ(
            tree, value, by_arguments=False
        )
        if not (is_number(tree, value) or has_one_source):
            return None
        number = tree.code(value) if isinstance(number_in(value), float) else f"float({tree.code(value)})"
        return [tree.replace(value, f"torch.full((), {number}, device={module}.device)")]


def _module_of(tree: Tree, log: cst.BaseExpression) -> str | None:
    """Returns the source text for the LightningModule that logs.

    A Callback has `self.log` too, but no `self.device`.
    """
    owner, hook, holder = receiver(log), tree.enclosing(log, cst.FunctionDef), tree.enclosing(log, cst.ClassDef)
    if owner is None or last_name(owner) != "self":
        return tree.code(owner) if owner else None
    parameters = [each.name.value for each in hook.params.params] if hook else []
    if "pl_module" in parameters or (parameters[1:2] == ["trainer"] and parameters[2:]):
        return "pl_module" if "pl_module" in parameters else parameters[2]
    if not holder:
        return None
    methods = {method.name.value for method in tree.find(cst.FunctionDef, holder)}
    is_module = methods & _MODULE_HOOKS or any(last_name(base.value) == "LightningModule" for base in holder.bases)
    return "self" if is_module else None
