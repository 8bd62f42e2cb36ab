"""Finds where a model's output is handed to NumPy, which has no bfloat16."""

from __future__ import annotations

import re

from lit_stallwatch._source.callers import Callers, Value, assigned_to
from lit_stallwatch._source.sources import Code, Sources
from lit_stallwatch._source.tree import Tree, called, cst, last_name, positional, receiver

_TAKE_TENSORS = ("array", "asarray", "stack", "vstack", "hstack", "concatenate", "mean", "argmax", "save")
_GIVE_NO_BFLOAT16 = (
    "float", "double", "half", "long", "int", "bool", "byte", "item", "tolist", "numpy", "len", "size",
    "argmax", "argmin", "argsort", "cross_entropy", "mse_loss",
)  # fmt: skip
_OTHER_DTYPE = re.compile(r"float(32|64)?|double|u?int\d*|long")
# A model, a call that runs one, or the parameter by which a hook is given its results.
_NAMED_AS_OUTPUT = re.compile(r"(\w+_)?(model|net|module|forward|predict|predictions?|outputs?)")
_OF_A_DATASET = {"__getitem__", "__iter__"}


def first_output_to_numpy(sources: Sources) -> Code[cst.Call] | None:
    for code in sources.find(cst.Call, "numpy", "np."):
        tree, call = code.tree, code.node
        is_numpys = last_name(receiver(call)) in ("np", "numpy") and called(call) in _TAKE_TENSORS
        tensor = next(iter(positional(call)), None) if is_numpys else receiver(call)
        converts = tensor and (is_numpys or called(call) == "numpy") and not _is_in_dataset(tree, call)
        if tensor and converts and _may_be_output(Value(tree, tensor), sources.callers):
            return code
    return None


def _is_in_dataset(tree: Tree, node: cst.CSTNode) -> bool:
    owner = tree.enclosing(node, cst.ClassDef)
    return bool(owner and _OF_A_DATASET & {each.name.value for each in tree.find(cst.FunctionDef, owner)})


def _may_be_output(start: Value, callers: Callers) -> bool:
    """Follows a value back through the code that makes it, as far as a model's call or a change of dtype."""
    to_follow, seen = [start], {start.node}
    while to_follow:
        tree, node, _ = to_follow.pop()
        if _has_other_dtype(node):
            continue
        if _is_a_models(tree, node):
            return True
        sources = [Value(tree, each) for each in _made_from(tree, node)] + callers.passed_for(tree, node)
        to_follow += (new := [each for each in sources if each.node not in seen])
        seen.update(each.node for each in new)
    return False


def _has_other_dtype(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Call):
        casts = called(node) in ("to", "type") and any(_OTHER_DTYPE.fullmatch(last_name(a.value)) for a in node.args)
        return casts or called(node) in _GIVE_NO_BFLOAT16
    return isinstance(node, cst.Comparison) or last_name(node) in ("shape", "indices", "device")


def _is_a_models(tree: Tree, node: cst.CSTNode) -> bool:
    if not isinstance(node, cst.Call):
        is_parameter = isinstance(node, cst.Name) and any(map(tree.is_bound_unseen, tree.mentions(node)))
        return is_parameter and bool(_NAMED_AS_OUTPUT.fullmatch(last_name(node)))
    calls_a_variable = isinstance(node.func, cst.Name) and tree.values_of(node.func)
    calls_self = tree.code(node.func).partition(".")[0] == "self" and called(node) not in ("cpu", "detach")
    return bool(calls_a_variable or calls_self or _NAMED_AS_OUTPUT.fullmatch(called(node)))


def _made_from(tree: Tree, node: cst.CSTNode) -> list[cst.CSTNode]:
    if isinstance(node, cst.Name) or (isinstance(node, cst.Attribute) and tree.code(node.value) == "self"):
        added = [call for each in tree.mentions(node) if called(call := tree.call_on(each)) in ("append", "extend")]
        return [*assigned_to(tree, node), *(given for call in added if call for given in positional(call))]
    if isinstance(node, cst.Call):
        return [*filter(None, [receiver(node)]), *(each.value for each in node.args)]
    if isinstance(node, cst.ListComp | cst.GeneratorExp):
        return [node.elt]
    return [node.value] if isinstance(node, cst.Attribute | cst.Subscript) else list(node.children)
