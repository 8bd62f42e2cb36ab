"""Activations are computed again in the backward pass, though there is memory to keep them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._evidence.work import largest_input_bytes, reads_its_inputs
from lit_stallwatch._findings.rule import Replayed
from lit_stallwatch._findings.wasted_work.kind import KIND, at_first, line_at, on_the_device
from lit_stallwatch._findings.wasted_work.saving import Saving, can_be_priced
from lit_stallwatch._fixes.sampled_sites import site_of
from lit_stallwatch._fixes.settings.setup import setup_of
from lit_stallwatch._fixes.wasted_work.recompute import KeepActivations
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.settings import MemoryLimits
from lit_stallwatch._model.steps import MIB
from lit_stallwatch._words import gibibytes

_USABLE_MEMORY_SHARE = 0.8  # of what is free. The allocator needs the rest
_LARGEST_BATCH_TIMES = 2  # an estimate, against the largest of the few in a window, where their sizes vary


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    compute = evidence.compute
    if not (compute.calls.checkpoints and can_be_priced(evidence)):
        return
    again = {
        node: pieces for node in compute.operators if (pieces := [each for each in node.pieces if each.is_recomputed])
    }
    saving, by_step = Saving(evidence), Counter[int]()
    saving.remove([(node.span[0], max(each.span[1] for each in pieces)) for node, pieces in again.items()])
    for node, pieces in again.items():
        by_step[node.step] += _kept_bytes(pieces)
    needed_mib = max(by_step.values(), default=0) / MIB * (_LARGEST_BATCH_TIMES if compute.sizes_vary else 1)
    free_mib = _free_mib(evidence)
    if free_mib is None or needed_mib > _USABLE_MEMORY_SHARE * free_mib or not saving.is_large():
        return
    fix = KeepActivations()
    fix.calls = [line for location in compute.calls.checkpoints if (line := line_at(evidence, location))]
    advice, message = fix.advice, ""
    if any("batch_norm" in each.name for pieces in again.values() for each in pieces):
        advice, message = replace(advice, changes="training"), " Batch norm's statistics are then updated only once."
    sites = fix.sites(setup_of(evidence), advice) or [site_of(line, advice) for line in fix.calls[:1]]
    finding = Finding(
        kind=KIND,
        subject=fix.name,
        title=f"Activations are recomputed while memory is free{at_first(sites)}",
        sites=sites,
        message=f"Gradient checkpointing runs forward passes again during the backward pass. Keeping their activations "
        f"would take up to {gibibytes(needed_mib)}, and {gibibytes(free_mib)} is free.{message}",
        fix=advice.fix,
        changes=advice.changes,
    )
    yield from saving.priced(finding)


def _kept_bytes(pieces: list[Piece]) -> int:
    """As if each operator kept its largest input, which errs on the high side."""
    callers = {each.caller for each in pieces if reads_its_inputs(each.name)}
    innermost = [each for each in pieces if each.name not in callers and reads_its_inputs(each.name)]
    return int(sum(largest_input_bytes(each.inputs) for each in innermost if each.inputs))


def _free_mib(evidence: Evidence) -> float | None:
    """At a step's peak. The job may have freed its tensors by the last reading, so the least of all counts."""
    loop, journal = evidence.times, evidence.journal
    limits = [each for each in journal.entries(MemoryLimits) if each.loop == loop.entry.name] if journal else []
    if not evidence.compute.on_gpu:
        return min((each.host_free for each in limits), default=None)
    allocated, peak, _ = loop.memory_mib.max(axis=0).tolist()
    free = [each.device_free - (peak - allocated) for each in limits if each.device_free is not None]
    return float(np.min([*free, loop.entry.device_mib - peak])) if free and peak and loop.entry.device_mib else None


RULE = on_the_device(find, subjects=("recompute",))
