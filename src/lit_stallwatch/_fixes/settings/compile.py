"""Compiling the model with torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.host_lines import without_host_work
from lit_stallwatch._evidence.work import can_count
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    MIN_CEILING_SHARE,
    Estimate,
    gain_ms,
    offer_alone,
)
from lit_stallwatch._fixes.fix import Advised, Offer
from lit_stallwatch._fixes.settings.channels_last import CHANGES_LAYOUT
from lit_stallwatch._fixes.settings.setting import Obstacle, Risk, Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._fixes.settings.tf32 import why_full_precision
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.graph import Wait
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import (
    called_plainly,
    calls_of,
    end_of_making,
    for_each_model,
    serves_other_models,
)
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.tree import (
    cst,
)
from lit_stallwatch._words import sentence

_MAX_READS_IN_FORWARD = 3  # each breaks the compiler's graph, and a model with many can come out slower


class Compile(Setting):
    name = "compile"
    advice = Advice(
        "compiling with torch.compile",
        "Compile the module that your step calls, which joins its small operators. The first steps can take minutes.",
        "numerics",
        "model.compile()",
        condition="Before torch 2.14, .compile() skips torch's own modules, such as nn.Sequential: for those, call "
        "what torch.compile(model) returns.",
    )
    trainer_arguments = {"transformers": ("torch_compile", True)}
    compiles = True
    options = ""  # of torch.compile
    needs_gpu = True

    def is_in_use(self, compute: Compute) -> bool:
        return compute.is_compiled and compute.shows_compiler

    def offer(self, evidence: Evidence) -> Offer | None:
        """The ceiling is that of CUDA graphs, as compiled code has little Python around its launches."""
        compute, replay = evidence.compute, evidence.traced.replay
        can_compile = not compute.settings or compute.settings.compiles
        if not (replay and compute.operators and can_compile) or compute.is_compiled:
            return None
        reads = sum(
            bool(each.wait is Wait.READ and each.call and each.part == Part.FORWARD) for each in replay.graph.actions
        )
        at_best = partial(_at_best, compute)
        if reads > _MAX_READS_IN_FORWARD * replay.graph.steps:
            return None
        if _gain_ms(evidence, at_best) < MIN_CEILING_SHARE * replay.step_ms():
            return None
        why = "Compiling can merge the small operators."
        if launches_cost_most(evidence):
            why = "The GPU waits for the host's launches."
        return offer_alone(evidence, why, at_best, "bound", MIN_CEILING_SHARE)

    def obstacles(self, setup: Setup) -> Iterator[Obstacle]:
        if setup.framework == "transformers" and setup.trainer.tf32 is None and why_full_precision(setup):
            words = "The Trainer then switches TF32 on too, unless you give it tf32=False."
            yield Obstacle(Risk.NEEDS_A_CHANGE, words)

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """One that advises another way of compiling is reworded for this way."""
        reworded = {"title": sentence(self.advice.what), "advised": self.advised, "sites": []}
        for finding in (each for each in results.findings if (each.kind, each.subject) == ("setting", "compile")):
            yield finding if finding.advised == self.advised else msgspec.structs.replace(finding, **reworded)

    @property
    def advised(self) -> Advised:
        return {}

    def write(self, project: Project, finding: Finding) -> Change | None:
        """Where it can, it compiles only the training step's call, as a trial may never reach the model's others."""
        if project.framework == "transformers":
            return super().write(project, finding)
        if change := _call_compiled(project, self.options):
            return change
        models = [each for each in project.layout.models[:1] if not each.is_torchs]
        change = for_each_model(project, models, "", lambda _, name: f"{name.text}.compile({self.options})")
        return called_plainly(project, models, change)


def launches_cost_most(evidence: Evidence) -> bool:
    """Of all that compiling could gain."""
    return _gain_ms(evidence, _free_launches) > _gain_ms(evidence, partial(_at_best, evidence.compute)) / 2


def _gain_ms(evidence: Evidence, change: Callable[[Estimate], None]) -> float:
    """The time of a slow line is no reason to compile, so it is taken out first."""
    replay = evidence.traced.replay
    return gain_ms(replay, change, without_host_work(evidence.sampled.host_work, replay)) if replay else 0.0


def _free_launches(estimate: Estimate) -> None:
    for part in (Part.FORWARD, Part.BACKWARD):
        estimate.scale_host(part, 0)


def _at_best(compute: Compute, estimate: Estimate) -> None:
    """All but the products and convolutions cost nothing, and nor does any launch."""
    for operator, piece in compute.pieces():
        if operator.part in (Part.FORWARD, Part.BACKWARD):
            if not can_count(piece.name):
                estimate.remove(piece)
            estimate.remove_kernels(piece, CHANGES_LAYOUT)  # the compiler chooses the layout too
    _free_launches(estimate)


def _call_compiled(project: Project, options: str) -> Change | None:
    """Has the step call a compiled stand-in. The model keeps its name, so that it is saved with the same keys."""
    model = next((call for each in project.layout.models[:1] for call in calls_of(project, each)), None)
    if not model or serves_other_models(project, model):
        return None
    tree, variable = model.tree, model.node.func
    stand_in = f"compiled_{tree.code(variable)}"
    if not (isinstance(variable, cst.Name) and tree.imports_torch()) or tree.has_name(stand_in):
        return None
    # A model that is assigned twice may be replaced after the stand-in has been made.
    if len(tree.values_of(variable)) != 1 or any(map(tree.is_bound_unseen, tree.mentions(variable))):
        return None
    if not (statement := end_of_making(tree, variable)):
        return None
    making = f"{stand_in} = torch.compile({', '.join(filter(None, [variable.value, options]))})"
    return Change([(model.path, tree.line_after(statement, making)), (model.path, tree.replace(variable, stand_in))])
