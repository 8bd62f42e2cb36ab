"""Edits to the arguments of `self.log` and of a DataLoader."""

import re

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._source.callers import Callers, assigned_to
from lit_stallwatch._source.numbers import is_number
from lit_stallwatch._source.tree import Tree, argument, called, last_name, number_in, positional, receiver, string_in

_PROG_BAR_INDEX = {"log": 2, "log_dict": 1}  # the position of `prog_bar` in the signatures of LightningModule
_PIN_MEMORY_INDEX = 7  # the position of `pin_memory` in the signature of DataLoader
_MODULE_HOOKS = {"training_step", "validation_step", "test_step", "configure_optimizers"}
# For each loop, the Trainer's methods that take its loader, with the name and position of that argument.
_LOADER_ARGUMENTS = {
    "train": {"fit": ("train_dataloaders", 1)},
    "validate": {"fit": ("val_dataloaders", 2), "validate": ("dataloaders", 1)},
    "test": {"test": ("dataloaders", 1)},
    "predict": {"predict": ("dataloaders", 1)},
}
_MAY_NOT_PIN = re.compile(r"cuda|device|\.to\(|sparse|TensorDataset")  # in the code that makes a dataset
_LOADER_WRAPPERS = ("steps", "enumerate", "tqdm", "track", "iter", "setup_dataloaders")
# How many assignments, calls and wrappers are followed back to a DataLoader. A choice: enough for a loader that is
# passed through a few functions, and it ends any cycle.
_MAX_HOPS = 8


def no_progress_bar(tree: Tree, call: cst.BaseExpression, callers: Callers) -> list[Edit] | None:
    """Returns the edit that sets `prog_bar` to False in a `log` or `log_dict` call, or None if that may be unsafe."""
    if not isinstance(call, cst.Call) or called(call) not in _PROG_BAR_INDEX:
        return None
    if tree.has_name("progress_bar_metrics", "get_metrics"):
        return None  # the file's own code may look the value up there
    shown = argument(call, "prog_bar", _PROG_BAR_INDEX[called(call)])
    if not shown or tree.find(cst.Call, shown) or callers.differ(tree, shown):
        return None
    return [tree.replace(shown, "False")]


def log_a_tensor(tree: Tree, call: cst.BaseExpression, precision: str | None, callers: Callers) -> list[Edit] | None:
    """Returns the edit that logs a `torch.full` tensor in place of a Python number, or None if that may be unsafe."""
    value = argument(call, "value", 1) if isinstance(call, cst.Call) and called(call) == "log" else None
    # Under true half precision, torch.full would make a half inside a step, where Lightning would log a float32.
    if not value or (precision or "").endswith("16-true") or not tree.imports_torch():
        return None
    if not (module := _module_of(tree, call)):
        return None
    if called(value) == "float" or any(called(each) == "item" for each in tree.find(cst.Call, value)):
        return None  # the number may come from a tensor, and then that read is the sync to remove
    if not string_in(argument(cst.ensure_type(call, cst.Call), "name", 0)) and not is_number(tree, value):
        return None  # a line that logs many values may get tensors and metrics too
    if not is_number(tree, value) and callers.differ(tree, value, by_arguments=False):
        return None  # and so may a function with other callers
    number = tree.code(value) if isinstance(number_in(value), float) else f"float({tree.code(value)})"
    return [tree.replace(value, f"torch.full((), {number}, device={module}.device)")]


def pin_batches(tree: Tree, loader: cst.Call, callers: Callers) -> list[Edit] | None:
    """Returns the edit that gives a DataLoader `pin_memory=True`, or None if it has that already or can't be edited."""
    given = argument(loader, "pin_memory")
    if (
        len(positional(loader)) > _PIN_MEMORY_INDEX
        or last_name(given) == "True"
        or (given and (tree.find(cst.Call, given) or callers.differ(tree, given)))
        or not _has_one_kind_of_dataset(tree, loader, callers)
    ):
        return None
    return [edit] if (edit := tree.set_keyword(loader, "pin_memory", "True")) else None


def _has_one_kind_of_dataset(tree: Tree, loader: cst.Call, callers: Callers) -> bool:
    """Pinning raises for tensors that are sparse or on the GPU, which another caller's dataset may hold."""
    dataset = argument(loader, "dataset", 0)
    if not (dataset and callers.differ(tree, dataset, by_arguments=False)):
        return True
    made: list[tuple[Tree, cst.CSTNode]] = []
    for its_tree, node, _ in callers.passed_for(tree, dataset):
        values = assigned_to(its_tree, node) if isinstance(node, cst.Name | cst.Attribute) else []
        made += [(its_tree, value) for value in values] or [(its_tree, node)]
    classes = {called(value) for _, value in made}
    moves = any(_MAY_NOT_PIN.search(its_tree.code(value)) for its_tree, value in made)
    return len(classes) == 1 and "" not in classes and not moves


def loader_behind(tree: Tree, line: int, node: cst.BaseExpression | None, loop: str) -> cst.Call | None:
    """Returns the `DataLoader(...)` call that makes the batches, if the source shows exactly one.

    The search starts from what a hook returns, from what `fit` is given, or from the `for` around an upload.
    """
    starts: list[cst.CSTNode | None]
    if hooks := [
        each for each in tree.find(cst.FunctionDef) if tree.start([*each.decorators, each.name][0])[0] == line
    ]:
        starts = [each.value for each in tree.find(cst.Return, hooks[0])]
    elif isinstance(node, cst.Call) and (given_as := _LOADER_ARGUMENTS.get(loop, {}).get(called(node))):
        starts = [argument(node, *given_as)]
    elif node and called(node) in ("to", "cuda"):
        starts = [getattr(tree.enclosing(node, cst.For), "iter", None)]
    else:
        starts = [call for call in tree.calls_to("DataLoader") if tree.start(call)[0] == line]
    found = {origin for start in starts for origin in _origins(tree, start, _MAX_HOPS)}
    if len(found) > 1:  # a loader that already pins its batches can't be the one that ran
        found = {each for each in found if not (each and last_name(argument(each, "pin_memory")) == "True")}
    return found.pop() if len(found) == 1 else None


def _origins(tree: Tree, node: cst.CSTNode | None, hops: int) -> list[cst.Call | None]:
    """Returns the DataLoader calls that an expression may stand for, and a None for anything else that it may be."""
    if isinstance(node, cst.Call) and called(node) == "DataLoader":
        return [node]
    sources: list[cst.CSTNode | None] = []
    if isinstance(node, cst.Call) and called(node) in _LOADER_WRAPPERS:
        sources += positional(node)[:1]
    elif isinstance(node, cst.Call):
        functions = [each for each in tree.find(cst.FunctionDef) if each.name.value == called(node)]
        sources += [each.value for function in functions for each in tree.find(cst.Return, function)]
    elif isinstance(node, cst.Name | cst.Attribute):
        sources += tree.values_of(node)
        parameters = [each for each in map(tree.parent, tree.mentions(node)) if isinstance(each, cst.Param)]
        sources += [given for parameter in parameters for given in arguments_passed_for(tree, parameter)]
    return [origin for source in sources for origin in _origins(tree, source, hops - 1)] if sources and hops else [None]


def arguments_passed_for(tree: Tree, parameter: cst.Param) -> list[cst.BaseExpression | None]:
    """Returns what each call in the file passes for a parameter, with None where that isn't known."""
    function = tree.enclosing(parameter, cst.FunctionDef)
    names = [each.name.value for each in function.params.params if each.name.value != "self"] if function else []
    name = parameter.name.value
    calls = tree.calls_to(function.name.value) if function else []
    return [argument(call, name, names.index(name) if name in names else None) for call in calls] or [None]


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
