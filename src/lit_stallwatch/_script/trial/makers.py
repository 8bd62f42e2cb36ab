"""Notes where a trial's optimizers and its Trainer's settings are made, whatever factory or subclass makes them."""

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from lit_stallwatch._model.script_layout import Made, MadeAt
from lit_stallwatch._source.variant import is_editable
from lit_stallwatch._torch.patches import patch

_Frames = list[tuple[FrameType, int]]  # each with its line at the time
_TAKE_SETTINGS = {
    "lightning.pytorch.trainer.trainer:Trainer.__init__": "lightning",
    "pytorch_lightning.trainer.trainer:Trainer.__init__": "lightning",
    "transformers.training_args:TrainingArguments.__post_init__": "transformers",
}
_TAKE_A_VARIABLE_OVER = ("accelerate", "lightning", "lightning_fabric")  # as in `optimizer = prepare(optimizer)`


class _Makers:
    def __init__(self) -> None:
        self.trainers: dict[str | None, list[Made]] = {}  # by framework
        self._frames: dict[int, _Frames] = {}  # by the id of an optimizer. A frame that is kept keeps its variables

    def start(self) -> None:
        patch("torch:optim.Optimizer.__init__", self._make_optimizer)
        for name, framework in _TAKE_SETTINGS.items():
            patch(name, partial(self._make_trainer, framework))

    def describe(self, optimizer: Any) -> Made:
        frames = self._frames.get(id(optimizer), [])
        return Made(type(optimizer).__name__, [_at(*each, _names_of(optimizer, each[0])) for each in frames])

    def _make_optimizer(self, init: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._frames[id(optimizer)] = _users_frames()
        init(optimizer, *args, **kwargs)

    def _make_trainer(self, framework: str, init: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
        stack = [_at(*each, []) for each in _users_frames()]
        self.trainers.setdefault(framework, []).append(Made(type(made).__name__, stack))
        init(made, *args, **kwargs)


def _users_frames() -> _Frames:
    return [
        (frame, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not str(frame.f_globals.get("__name__")).startswith("lit_stallwatch.")
        if is_editable(os.path.realpath(frame.f_code.co_filename))
    ]


def _at(frame: FrameType, line: int, names: list[str]) -> MadeAt:
    return MadeAt((os.path.realpath(frame.f_code.co_filename), line), names)


def _names_of(optimizer: Any, frame: FrameType) -> list[str]:
    def is_it(value: Any) -> bool:
        is_wrapper = str(type(value).__module__).partition(".")[0] in _TAKE_A_VARIABLE_OVER
        return value is optimizer or (is_wrapper and getattr(value, "__dict__", {}).get("optimizer") is optimizer)

    variables = dict(frame.f_locals)
    variables |= {f"self.{name}": value for name, value in getattr(variables.get("self"), "__dict__", {}).items()}
    return [name for name, value in variables.items() if is_it(value)]


makers = _Makers()
