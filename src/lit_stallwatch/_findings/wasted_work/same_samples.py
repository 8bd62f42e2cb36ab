"""Ranks that average their gradients, and so should each have their own samples, train on the same ones.

It compares checksums from three early steps, so it needs ranks that are alike, and batches that change. Ranks that
shuffle differently are found only where the dataset holds a list, an array or a tensor of its samples.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.job import JobEvidence
from lit_stallwatch._findings.wasted_work.kind import KIND, wasted_work_rule
from lit_stallwatch._fixes.settings.setup import setup_of
from lit_stallwatch._model.batches import SeenBatches
from lit_stallwatch._model.report import Finding, Site
from lit_stallwatch._model.samples import LoaderProfile
from lit_stallwatch._source.sources import Code, Sources
from lit_stallwatch._source.tree import cst

_EFFECT = "The ranks' batches then differ, so the learning rate and the schedule may need to change."
FIXES = {
    "sampler": (
        "Give each rank its share with a DistributedSampler, and call its set_epoch() before each epoch.",
        "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, batch_size, sampler=sampler)\n"
        "for epoch in range(epochs):\n    sampler.set_epoch(epoch)",
    ),
    "lightning": (
        "Let Lightning give each rank its share: leave use_distributed_sampler at True, with no sampler of your own.",
        None,
    ),
    "accelerate": (
        "Pass the loader through accelerator.prepare(), which gives each rank its share.",
        "loader = accelerator.prepare(loader)",
    ),
    "stream": (
        "No sampler splits an IterableDataset: have its __iter__ yield only this rank's share, of files if it can.",
        "def __iter__(self):\n    return islice(self.samples(), dist.get_rank(), None, dist.get_world_size())",
    ),
    "seed": (
        "Give each rank its own seed for what draws the batches, once the model is made.",
        "torch.manual_seed(seed + dist.get_rank())",
    ),
}


class _RanksData(Struct):
    seen: SeenBatches
    replicas: int | None
    whole_dataset: int | None
    has_run_an_epoch: bool
    site: Site


def collect(evidence: Evidence) -> Any:
    journal, name = evidence.journal, evidence.times.entry.name
    if not (journal and name == "train" and (seen := journal.latest(SeenBatches, name))):
        return None
    loader = journal.latest(LoaderProfile, name)
    reduces_by_hand = any(each.reduced_in is not None and each.by_hand for each in evidence.compute.passes)
    data = _RanksData(
        seen,
        seen.replicas or (journal.header.world_size if reduces_by_hand else None),
        loader.whole_dataset if loader else None,
        bool(loader and loader.batches and evidence.times.steps * loader.per_step >= loader.batches),
        _site(evidence),
    )
    return msgspec.to_builtins(data)


def find(job: JobEvidence) -> Iterator[Finding]:
    ranks = [msgspec.convert(data, _RanksData) for _, data in sorted(job.collected.items())]
    if len(ranks) < 2 or (replicas := max(each.replicas or 0 for each in ranks)) < 2:
        return  # ranks that split one model among them need the same samples
    saved_ms: float | None = fmean(rank.step_ms or 0 for rank in job.ranks) * (1 - 1 / replicas)
    if _are_equal([each.seen.inputs_checksum for each in ranks]):
        title = "All ranks train on the same samples"
        message = (
            f"In the steps that were compared, the model got the same inputs on every rank. So {replicas} ranks learn "
            "no more from a step than one would, and the batch is no larger than one rank's."
        )
    elif _are_equal([each.whole_dataset for each in ranks]) and not _are_equal(
        [each.seen.batches_checksum for each in ranks]  # each then takes its own part of one batch
    ):
        title = "Each rank goes through the whole dataset"
        message = (
            f"The ranks have the same dataset, and no sampler splits it. So an epoch trains on each sample {replicas} "
            "times, and takes as long as on one rank. If you train for a number of steps, and not of epochs, no time "
            "is lost."
        )
        saved_ms = saved_ms if ranks[0].has_run_an_epoch else None
    else:
        return
    site = next((each.site for each in ranks if each.site.file), ranks[0].site)
    yield Finding(
        kind=KIND,
        subject="same_samples",
        saved_ms=saved_ms,
        basis="measured" if saved_ms else None,
        title=title,
        sites=[site] if site.file else [],
        message=f"{message} The saving is in the time to get through the data.",
        fix=site.fix,
        example=None if site.file else site.example,
        changes="training",
    )


def _are_equal(checksums: list[int | None]) -> bool:
    return len(set(checksums)) == 1 and None not in checksums


def _site(evidence: Evidence) -> Site:
    entry, sources = evidence.times.entry, setup_of(evidence).sources
    if not entry.loader:
        way, code = "seed", next(iter(sources.calls_to("manual_seed", "seed_everything", "set_seed")), None)
    else:
        by_library = (
            "lightning" if entry.framework == "lightning" else "accelerate" if _has_accelerator(sources) else None
        )
        way, code = "stream" if entry.loader.iterable else by_library or "sampler", _training_loader(sources)
    fix, example = FIXES[way]
    site = Site(fix=f"{fix} {_EFFECT}", example=example, changes="training")
    if not code:
        return site
    return replace(
        site, file=code.path, line=code.line, text=sources.files[code.path].split("\n")[code.line - 1].strip()
    )


def _has_accelerator(sources: Sources) -> bool:
    return any("Accelerator(" in text for text in sources.files.values())


def _training_loader(sources: Sources) -> Code[cst.Call] | None:
    """Of several, the one whose statement or function speaks most of training. A tie gives None."""

    def score(call: Code[cst.Call]) -> int:
        statement = call.tree.enclosing(call.node, cst.SimpleStatementLine)
        function = call.tree.enclosing(call.node, cst.FunctionDef)
        words = f"{call.tree.code(statement or call.node)} {function.name.value if function else ''}".lower()
        return ("train" in words) + ("shuffle=true" in words) - 2 * bool(re.search(r"(?<![a-z])(e?val|test)", words))

    calls = sources.calls_to("DataLoader")
    best = [call for call in calls if score(call) == max(map(score, calls))]
    return best[0] if len(best) == 1 else None


RULE = wasted_work_rule(
    subjects=("same_samples",), collect=collect, find_across_ranks=find, shortens_steps=False, is_between_steps=True
)
