"""Whether a model's output is put in a list as it is. CUDA graphs would overwrite it there at the next call."""

from __future__ import annotations

from lit_stallwatch._source.sources import Sources
from lit_stallwatch._source.tree import Tree, called, cst, is_container

_USUAL_NAMES = ("model", "net", "self", "forward")  # by which other functions may call the same model
# These give the same memory under another name.
_VIEWS = ("detach", "float", "squeeze", "unsqueeze", "view", "reshape", "flatten", "transpose", "permute", "contiguous")


def may_keep_outputs(sources: Sources, model: str = "") -> bool:
    """`model` is how the training step names it, such as `self.net`."""
    return any(_keeps_an_output(tree, model) for _, tree in sources.trees_with(".append(", ".extend("))


def _keeps_an_output(tree: Tree, model: str) -> bool:
    names = (model.rpartition(".")[2], *_USUAL_NAMES)
    to_follow: list[cst.CSTNode] = [call for call in tree.find(cst.Call) if called(call) in names]
    seen = set(to_follow)
    while to_follow:
        output = to_follow.pop()
        if called(tree.call_with(output)) in ("append", "extend"):
            return True
        to_follow += (new := [each for each in _same_memory(tree, output) if each not in seen])
        seen.update(new)
    return False


def _same_memory(tree: Tree, output: cst.CSTNode) -> list[cst.CSTNode]:
    """The expressions that hold it, or a part of it, one step further on."""
    parent = tree.parent(output)
    if method := tree.call_on(output):
        return [method] if called(method) in _VIEWS else []
    is_part = isinstance(parent, cst.Attribute | cst.Subscript) and parent.value is output
    if parent and (is_part or is_container(parent)):
        return [parent]
    if isinstance(parent, cst.Assign):
        targets = [*tree.find(cst.Name, parent), *tree.find(cst.Attribute, parent)]
        return [mention for each in targets if tree.assigned_value(each) for mention in tree.mentions(each)]
    return []
