"""Making batches in more worker processes. `worker_model.py` finds their number where batches were sampled."""

from __future__ import annotations

import math
from dataclasses import replace

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.loader.setting import DataWait, LoaderAdvice, LoaderSetting
from lit_stallwatch._fixes.loader.worker_model import SPARE
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import Loader
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import MAX_POSITIONAL
from lit_stallwatch._source.shared_loader import CannotTellApart
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.training_loader import TrainingLoader
from lit_stallwatch._source.tree import (
    argument,
    cst,
    positional,
    string_in,
    unpacked_in,
)
from lit_stallwatch._words import counted


class NumWorkers(LoaderSetting):
    name = "num_workers"
    advice = Advice(
        "more workers",
        "Load in more worker processes.",
        "numerics",
        condition="Each worker has its own copy of the dataset, which must then have no random generator, open file or "
        "cache of its own, and not use the GPU. An IterableDataset must split its work, by "
        "torch.utils.data.get_worker_info().",
    )
    default = "0"
    other_flag_names = ("workers", "n_workers")
    copies_dataset = True

    def advise(self, wait: DataWait) -> LoaderAdvice:
        """From the times of the fetches alone."""
        now, cores, room = wait.loader.workers, counted(wait.cores, "core"), max(wait.cores - 1, 1)
        # Workers that set the pace take their number of steps for each batch.
        batch_ms = now * wait.fetches.step_ms if now else wait.fetches.host_ms
        needed = max(math.ceil(SPARE * batch_ms / wait.ready_ms), now + 1, min(2, room))
        if (needed := min(needed, room) if wait.only_computes else needed) <= now:
            return LoaderAdvice(
                f"More workers would gain next to nothing, as this process has only {cores}.", "nothing", {}
            )
        setting = f"{self.name_in(wait.entry.framework)}={needed}"
        fix = f"Set {setting} (it is {now}, and there are {cores} for this process)."
        if needed > room:
            fix = (
                f"It would take {setting} to keep up (it is {now}), and this process has only {cores}. That works if "
                "the time goes on waiting for a disk or a network. If it goes on computing, do less for each sample "
                "too: prepare it ahead of time."
            )
        return self.raised_to(needed, wait.loader, fix)

    def for_unknown_loader(self, *, has_workers: bool) -> LoaderAdvice:
        """As in a trace file."""
        start = "Raise num_workers" if has_workers else "Load in worker processes (DataLoader's num_workers)"
        return LoaderAdvice(
            f"{start}, or do less for each sample: prepare it ahead of time. {self.advice.condition}", "numerics", {}
        )

    def raised_to(self, count: int, loader: Loader, fix: str) -> LoaderAdvice:
        """Workers draw other random numbers, and a stream that is split among them comes in another order."""
        was_looked_at = loader.iterable is not None
        fix = fix if was_looked_at else f"{fix} {self.advice.condition}"
        return LoaderAdvice(fix, "training" if loader.iterable else "numerics", {self.name: count})

    def set_on(self, loader: TrainingLoader, value: bool | int) -> Change | None:
        """Also for a loader that is made with `**options`."""
        call, chain = loader.call, loader.chain
        options = unpacked_in(call.node) if call and len(positional(call.node)) <= MAX_POSITIONAL else None
        if not (call and chain and options) or chain.may_get_another_dataset_later():
            return super().set_on(loader, value)
        unpacked = Code(call.path, call.tree, options)
        try:
            return super().set_on(loader, value) or _set_in_options(loader, unpacked, value)
        except CannotTellApart:
            is_given = loader.project.layout.given_workers is not None
            old = f'{call.tree.operand(options)}.get("num_workers", 0)' if is_given else self.default
            code, edits = chain.own_value(self.name, str(value), old)
            return Change([_merged_into(unpacked, code, overrides=is_given), *edits])


def _set_in_options(loader: TrainingLoader, options: Code[cst.BaseExpression], count: int) -> Change | None:
    tree, given = options.tree, loader.project.layout.given_workers
    change = Change([_merged_into(options, str(count), overrides=given is not None)])
    if given is None:
        return change
    if loader.has_others:
        return replace(change, note=f"this loader no longer takes its workers from {tree.code(options.node)}")
    written = [each.value for each in tree.find(cst.DictElement) if string_in(each.key) == "num_workers"]
    written += filter(None, (argument(call, "num_workers") for call in tree.calls_to("dict")))
    if len(written) == 1 and tree.code(written[0]) == str(given):
        return Change.of(options.path, tree.replace(written[0], str(count)))
    place = loader.project.place_of(options)
    return replace(change, to_set=f"Set num_workers to {count} in {tree.code(options.node)}, for {place}")


def _merged_into(options: Code[cst.BaseExpression], code: str, *, overrides: bool) -> tuple[str, Edit]:
    """Unless it `overrides`, a value that is put in the options later still wins."""
    ours, theirs = f'"num_workers": {code}', f"**{options.tree.operand(options.node)}"
    return options.path, options.tree.replace(
        options.node, f"{{{theirs}, {ours}}}" if overrides else f"{{{ours}, {theirs}}}"
    )
