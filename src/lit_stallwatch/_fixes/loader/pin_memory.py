"""Having the DataLoader put its batches in pinned memory, from which a copy to the GPU needn't wait.

The replay leaves out the pinning thread, which takes the unpacking of batches off the loop and competes with it for the
interpreter. So the fix gains more than is said where batches are slow to unpack, and less in a launch-bound job.
"""

from __future__ import annotations

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.user_code import Rewritten, UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Advised
from lit_stallwatch._fixes.loader.setting import LoaderAdvice, LoaderSetting
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite, LoopEntry
from lit_stallwatch._model.report import Finding
from lit_stallwatch._source import values
from lit_stallwatch._source.callers import Callers, assigned_to
from lit_stallwatch._source.tree import (
    Tree,
    argument,
    called,
    cst,
    last_name,
    positional,
)
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

_POSITION = 7  # of `pin_memory` in the signature of DataLoader
# For each loop, the Trainer's methods that take its loader, with the name and position of that argument.
_LOADER_ARGUMENTS = {
    "train": {"fit": ("train_dataloaders", 1)},
    "validate": {"fit": ("val_dataloaders", 2), "validate": ("dataloaders", 1)},
    "test": {"test": ("dataloaders", 1)},
    "predict": {"predict": ("dataloaders", 1)},
}
_MAY_NOT_PIN = ("cuda", "device", "sparse", "TensorDataset")  # in a name or a string, in the code that makes a dataset
_LOADER_WRAPPERS = ("steps", "enumerate", "tqdm", "track", "iter", "setup_dataloaders")
_MAX_HOPS = 8  # through assignments, calls and wrappers, back to a DataLoader. It ends any cycle


class PinMemory(LoaderSetting):
    name = "pin_memory"
    advice = Advice(
        "the batch is copied to the GPU from memory that isn't pinned",
        "Give the DataLoader pin_memory=True.",
        "nothing",
        "loader = DataLoader(dataset, pin_memory=True)",
        "Its batches must be dense tensors on the CPU. A batch class of your own needs a pin_memory() method, and a "
        "to() that passes non_blocking=True.",
        copy=True,
    )
    default = "False"

    def for_data_wait(self, entry: LoopEntry) -> LoaderAdvice:
        """It goes beside any other advice on the loader. It is empty where it wouldn't help."""
        if entry.device == "cpu" or not entry.loader or entry.loader.pin_memory:
            return LoaderAdvice("", "nothing", {})
        name = self.name_in(entry.framework)
        fix = f"Set {name}=True, if the dataset gives dense CPU tensors: another thread then unpacks the batches."
        return LoaderAdvice(fix, "nothing", {} if entry.batch_on_host is False else {self.name: True})

    def on_the_chance(self, evidence: Evidence) -> Finding | None:
        return self.worth_a_trial(True) if self.for_data_wait(evidence.times.entry).advised else None

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        job.give_loader(self.name, True, undo)

    def rewrite(self, code: UserCode, location: CallSite) -> Rewritten | None:
        if not (tree := code.tree_at(location)):
            return None
        loop, nodes = code.loop, code.expressions_at(tree, location)
        node = next((each for each in nodes if called(each) != "DataLoader"), None)
        if not (loader := _loader_behind(tree, location.line, node, loop.name if loop else "train")):
            return None
        # Pinning raises for a batch that holds a sparse tensor, or one that is on the GPU already.
        pinnable = all(operand.on_host and not operand.sparse for operand in location.operands)
        pinnable &= not (loop and loop.framework is None and loop.batch_on_host is False)
        edit = _pinning(tree, loader, code.callers) if pinnable else None
        return Rewritten(tree.start(loader)[0], tree.end(loader)[0], [edit] if edit else None)


def _pinning(tree: Tree, loader: cst.Call, callers: Callers) -> Edit | None:
    given = argument(loader, "pin_memory")
    if len(positional(loader)) > _POSITION or last_name(given) == "True":
        return None
    if given and (tree.find(cst.Call, given) or callers.differ(tree, given)):
        return None
    return tree.set_keyword(loader, "pin_memory", "True") if _has_one_kind_of_dataset(tree, loader, callers) else None


def _has_one_kind_of_dataset(tree: Tree, loader: cst.Call, callers: Callers) -> bool:
    """Pinning raises for tensors that are sparse or on the GPU, which another caller's dataset may hold."""
    dataset = argument(loader, "dataset", 0)
    if not (dataset and callers.differ(tree, dataset, by_arguments=False)):
        return True
    made: list[tuple[Tree, cst.CSTNode]] = []
    for its_tree, node, _ in callers.passed_for(tree, dataset):
        assigned = assigned_to(its_tree, node) if isinstance(node, cst.Name | cst.Attribute) else []
        made += [(its_tree, value) for value in assigned] or [(its_tree, node)]
    classes = {called(value) for _, value in made}
    names = [name for its_tree, value in made for name in its_tree.words_in(value)]
    moves = "to" in names or any(word in name for name in names for word in _MAY_NOT_PIN)
    return len(classes) == 1 and "" not in classes and not moves


def _loader_behind(tree: Tree, line: int, node: cst.BaseExpression | None, loop: str) -> cst.Call | None:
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
        if any(isinstance(each, cst.Param) for each in map(tree.parent, tree.mentions(node))):
            sources += values.passed_in_file(tree, node) or [None]
    return [origin for source in sources for origin in _origins(tree, source, hops - 1)] if sources and hops else [None]
