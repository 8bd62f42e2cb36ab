"""Gives each kind of training loop its adapter, as the script imports its libraries."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._script import ending
from lit_stallwatch._script.request import Request
from lit_stallwatch._torch.patches import Original, patch, when_imported

if TYPE_CHECKING:
    from lit_stallwatch._script.steps.hooks import ScriptHooks

_HOW_TO_MARK = "Mark each step with `watch.step()`, inside `with lit_stallwatch.Watcher() as watch:`."


class Adapters:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._hooks: ScriptHooks | None = None  # for a loop that is the script's own
        self._has_trainer = False
        overrides.on_new_session = self._leave_steps_to_trainer
        _watch("torch", self._on_torch)
        for namespace in ("lightning.pytorch", "pytorch_lightning"):
            _watch(namespace, self._on_lightning)
        patch("transformers.trainer:Trainer.__init__", self._make_transformers_trainer)
        patch("transformers.trainer:CallbackHandler.on_train_begin", self._begin_transformers_training)

    def why_no_step(self) -> str:
        if hasattr(sys, "last_value"):
            return "the script failed before its first."
        if not self._hooks:
            return "the script never imported torch."
        if self._has_trainer:
            return "the script made a Trainer or a Watcher, but ran no batch with it."
        return f"{self._hooks.what_was_missing()}. {_HOW_TO_MARK}"

    def _on_torch(self, _: ModuleType) -> None:
        from lit_stallwatch._script.steps.hooks import ScriptHooks

        self._hooks = ScriptHooks(self._request)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._hooks.after_fork)

    def _leave_steps_to_trainer(self) -> None:
        """A callback or a `Watcher` knows the steps better than we can tell them from outside."""
        self._has_trainer = True
        if self._hooks:
            self._hooks.close()

    def _on_lightning(self, namespace: ModuleType) -> None:
        from lit_stallwatch._torch.lightning_internals import add_to_every_trainer

        add_to_every_trainer(namespace, partial(self._callback_to_add, "lightning"))

    def _make_transformers_trainer(self, init: Original, /, *args: Any, **kwargs: Any) -> None:
        self._leave_steps_to_trainer()  # already, or an evaluation before the training would be a run of its own
        init(*args, **kwargs)

    def _begin_transformers_training(self, begin: Original, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if callback := self._callback_to_add("transformers", handler.callbacks):
            handler.add_callback(callback)
        return begin(handler, *args, **kwargs)

    def _callback_to_add(self, framework: str, callbacks: list[Any]) -> Any:
        """None for a Trainer that has ours already."""
        try:
            kind = _callback_class(framework)
            return None if any(isinstance(each, kind) for each in callbacks) else kind(**self._request.options)
        except Exception as error:
            ending.cannot_watch("The Trainer", error)
            ending.after_failure(self._request)
            return None


def _callback_class(framework: str) -> type:
    """Each is imported only with its own library."""
    if framework == "lightning":
        from lit_stallwatch._adapters.lightning import StallWatch

        return StallWatch
    from lit_stallwatch._adapters.transformers import HFStallWatch

    return HFStallWatch


def _watch(library: str, add_adapter: Callable[[ModuleType], None]) -> None:
    """A version of the library that we don't know must not fail the script's import."""

    def attempt(module: ModuleType) -> None:
        try:
            add_adapter(module)
        except Exception as error:
            ending.cannot_watch(library, error)

    when_imported(library, attempt)
