"""Giving a TensorDataset all of a batch's indices at once."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Fix
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.shared_loader import CannotTellApart
from lit_stallwatch._source.sources import Sources
from lit_stallwatch._source.training_loader import TrainingLoader
from lit_stallwatch._source.tree import (
    Tree,
    argument,
    cst,
    last_name,
    positional,
)

_USUAL_KEYWORDS = {"dataset", "batch_size", "shuffle", "drop_last", "pin_memory", "num_workers"}
_HOLD_SETTINGS = (
    "arg",
    "args",
    "opt",
    "opts",
    "options",
    "cfg",
    "conf",
    "config",
    "params",
    "hparams",
    "flags",
    "self",
)


class IndexByBatch(Fix):
    name = "index_by_batch"
    label = "Index the tensors once for each batch"
    advice = Advice(
        "the DataLoader takes rows one by one, and stacks them again",
        f"{label}.",
        "numerics",
        "batches = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)  # SequentialSampler not to "
        "shuffle\nloader = DataLoader(dataset, sampler=batches, batch_size=None)",
    )

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """Copies, as it replaces the whole call, and so can't be tried together with a keyword."""
        return map(copy, super().findings_to_try(results, project))

    def write(self, project: Project, finding: Finding) -> Change | None:
        loader, sources = TrainingLoader(project), project.sources
        if not ((call := loader.call) and loader.chain) or project.framework or sources.first_use("Accelerator"):
            return None  # they replace a loader's sampler to share it among ranks
        if _may_read_a_loader(sources) or loader.chain.may_get_another_dataset_later():
            return None
        if not (code := _indexed_by_batch(call.tree, call.node)):
            return None
        if not loader.chain.is_shared():
            return Change.of(call.path, call.tree.replace(call.node, code))
        try:
            test, edits = loader.chain.test_for_training(self.name)
        except CannotTellApart:
            return None
        either = f"({code} if {test} else {call.tree.code(call.node)})"
        return Change([(call.path, call.tree.replace(call.node, either)), *edits])


def _may_read_a_loader(sources: Sources) -> bool:
    """The edit makes the loader's own `batch_size`, `sampler` and `batch_sampler` something else."""
    for read in sources.find(cst.Attribute, "sampler", ".batch_size"):
        name, owner = read.node.attr.value, last_name(read.node.value).lower()
        is_sampler = name in ("sampler", "batch_sampler") and owner != "data"  # torch.utils.data.sampler is a module
        if is_sampler or (name == "batch_size" and owner not in _HOLD_SETTINGS):
            return True
    return False


def _indexed_by_batch(tree: Tree, loader: cst.Call) -> str | None:
    dataset, size = argument(loader, "dataset", 0), argument(loader, "batch_size", 1)
    keywords = {last_name(each.keyword): each.value for each in loader.args if each.keyword}
    if len(positional(loader)) > 2 or any(each.star for each in loader.args) or keywords.keys() - _USUAL_KEYWORDS:
        return None
    if not (dataset and size and tree.imports_torch()) or tree.find(cst.Call, dataset):
        return None
    shuffle = tree.operand(keywords["shuffle"]) if "shuffle" in keywords else "False"
    shuffled = f"torch.utils.data.RandomSampler({tree.code(dataset)})"
    in_order = f"torch.utils.data.SequentialSampler({tree.code(dataset)})"
    samples = {"True": shuffled, "False": in_order}.get(shuffle, f"{shuffled} if {shuffle} else {in_order}")
    drop_last = tree.code(keywords["drop_last"]) if "drop_last" in keywords else "False"
    kept = [f"{name}={tree.code(value)}" for name, value in keywords.items() if name in ("pin_memory", "num_workers")]
    sampler = f"sampler=torch.utils.data.BatchSampler({samples}, {tree.code(size)}, drop_last={drop_last})"
    outer = tree.indentation(loader)
    inner = outer + ("\t" if "\t" in outer else "    ")
    lines = [f"{inner}{each},\n" for each in (tree.code(dataset), sampler, "batch_size=None", *kept)]
    return f"{tree.code(loader.func)}(\n{''.join(lines)}{outer})"
