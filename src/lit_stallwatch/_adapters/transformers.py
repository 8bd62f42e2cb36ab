"""The callback for the Hugging Face `Trainer`.

Its hooks give neither the Trainer nor the start of a fetch, so the Trainer is taken from the call stack and the
methods that are the parts of its step are shadowed. tests/adapters/test_transformers.py notices when they change.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lit_stallwatch._adapters.adapter import Adapter
from lit_stallwatch._config import LOG_EVERY, switched_off
from lit_stallwatch._model.journal import TrainerFacts
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.device import describe_loader, length_of
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.schedule import LoopPlan
from lit_stallwatch._torch.versions import epoch_method

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("HFStallWatch needs transformers: install lit-stallwatch's `transformers` extra.") from error

_PARTS = {
    "training_step": Part.FORWARD,
    "prediction_step": Part.FORWARD,
    "_prepare_inputs": Part.TRANSFER,
    "log": Part.LOGGING,
    "_save_checkpoint": Part.CHECKPOINT,
}


class HFStallWatch(Adapter, TrainerCallback):
    """`StallWatch` for `transformers.Trainer`, with the same options. A step is one optimizer step.

    `dirpath` is `stallwatch/` in the trainer's `output_dir` by default.
    """

    __module__ = "lit_stallwatch"  # the path under which it is pickled
    _NOT_COPIED = ("_loop", "_trainer")

    def _reset(self) -> None:
        super()._reset()
        self._loop: LoopState | None = None
        self._trainer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.stop(hurried=True)
        self._reset()
        if not switched_off():
            self._session.safely(self._attach, args)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._session.safely(self._begin_training)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._driver.switch(Part.OPTIMIZER)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._driver.switch(Part.OTHER)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._loop and self._loop.entry.name == "validate":
            self._driver.step(self._loop)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._driver.gap()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._session.stop()
        self._trainer = self._loop = None

    def _attach(self, args: Any) -> None:
        session, frames = self._session, (info.frame for info in inspect.stack(0))
        owners = (frame.f_locals.get("self") for frame in frames)
        trainer = self._trainer = next(owner for owner in owners if isinstance(owner, Trainer))
        every = int(trainer.state.logging_steps or LOG_EVERY)
        session.start(f"{args.output_dir}/stallwatch", args.device, every)
        session.sites.adopt([trainer, trainer.model])
        session.sites.mark_start()
        for name, part in _PARTS.items():
            self._wrap(trainer, name, self._driver.region(part))
        self._wrap(trainer.accelerator, "backward", self._driver.region(Part.BACKWARD))
        for callback in trainer.callback_handler.callbacks:
            for hook in ("on_step_begin", "on_step_end", "on_substep_end", "on_log"):
                if callback is not self and getattr(type(callback), hook) is not getattr(TrainerCallback, hook):
                    part = Part.LOGGING if hook == "on_log" else Part.CALLBACKS
                    self._wrap_hook(callback, hook, self._driver.region(part, type(callback).__name__))
        if epoch := epoch_method(trainer):
            self._wrap(trainer, epoch, nullcontext())
        for name, around in (("get_batch_samples", self._fetch), ("evaluation_loop", self._evaluate)):
            session.patches.shadow(trainer, name, functools.partial(around, getattr(trainer, name)))

    def _wrap(self, owner: Any, name: str, region: AbstractContextManager[Any]) -> None:
        self._session.patches.shadow(owner, name, self._timed(getattr(owner, name), name, region))

    def _wrap_hook(self, callback: Any, name: str, region: AbstractContextManager[Any]) -> None:
        """Times a hook on its class, as a callback may save its own `__dict__` with each checkpoint."""
        hook = inspect.getattr_static(type(callback), name)
        timed = self._timed(hook.__get__(callback, type(callback)), name, region)

        def for_any_instance(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (timed if instance is callback else hook.__get__(instance, type(instance)))(*args, **kwargs)

        self._session.patches.set(type(callback), name, for_any_instance)

    def _timed(self, method: Callable[..., Any], name: str, region: AbstractContextManager[Any]) -> Callable[..., Any]:
        session = self._session
        outermost = epoch_method(self._trainer) or name

        def timed(*args: Any, **kwargs: Any) -> Any:
            try:
                if name == "prediction_step":
                    self._driver.switch(Part.OTHER)
                with region:
                    return method(*args, **kwargs)
            except BaseException as error:  # the Trainer has no hook for this
                if name == outermost:
                    session.stop(error, whole=False)
                raise

        return timed

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        driver, trainer = self._driver, self._trainer
        put_off = driver.begin_fetch(self._loop, trainer.state.global_step)
        fetched = fetch(*args, **kwargs)
        driver.end_fetch(self._loop, Part.OTHER if fetched[0] else None, trainer.state.global_step, put_off=put_off)
        if fetched[0] and driver.wants_batch:
            driver.batch_ready(fetched[0], lambda: [trainer.model], [trainer.args.device])
        return fetched

    def _evaluate(self, evaluate: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._driver.gap()
        self._session.safely(self._begin, "validate", loader, length_of(loader))
        self._driver.step(self._loop)
        try:
            return evaluate(loader, *args, **kwargs)
        finally:
            self._driver.gap(whole=False)  # the fetch that found no batch
            self._session.safely(self._begin_training, resumed=True)

    def _begin_training(self, *, resumed: bool = False) -> None:
        if self._driver.stage:
            state, loader = self._trainer.state, self._trainer.callback_handler.train_dataloader
            self._begin("train", loader, state.max_steps - state.global_step, resumed=resumed)

    def _begin(self, name: str, loader: Any, left: int | None, *, resumed: bool = False) -> None:
        args = self._trainer.args
        self._loop = self._driver.begin_epoch(
            name,
            lambda done: LoopPlan(end=done + left if left else None),
            resumed=resumed,
            loader=describe_loader([loader]),
            precision="bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else "32-true",
            framework="transformers",
            steps_from="trainer",
            trainer=TrainerFacts(
                accumulates=args.gradient_accumulation_steps > 1,
                may_resume=bool(args.resume_from_checkpoint),
                keeps_outputs=self._trainer.compute_metrics is not None,
                tf32=args.tf32,
            ),
        )
