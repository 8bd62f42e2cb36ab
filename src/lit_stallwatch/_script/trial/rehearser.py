"""The probe of a rehearsal. It saves and loads the state dicts, and ends the trial once it has passed every stage."""

from pathlib import Path
from typing import Any

import torch

from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.steps.counter import stop_script
from lit_stallwatch._script.trial import record
from lit_stallwatch._script.trial.rehearsal import rehearsal
from lit_stallwatch._script.trial.training import training
from lit_stallwatch._script.trial.training_end import note_error
from lit_stallwatch._torch import torch_internals

_STEPS_AFTERWARDS = 2  # what a stage has broken shows in the next step, or in the update after it


class Rehearser(Probe):
    def __init__(self, stage: Stage, request: Request, plan: record.Rehearsal) -> None:
        super().__init__(stage)
        assert request.aside
        self._request, self._aside, self._plan = request, request.aside, plan
        self._state = Path(plan.folder, f"state{stage.output.rank}.pt")
        self._loop: LoopState | None = None  # of the training step under way
        self._has_used_state = False
        self._steps_left = _STEPS_AFTERWARDS

    def step(self, loop: LoopState) -> NextCall:
        rehearsal.begin_step(loop.entry.name, loop.entry.framework)
        self._loop = loop if loop.entry.name == "train" else None
        if self._loop and loop.steps:
            if loop.fresh:
                rehearsal.begin(record.Stage.EPOCH_END)
            is_ready = rehearsal.model is not None and (training.optimizers or not training.has_optimizer)
            if is_ready and not self._has_used_state:
                self._use_state()
        return NextCall(loop.steps + 1)

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        loop, self._loop = self._loop, None
        if not (loop and whole):
            return
        rehearsal.pass_what_has_begun()
        if self._has_used_state and (rehearsal.has_passed_all or not self._plan.hurries):
            self._steps_left -= 1
        # Ranks would not agree on the end, as only the first may save.
        if not self._steps_left and self.stage.output.ranks.world_size == 1:
            stop_script(self.stage, self._request)

    def _use_state(self) -> None:
        """As a step begins. One may end inside an evaluation, with its inference mode and its averaged weights."""
        self._has_used_state = rehearsal.is_own_work = True
        try:
            self._save_or_load(torch_internals.uncompiled(rehearsal.model), training.optimizers)
        except Exception as error:
            note_error(self._request, error)
            stop_script(self.stage, self._request)
        rehearsal.is_own_work = False

    def _save_or_load(self, model: torch.nn.Module, optimizers: list[Any]) -> None:
        weights, states = model.state_dict(), [each.state_dict() for each in optimizers]
        rehearsal.begin(record.Stage.SAVING_STATE)
        if self._plan.uses_safetensors and _safetensors_takes(weights):
            rehearsal.begin(record.Stage.SAFETENSORS)
        if self._plan.saves_state:
            size = sum(each.nbytes for each in torch_internals.tree_leaves([weights, states]) if torch.is_tensor(each))
            if self._aside.has_room_for(size):
                torch.save((weights, states), self._state)
        elif self._state.exists() and not rehearsal.has_passed(record.Stage.RESUMING):
            weights, states = torch.load(self._state, map_location="cpu", weights_only=False)
            model.load_state_dict(weights)
            for optimizer, state in zip(optimizers, states, strict=False) if self._plan.loads_optimizers else ():
                optimizer.load_state_dict(state)
            rehearsal.begin(record.Stage.LOADING_STATE)


def _safetensors_takes(weights: dict[str, Any]) -> bool:
    """It raises for a tensor that isn't contiguous."""
    return all(each.is_contiguous() for each in weights.values() if torch.is_tensor(each))
