"""Having one kernel update each weight, also after a checkpoint has been loaded.

`load_state_dict` takes all of a group's options from the checkpoint. One from before the edit puts `fused=None` back,
which loses the gain, and raises under a GradScaler, as the optimizer still tells the scaler that it is fused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    Estimate,
    offer_alone,
    offer_on_cpu,
)
from lit_stallwatch._fixes.fix import Advised, Offer
from lit_stallwatch._fixes.settings.setting import Line, Obstacle, Risk, Setting
from lit_stallwatch._fixes.settings.setup import Setup, setup_of
from lit_stallwatch._model.edit import Edit, apply_edits
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.settings import OptimizerFacts
from lit_stallwatch._model.steps import Part
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.optimizers import after_optimizer, free_name
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import (
    Constant,
    Tree,
    argument,
    called,
    cst,
    is_container,
    last_name,
    positional,
)
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

LIGHTNING_REFUSES_TO_CLIP = "Lightning refuses to clip gradients under mixed precision with a fused optimizer."
_FUSABLE = ("Adam", "AdamW", "SGD")
_OF_THE_TRAINER = "optim", "adamw_torch_fused"
_MAY_RESUME, _MAY_CLIP = "may_resume", "may_clip"
_WHEN_RESUMING = "Loading an older checkpoint undoes it, and then raises with a GradScaler"
# Estimates of the share that is left: of the kernels' time, of the host's against foreach and against a loop over the
# weights, and of the whole on a CPU. All but the last were checked on library models on an H100.
_KERNELS_LEFT, _HOST_LEFT_OF_FOREACH, _HOST_LEFT_OF_LOOP, _LEFT_ON_CPU = 0.35, 0.72, 0.25, 0.3


class FusedOptimizer(Setting):
    name = "fused_optimizer"
    advice = Advice(
        "a fused optimizer",
        "Give the optimizer fused=True, so that one kernel updates each weight.",
        "numerics",
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)",
        condition="It needs dense, real weights, and no foreach=.",
    )
    leaves_the_model_alone = True

    def is_in_use(self, compute: Compute) -> bool:
        return any(each.name.startswith("aten::_fused_") for each in compute.operators if each.part == Part.OPTIMIZER)

    def may_help(self, setup: Setup) -> bool:
        return setup.optimizer in _FUSABLE

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, loop, pieces = evidence.compute, evidence.times, _pieces_of_update(evidence.compute)
        if compute.optimizer not in _FUSABLE or not pieces or self.is_in_use(compute):
            return None
        why, advice = f"{compute.optimizer} goes over the weights several times in each step.", None
        optimizers = (compute.settings and compute.settings.optimizers) or ()
        if any(each.name == compute.optimizer and each.made_fused and not each.is_fused for each in optimizers):
            why = f"{compute.optimizer} was made with fused=True, but loading a checkpoint has undone that."
            fix = "Have the optimizer keep fused=True when it loads a checkpoint. Add the hook before that is loaded."
            advice = Advice("staying fused after a resume", fix, "numerics", _keep_fused("optimizer"))
        on_cpu_ms = float(loop.mean(loop.base)[Part.OPTIMIZER]) * (1 - _LEFT_ON_CPU)
        on_cpu_ms = min(on_cpu_ms, compute.per_step_ms(sum(piece.us for piece in pieces)))
        offer = offer_alone(evidence, why, partial(_estimate, pieces)) or offer_on_cpu(evidence, why, on_cpu_ms)
        return offer and replace(offer, advice=advice)

    def obstacles(self, setup: Setup) -> Iterator[Obstacle]:
        named = [each for each in setup.optimizers if each.name == setup.optimizer]
        found = [list(_obstacles_for(each, setup)) for each in named] or [[Obstacle(Risk.UNKNOWN)]]
        some_can = any(all(each.risk < Risk.RULED_OUT for each in its) for its in found)
        for each in (each for its in found for each in its):
            yield each._replace(risk=min(each.risk, Risk.NEEDS_A_CHANGE)) if some_can else each
        is_mixed = setup.autocast or "mixed" in (setup.loop.precision or "")
        if is_mixed and setup.trainer.clips:
            yield Obstacle(Risk.RULED_OUT, LIGHTNING_REFUSES_TO_CLIP)
        elif setup.may_clip and (is_mixed or setup.on_gpu):  # where mixed precision may be offered beside it
            yield Obstacle(Risk.UNKNOWN, LIGHTNING_REFUSES_TO_CLIP)

    def trainer_argument(self, setup: Setup) -> tuple[str, Constant] | None:
        is_trainers = setup.framework == "transformers" and setup.optimizer == "AdamW"
        return _OF_THE_TRAINER if is_trainers else None

    def advice_for(self, setup: Setup) -> Advice:
        if self.trainer_argument(setup) and not setup.sources.calls_to(setup.optimizer):
            advice, condition = super().advice_for(setup), f"{_WHEN_RESUMING}: use it only from a fresh start."
            return replace(advice, condition=condition) if setup.may_resume else advice
        condition = f"{self.advice.condition} {_WHEN_RESUMING}, unless the optimizer has this hook."
        example = f"{self.advice.example}\n{_keep_fused('optimizer')}"
        return replace(self.advice, condition=condition, example=example) if setup.may_resume else self.advice

    def most_lines_to_edit(self, setup: Setup) -> int:
        return max(sum(each.name == setup.optimizer for each in setup.optimizers), 1)

    def lines(self, setup: Setup) -> Iterator[Line]:
        calls = setup.sources.calls_to(setup.optimizer)
        # A line that other code shares is safe only if each of its uses was seen, as a second model's optimizer may be.
        seen = self.most_lines_to_edit(setup) if len(calls) == 1 else 1
        for call in calls:
            node, edit = _fuse(call.tree, call.node, may_resume=setup.may_resume)
            weights = argument(call.node, "params", 0)
            is_shared = weights and setup.sources.callers.count(call.tree, weights) > seen
            yield Line(Code(call.path, call.tree, node), None if is_shared else edit)
        for line in super().lines(setup):  # the Hugging Face Trainer makes its optimizer itself, and gives it no hook
            if all(line.code.path != call.path for call in calls):
                yield Line(line.code) if setup.may_resume else line

    def on_the_chance(self, evidence: Evidence) -> Finding | None:
        """Where `write` is safe, `advised` names the class, and says whether the job may resume or clip."""
        finding, setup = super().on_the_chance(evidence), setup_of(evidence)
        if finding and set(self.worst_first(setup)) <= {Obstacle(Risk.UNKNOWN, LIGHTNING_REFUSES_TO_CLIP)}:
            advised = {setup.optimizer: True, _MAY_RESUME: setup.may_resume, _MAY_CLIP: setup.may_clip}
            return msgspec.structs.replace(finding, advised=advised)
        return finding

    def write(self, project: Project, finding: Finding) -> Change | None:
        """A config or a Trainer's argument can't give it the hook for resuming.

        Lightning refuses to clip only for an optimizer that was made fused, and not for one that is fused afterwards.
        """
        if not (kind := next((each for each in _FUSABLE if each in finding.advised), None)):
            return None
        may_resume = bool(finding.advised.get(_MAY_RESUME))
        takes_keyword = not (may_resume or finding.advised.get(_MAY_CLIP))
        if takes_keyword and (in_config := project.set_on_configured(kind, "fused", True)):
            return in_config
        made = [each for each in project.layout.optimizers if each.kind == kind]
        lines_for = partial(_fuse_afterwards, kind, may_resume=may_resume)
        if change := Change.of_all([after_optimizer(project, each, len(made), lines_for) for each in made]):
            return change
        is_trainers = (project.framework, kind) == ("transformers", "AdamW") and not project.sources.calls_to(kind)
        return project.set_on_trainer(*_OF_THE_TRAINER) if is_trainers and not may_resume else None

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        for optimizer in (each for each in job.optimizers if type(each).__name__ in _FUSABLE):
            for group in optimizer.param_groups:
                undo.callback(_set_kernel, optimizer, group, group["fused"], group["foreach"])
                _set_kernel(optimizer, group, True, None)


def _set_kernel(optimizer: Any, group: dict[str, Any], fused: bool | None, foreach: bool | None) -> None:
    """A fused kernel reads each weight's count of steps on its device. The others read it on the host."""
    group.update(fused=fused, foreach=foreach)
    for weight in group["params"]:
        if "step" in (state := optimizer.state.get(weight, {})):
            state["step"] = state["step"].to(weight.device if fused or group.get("capturable") else "cpu")


def _pieces_of_update(compute: Compute) -> list[Piece]:
    """Plain SGD has one operator, and nothing to fuse."""
    updating = [each for each in compute.operators if each.part == Part.OPTIMIZER and each.us > 0]
    return [piece for each in updating for piece in each.pieces] if len({each.name for each in updating}) > 1 else []


def _estimate(pieces: list[Piece], estimate: Estimate) -> None:
    for piece in pieces:
        estimate.scale(piece, _KERNELS_LEFT)
    has_foreach = any("_foreach_" in each.name for each in pieces)
    estimate.scale_host(Part.OPTIMIZER, _HOST_LEFT_OF_FOREACH if has_foreach else _HOST_LEFT_OF_LOOP)


def _obstacles_for(optimizer: OptimizerFacts, setup: Setup) -> Iterator[Obstacle]:
    if reason := optimizer.cannot_fuse:
        yield Obstacle(Risk.RULED_OUT, f"This job has one {optimizer.name} that can't be fused: {reason}.")
    if optimizer.made_fused is False:
        is_written = any(value.has_word("False") for value in setup.sources.values_given("fused"))
        yield Obstacle(Risk.RULED_OUT if is_written else Risk.UNKNOWN, "The job asks for fused=False.")
    if optimizer.has_unusual_weights:
        yield Obstacle(Risk.UNKNOWN, "Check that torch has a fused kernel for these weights' class and device.")
    if not optimizer.contiguous and setup.may_resume:
        yield Obstacle(Risk.UNKNOWN, "A checkpoint from before the weights got their memory layout can't be resumed.")
    if optimizer.momentum:
        # Fused SGD allocates all its momentum in the first step, and leaves it unwritten if the scaler skips that step.
        scales = any("_amp_" in name for name in setup.operators)
        if scales or not setup.has_bfloat16:
            words = "Fused SGD starts its momentum from random memory if a GradScaler skips the first step."
            yield Obstacle(Risk.RULED_OUT if scales else Risk.UNKNOWN, words)
        if optimizer.lacks_gradients:
            yield Obstacle(Risk.UNKNOWN, "Fused SGD raises if a weight gets its first gradient later than the others.")


def _keep_fused(name: str, indent: str = "    ") -> str:
    """The lines that keep the optimizer of that name fused when it loads a checkpoint."""
    groups = '[{**group, "fused": True} for group in state["param_groups"]]'
    return (
        f"{name}.register_load_state_dict_pre_hook(  # an older checkpoint would undo fused=True\n"
        f'{indent}lambda _, state: {{**state, "param_groups": {groups}}}\n'
        ")"
    )


def _fuse_afterwards(kind: str, name: str, indent: str, *, may_resume: bool) -> str:
    """For an optimizer that a factory has made, which with other settings may make another class."""
    lines = [f"for fused_group in {name}.param_groups:", f"{indent}fused_group.update(fused=True, foreach=None)"]
    if may_resume:
        lines += _keep_fused(name, indent).split("\n")
        lines += [f"{name}.load_state_dict({name}.state_dict())  # moves any counts of steps to their weights' device"]
    return f"\n{indent}".join([f"if type({name}) is torch.optim.{kind}:", *lines])


def _fuse(tree: Tree, call: cst.Call, *, may_resume: bool) -> tuple[cst.CSTNode, Edit | None]:
    """The code to show, and its edit if one is safe."""
    given = argument(call, "fused")
    clashes = any(argument(call, name) for name in ("foreach", "differentiable")) or len(positional(call)) > 2
    if clashes or not _is_torchs(tree, call) or (given and last_name(given) not in ("None", "True")):
        return call, None
    edit = tree.set_keyword(call, "fused", "True")
    if not (edit and may_resume):
        return call, None if last_name(given) == "True" else edit
    statement = tree.parent(call)
    while is_container(statement):
        statement = tree.parent(statement)
    line = tree.parent(statement)
    has_own_line = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    if not (has_own_line and isinstance(statement, cst.Assign | cst.AnnAssign | cst.Return)):
        return call, None
    return statement, _with_hook(tree, statement, call, edit)


def _is_torchs(tree: Tree, call: cst.Call) -> bool:
    if not isinstance(call.func, cst.Name):
        return bool(re.fullmatch(r"(torch\.)?optim\.\w+", tree.code(call.func)))
    imported = [each for each in tree.find(cst.ImportFrom) if each.module and tree.code(each.module) == "torch.optim"]
    return any(re.search(rf"\b{called(call)}\b", tree.code(each)) for each in imported)


def _with_hook(tree: Tree, statement: cst.Assign | cst.AnnAssign | cst.Return, call: cst.Call, edit: Edit) -> Edit:
    """An optimizer that has no name, as in `return AdamW(...)`, gets one on a line of its own."""
    (first, column), last = tree.start(statement), tree.end(statement)[0]
    lines, margin = tree.lines[first - 1 : last], tree.lines[first - 1][:column]
    indent = "\t" if "\t" in margin else "    "
    targets = [each.target for each in statement.targets] if isinstance(statement, cst.Assign) else []
    target = statement.target if isinstance(statement, cst.AnnAssign) else next(iter(targets), None)
    if statement.value is call and target:
        name, made, rest = tree.code(target), apply_edits(lines, [edit], first).lstrip(), []
    else:
        name = free_name(tree, statement)
        start, end = tree.start(call), tree.end(call)
        before = Edit((first, 0), start, "")
        after = Edit(end, (last, len(lines[-1])), "")
        made = f"{name} = {apply_edits(lines, [before, edit, after], first)}"
        rest = [apply_edits(lines, [tree.replace(call, name)], first).lstrip()]
    text = f"\n{margin}".join([made, *_keep_fused(name, indent).split("\n"), *rest])
    return Edit((first, column), (last, len(lines[-1])), text)
