"""A new finding that no one rank can see.

Rank 0 calls `find_across_ranks` for each loop, with each rank's figures and what `collect` has returned there. That
travels as MessagePack, so keep it small and plain. To blame one rank for the others' waiting, yield `SlowRank`.
"""

from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding


def batch_size(evidence):
    return evidence.times.entry.batch_size


def find(job):
    if len(sizes := set(job.collected.values())) > 1:
        title = f"The ranks' batches hold from {min(sizes)} to {max(sizes)} samples"
        yield Finding(kind="uneven_batches", severity="warning", title=title, message="", fix="")


RULE = Rule(("uneven_batches",), collect=batch_size, find_across_ranks=find, has_saving=False)
