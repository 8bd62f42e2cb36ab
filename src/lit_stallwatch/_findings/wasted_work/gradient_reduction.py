"""Ranks reduce their gradients after backward passes that no optimizer step follows.

The saving takes all collectives in that part of the step for the gradients', those of `SyncBatchNorm` too.
"""

from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from lit_stallwatch._evidence.backward_passes import BackwardPass
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.wasted_work.kind import KIND, wasted_work_rule
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.report import Finding, Site
from lit_stallwatch._model.steps import Part
from lit_stallwatch._words import duration, percent

_CHECK = "The last backward pass before any optimizer step must still reduce. Check the edit with `stallwatch verify`."
_SKIP = "Skip the reduction at micro-batches that don't step"
# By the library that the user's line calls for its backward pass.
FIXES = {
    "torch": (
        f"{_SKIP}: run both their forward and their backward pass under no_sync().",
        "with contextlib.nullcontext() if will_step else model.no_sync():\n    loss = compute_loss(model, batch)\n"
        "    loss.backward()",
    ),
    "accelerate": (
        f"{_SKIP}: run both their forward and their backward pass under accelerator.no_sync().",
        "with contextlib.nullcontext() if will_step else accelerator.no_sync(model):\n"
        "    loss = compute_loss(model, batch)\n    accelerator.backward(loss)",
    ),
    "fabric": (
        f"{_SKIP}: run both their forward and their backward pass under fabric.no_backward_sync().",
        "with fabric.no_backward_sync(model, enabled=not will_step):\n    loss = compute_loss(model, batch)\n"
        "    fabric.backward(loss)",
    ),
    "lightning": (
        f"{_SKIP}: give the optimizer's toggle_model() a sync_grad that is False for them.",
        "with self.optimizers().toggle_model(sync_grad=will_step):\n    loss = compute_loss(self, batch)\n"
        "    self.manual_backward(loss)",
    ),
    "by hand": (
        "Reduce the gradients once, just before the optimizer's step.",
        "if will_step:\n    for weight in model.parameters():\n        dist.all_reduce(weight.grad)\n"
        "        weight.grad /= dist.get_world_size()\n    optimizer.step()",
    ),
}


def find(evidence: Evidence) -> Iterator[Finding]:
    passes, communication_ms = evidence.compute.passes, evidence.communication_ms
    needless, reducing = _needless(passes), [each for each in passes if each.reduced_in is not None]
    steps_that_update = float(evidence.times.mean(evidence.times.host[:, Part.OPTIMIZER] > 0))
    if not (needless and steps_that_update) or communication_ms is None:
        return
    share = len(needless) / len(reducing)
    if steps_that_update < 1 and len(passes) == evidence.compute.steps:  # the window may hold no whole cycle
        share = 1 - steps_that_update * len(passes) / len(reducing)
    if share <= 0:
        return
    reduction_ms = float(sum(communication_ms[part] for part in {each.reduced_in for each in reducing}))
    call = _backward_call(evidence, needless[0], passes)
    fix, example = FIXES["by hand" if needless[0].by_hand else _library_of(call)]
    if not (call and call.in_step):
        call = None
    site = Site(fix=f"{fix} {_CHECK}", example=example, changes="numerics")
    yield Finding(
        kind=KIND,
        subject="gradient_reduction",
        saved_ms=reduction_ms * share,
        basis="rough",
        title="Gradients are reduced at micro-batches that don't step",
        sites=[replace(site, file=call.file, line=call.line, text=call.text, function=call.function)] if call else [],
        message=f"Reducing the gradients across the ranks takes {duration(reduction_ms)} a step. {percent(share)} of "
        "the reductions are followed by another backward pass, which adds to those gradients and reduces them again.",
        fix=site.fix,
        example=None if call else example,
        changes="numerics",
    )


def _needless(passes: list[BackwardPass]) -> list[BackwardPass]:
    """Those whose reduction the next pass makes again."""
    # Where gradients are only ever zeroed, two passes in a step may be through two models of one shape.
    are_dropped = not all(each.accumulates for each in passes)
    return [
        each
        for each, following in pairwise(passes)
        if each.reduced_in is not None
        and following.reduced_in is not None
        and not each.then_updates
        and following.accumulates
        and following.gradients == each.gradients
        and (are_dropped or following.step != each.step or sum(other.step == each.step for other in passes) > 2)
    ]


def _backward_call(evidence: Evidence, needless: BackwardPass, passes: list[BackwardPass]) -> CallSite | None:
    calls = evidence.compute.calls.backward_calls
    if not (evidence.journal and calls):
        return None
    at = [each is needless for each in passes if each.step == needless.step].index(True)
    return evidence.journal.call_sites[calls[min(at, len(calls) - 1)]]


def _library_of(call: CallSite | None) -> str:
    outermost = call.library[-1] if call and call.library else ""
    return next((name for name in ("accelerate", "fabric", "lightning") if name in outermost), "torch")


RULE = wasted_work_rule(find, "communication_bound", subjects=("gradient_reduction",), needs_trace=True)
