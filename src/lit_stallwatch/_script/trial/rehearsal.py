"""Hurries a trial through the ends of epochs, validations and checkpoints, and notes which it has passed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial import record, training_end
from lit_stallwatch._script.trial.record import Stage
from lit_stallwatch._torch.patches import patch

_Function = Callable[..., Any]
EPOCH_BATCHES = 6  # enough to load a state after the model has been found, and to go on from it
_PERIOD = 3  # in steps, of all periodic work, so that it comes twice in such an epoch
_ALL_STAGES = {Stage.EPOCH_END, Stage.VALIDATION, Stage.CHECKPOINT}


class _Rehearsal:
    def __init__(self) -> None:
        self.checkpoint: str | None = None  # the latest
        self.is_own_work = False  # what is being saved or loaded now is not the script's
        self.model: Any = None
        self._passed: set[Stage] = set()
        self._begun: set[Stage] = set()  # since the last training step. A stage is passed once training goes on
        self._has_stepped = self._has_loader = self._is_fetching = self._trainer_is_fetching = False

    def start(self, request: Request, *, hurries: bool) -> None:
        self._request = request
        training_end.on_normal_end.append(self._end_training)
        patch("torch:nn.Module.train", self._set_mode)
        patch("torch:optim.Optimizer.load_state_dict", self._load)
        for name in ("torch:save", "safetensors.torch:save_file"):
            patch(name, self._save)
        patch("torch.utils.data:DataLoader.__iter__", self._begin_pass)
        if not hurries:
            return
        patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", self._next)
        for namespace in ("lightning.pytorch", "pytorch_lightning"):
            patch(f"{namespace}:Trainer.__init__", _hurry_lightning)
            patch(f"{namespace}:callbacks.ModelCheckpoint.__init__", _hurry_lightnings_checkpoints)
        patch("transformers.trainer_callback:DefaultFlowCallback.on_step_end", _hurry_transformers)

    @property
    def has_passed_all(self) -> bool:
        return self._passed >= _ALL_STAGES

    def has_passed(self, stage: Stage) -> bool:
        return stage in self._passed

    def begin(self, stage: Stage) -> None:
        self._begun.add(stage)

    def begin_step(self, loop: str, framework: str | None) -> None:
        self._trainer_is_fetching = loop == "train" and bool(framework)
        if loop == "train":
            self._has_stepped = True
        elif self._has_stepped:
            self.begin(Stage.VALIDATION)

    def is_due(self, count: Any, period: Any, remainder: Any) -> Any:
        """Stands for `count % period == remainder`."""
        if self._has_stepped and not self._is_fetching and type(count) is type(period) is int and period > _PERIOD:
            return count % _PERIOD == _PERIOD - 1
        return count % period == remainder

    def _end_training(self) -> None:
        if self._has_loader:
            self.begin(Stage.EPOCH_END)
        self.pass_what_has_begun()

    def pass_what_has_begun(self) -> None:
        """Call it as a training step ends, or the training does."""
        for stage in self._begun - self._passed:
            self._request.mark(record.PASSED, stage.value)
        self._passed |= self._begun

    def _set_mode(self, train: _Function, module: Any, mode: bool = True) -> Any:
        if module is self.model and not mode:
            self.begin(Stage.VALIDATION)
        return train(module, mode)

    def _load(self, load: _Function, optimizer: Any, state_dict: dict[str, Any]) -> Any:
        if state_dict.get("state") and not self.is_own_work:  # Accelerate loads a new optimizer's own, empty state
            self.begin(Stage.RESUMING)
        return load(optimizer, state_dict)

    def _save(self, save: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_stepped and not self.is_own_work:
            self.begin(Stage.CHECKPOINT)
            target = next(iter(args[1:]), kwargs.get("f") or kwargs.get("filename"))
            self.checkpoint = os.path.realpath(target) if isinstance(target, str | Path) else self.checkpoint
        return save(*args, **kwargs)

    def _begin_pass(self, start: _Function, loader: Any) -> Any:
        self._has_loader, iterator = True, self._fetch(start, loader)
        iterator._stallwatch_batches = 0
        return iterator

    def _next(self, fetch: _Function, iterator: Any) -> Any:
        """A Trainer shortens its own epochs. A pass before training may be what builds a vocabulary."""
        iterator._stallwatch_batches = getattr(iterator, "_stallwatch_batches", 0) + 1
        if self._has_stepped and not self._trainer_is_fetching and iterator._stallwatch_batches > EPOCH_BATCHES:
            raise StopIteration
        return self._fetch(fetch, iterator)

    def _fetch(self, fetch: _Function, source: Any) -> Any:
        """A dataset's `index % 10 == 0` is no periodic work. Workers that are forked in here never leave it."""
        was_fetching, self._is_fetching = self._is_fetching, True
        try:
            return fetch(source)
        finally:
            self._is_fetching = was_fetching


def _hurry_lightning(init: _Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    sooner = {"limit_train_batches": EPOCH_BATCHES, "val_check_interval": 1.0, "check_val_every_n_epoch": 1}
    if kwargs.get("limit_val_batches") != 0:
        sooner["limit_val_batches"] = EPOCH_BATCHES
    init(trainer, *args, **kwargs | sooner)


def _hurry_lightnings_checkpoints(init: _Function, callback: Any, *args: Any, **kwargs: Any) -> None:
    seldom = ("every_n_train_steps", "train_time_interval", "every_n_epochs")
    init(callback, *args, **{name: value for name, value in kwargs.items() if not (name in seldom and value)})


def _hurry_transformers(decide: _Function, callback: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    if state.global_step % EPOCH_BATCHES == 0:
        control.should_epoch_stop = control.should_log = True
        control.should_evaluate, control.should_save = args.eval_strategy == "steps", args.save_strategy == "steps"
    return decide(callback, args, state, control, **kwargs)


rehearsal = _Rehearsal()
