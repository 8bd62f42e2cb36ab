"""Dropping the gradients between steps, in place of filling them with zeros."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import Estimate, offer_alone, offer_on_cpu
from lit_stallwatch._fixes.fix import Advised, Offer
from lit_stallwatch._fixes.settings.setting import Line, Obstacle, Risk, Setting
from lit_stallwatch._fixes.settings.setup import Setup, setup_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Sources
from lit_stallwatch._source.tree import argument, called, cst, last_name
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches


class SetToNone(Setting):
    name = "set_to_none"
    advice = Advice(
        "dropping gradients in place of zeroing them",
        "Give zero_grad set_to_none=True, which is its default.",
        "nothing",
        "optimizer.zero_grad(set_to_none=True)",
        condition="Every weight must get a gradient in every step, or the optimizer skips it where it used to decay.",
    )
    caution = f"With set_to_none=True: {advice.condition}"

    def offer(self, evidence: Evidence) -> Offer | None:
        compute = evidence.compute
        zeroing = [each for each in compute.operators if each.short_name in ("zero_", "_foreach_zero_")]
        adding = [each for each in compute.operators if each.name.endswith("AccumulateGrad")]
        # With gradients that are accumulated over batches, or that some steps lack, the adding is needed.
        is_even = len({*Counter(each.step for each in adding).values()}) == 1
        if not (
            is_even and len({each.step for each in zeroing}) == compute.steps and any(self.lines(setup_of(evidence)))
        ):
            return None
        pieces = [piece for each in (*zeroing, *adding) for piece in each.pieces]
        why = "Each step fills the gradients with zeros, and then adds the new ones to those."
        on_cpu_ms = compute.per_step_ms(sum(piece.us for piece in pieces))
        return offer_alone(evidence, why, partial(_remove, pieces)) or offer_on_cpu(evidence, why, on_cpu_ms)

    def obstacles(self, setup: Setup) -> Iterator[Obstacle]:
        if any(self.lines(setup)):
            yield Obstacle(Risk.UNKNOWN)  # a weight may go without a gradient in a step that no window has seen
            if use := setup.sources.first_use("grad", "requires_grad", "requires_grad_", "CUDAGraph"):
                yield Obstacle(Risk.NEEDS_A_CHANGE, f"The code at {use.place} may rely on the zeros.")
            if any(each.lacks_gradients for each in setup.optimizers):
                yield Obstacle(Risk.NEEDS_A_CHANGE, "Some of this job's weights get no gradient.")

    def lines(self, setup: Setup) -> Iterator[Line]:
        return _lines_in(setup.sources)

    def write(self, project: Project, finding: Finding) -> Change | None:
        edits = [(code.path, edit) for code, edit in _lines_in(project.sources) if edit]
        return Change(edits) if len(edits) == 1 else None

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        for owner in (*job.optimizers, *job.models):
            undo.shadow(owner, "zero_grad", partial(lambda zero_grad, *_, **__: zero_grad(True), owner.zero_grad))


def _lines_in(sources: Sources) -> Iterator[Line]:
    for call in sources.find(cst.Call, "set_to_none", "zero_grad(False") if sources.files else ():
        given = argument(call.node, "set_to_none", 0) if called(call.node) == "zero_grad" else None
        if given and last_name(given) == "False":
            yield Line(call, call.tree.replace(given, "True"))


def _remove(pieces: list[Piece], estimate: Estimate) -> None:
    for piece in pieces:
        estimate.remove(piece)
