"""Whether a model's output is put in a list as it is. CUDA graphs would overwrite it there at the next call."""

import libcst as cst

from lit_stallwatch._source.tree import Tree, called

_USUAL_NAMES = ("model", "net", "self", "forward")  # by which other functions may call the same model
# These give the same memory under another name.
_VIEWS = ("detach", "float", "squeeze", "unsqueeze", "view", "reshape", "flatten", "transpose", "permute", "contiguous")
_HOLDERS = (cst.Element, cst.DictElement, cst.Tuple, cst.List, cst.Dict)


def keeps_an_output(tree: Tree, model: str) -> bool:
    """`model` is how the training step names it, such as `self.net`."""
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
        return [method] * (called(method) in _VIEWS)
    if isinstance(parent, _HOLDERS) or (isinstance(parent, cst.Attribute | cst.Subscript) and parent.value is output):
        return [parent]
    if isinstance(parent, cst.Assign):
        targets = [*tree.find(cst.Name, parent), *tree.find(cst.Attribute, parent)]
        return [mention for each in targets if tree.assigned_value(each) for mention in tree.mentions(each)]
    return []
