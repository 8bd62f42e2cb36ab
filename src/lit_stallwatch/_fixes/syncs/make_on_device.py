"""Making a tensor from Python data without a blocking copy."""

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
    positional,
    receiver,
)

# The range that both int8 and uint8 hold. torch.full refuses a number that overflows its dtype; torch.tensor doesn't.
_FITS_ANY_DTYPE = (0, 127)


class MakeOnDevice(SyncEdit):
    name = "make_on_device"
    advice = Advice(
        "a tensor made from Python data is copied to the GPU",
        "Fill a single number in on the GPU with torch.full. Copy other data with non_blocking=True, or make it once "
        "if it never changes.",
        "nothing",
        "tensor = torch.full((), number, device=device)",
        copy=True,
    )

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        if not isinstance(node, cst.Call) or len(positional(node)) != 1 or not (owner := receiver(node)):
            return None
        keywords = {last_name(each.keyword) for each in node.args[1:]}
        data, device = node.args[0].value, argument(node, "device")
        name = cst.ensure_type(node.func, cst.Attribute).attr
        is_method = called(node) == "new_tensor"
        if not (is_method or (last_name(owner) == "torch" and device)) or keywords - {
            "device",
            "dtype",
            "requires_grad",
        }:
            return None
        literal = number_in(data)
        fits = literal is not None and _FITS_ANY_DTYPE[0] <= literal <= _FITS_ANY_DTYPE[1]
        if fits or (not is_method and "dtype" not in keywords and is_number(tree, data)):
            at = tree.start(node.args[0])
            return [tree.replace(name, "new_full" if is_method else "full"), Edit(at, at, "(), ")]
        if called(node) != "tensor" or not device or "requires_grad" in keywords or tree.find(cst.Call, device):
            return None
        # Whatever the data is, this gives the same tensor. A small copy from new host memory doesn't wait.
        upload = f".to({tree.code(device)}, non_blocking=True)"
        return [tree.replace(device, '"cpu"'), Edit(tree.end(node), tree.end(node), upload)]
