"""A larger batch, for a loop whose GPU waits for the host and has the memory."""

from dataclasses import replace

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.gpu_speeds import HALF
from lit_stallwatch._evidence.host_lines import without_host_work
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    MIN_CEILING_SHARE,
)
from lit_stallwatch._fixes.fix import Offer
from lit_stallwatch._fixes.settings.setting import Setting
from lit_stallwatch._fixes.settings.tf32 import is_slow_product
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.changes import ShortenHost
from lit_stallwatch._words import gibibytes, percent

_MAX_TIMES_LARGER = 4  # such a batch is still like the job's own
_USABLE_MEMORY_SHARE = 0.8  # the allocator needs the rest


class BatchSize(Setting):
    name = "batch_size"
    advice = Advice("a larger batch", "Try a batch of {}, in place of {}.", "training")

    def offer(self, evidence: Evidence) -> Offer | None:
        loop, entry, replay = evidence.times, evidence.times.entry, evidence.traced.replay
        if not (replay and entry.batch_size and entry.device_mib and (peak_mib := float(loop.memory_mib[:, 1].max()))):
            return None
        if (times := min(int(_USABLE_MEMORY_SHARE * entry.device_mib / peak_mib), _MAX_TIMES_LARGER)) < 2:
            return None
        # What the host does once for a batch is then shared among more samples. A slow line is no reason for it.
        saved_share, lines_fixed = 1 - 1 / times, without_host_work(evidence.sampled.host_work, replay)
        shares = (0 if each.part in (Part.DATA_WAIT, Part.TRANSFER) else saved_share for each in replay.graph.actions)
        if (
            replay.gain_ms(lines_fixed | {ShortenHost(tuple(shares))}, lines_fixed)
            < MIN_CEILING_SHARE * replay.step_ms()
        ):
            return None
        # At best, all but the making of the batch takes no longer for the larger batch, until the GPU is at full speed.
        # Much of a copy, and of the hand-over from a worker, doesn't grow with the batch either.
        making_ms = 0.0 if entry.workers else float(loop.mean(loop.base)[Part.DATA_WAIT])
        saved_ms = min(
            (replay.step_ms() - making_ms) * saved_share, replay.step_ms() - _arithmetic_ms(evidence.compute)
        )
        fix = self.advice.fix.format(entry.batch_size * times, entry.batch_size)
        advice = replace(self.advice, fix=f"{fix} The learning rate and the schedule may need to change with it.")
        if not any(operator.is_node for operator in evidence.compute.operators):
            fix += " In evaluation that changes only rounding, and any mean of the batches' means."
            advice = replace(advice, fix=fix, changes="numerics")
        why = (
            f"The GPU works for {percent(replay.device_ms / replay.step_ms())} of a step, and has used "
            f"{gibibytes(peak_mib)} of its {gibibytes(entry.device_mib)}. The saving is in the time for a sample."
        )
        return Offer(why, saved_ms, "bound", advice=advice)


def _arithmetic_ms(compute: Compute) -> float:
    """What a step's counted work would take at the GPU's full speed, in the precision that it has now."""
    if not compute.speeds:
        return 0.0  # an unknown GPU sets no limit
    rates, us = compute.speeds.flops, 0.0
    for operator, piece in compute.pieces():
        if (work := piece.counted) and operator.part != Part.OPTIMIZER:
            precision = "half" if work.dtype in HALF else "float32" if is_slow_product(piece) else "tf32"
            us += min(work.flops / rates.get(precision, rates["float32"]), piece.us)
    return compute.per_step_ms(us)
