"""`Watcher`, for plain PyTorch and Fabric loops."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from typing_extensions import Unpack

from lit_stallwatch._adapters.adapter import Adapter, takes_options
from lit_stallwatch._config import LOG_EVERY, OptionArguments, require
from lit_stallwatch._model.steps import PART_KEYS, Part
from lit_stallwatch._record.batches import Batch, stand_in_for
from lit_stallwatch._record.plain_loop import PlainLoop

_LOOPS = ("train", "validate", "test", "predict")


class Watcher(Adapter):
    """Finds the lines that stall a loop of your own, and what fixing each would save.

        with Watcher(dirpath="runs/a") as watch:
            for batch in watch.steps(loader):
                ...

    The options are those of `StallWatch`, and `dirpath` is `stallwatch/` by default. Two are its own:
    `log_every_n_steps`, the steps that each TensorBoard point averages, and `device`, for where the device
    that holds the job's tensors is not the one to time.
    """

    __module__ = "lit_stallwatch"  # the path under which it is pickled
    _NOT_COPIED = ("_run",)

    @takes_options
    def __init__(
        self,
        *,
        log_every_n_steps: int = LOG_EVERY,
        device: torch.device | str | None = None,
        **options: Unpack[OptionArguments],
    ) -> None:
        every = log_every_n_steps
        require("log_every_n_steps", every, type(every) is int and every > 0, "a whole number, 1 or more")
        require("device", device, device is None or _is_device(device), 'a device, such as "cuda:1", or None')
        self._every, self._device = every, device
        super().__init__(**options)

    def _reset(self) -> None:
        super()._reset()
        self._run = PlainLoop(self._session, self._every, self._device)

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run.finish(error)

    def steps(self, loader: Iterable[Batch], loop: str = "train") -> Iterable[Batch]:
        """`loader`, with each batch timed as a step of `loop`: "train", "validate", "test" or "predict"."""
        _check_loop(loop)
        require("loader", loader, hasattr(loader, "__iter__") or hasattr(loader, "__getitem__"), "an iterable")
        return stand_in_for(loader, loop, self._current_run)

    def step(self, loop: str = "train") -> None:
        """Begins a step of `loop`, where there is nothing to iterate over. It lasts until the next one begins."""
        if not torch.compiler.is_compiling():
            _check_loop(loop)
            self._current_run().mark_step(loop)

    def part(self, name: str) -> AbstractContextManager[Any]:
        """Marks a part of the step, such as "logging". Any other name is timed under "callbacks", by that name."""
        if torch.compiler.is_compiling():
            return nullcontext()
        require("name", name, isinstance(name, str) and name != "", "the name of a part")
        if threading.current_thread() is not self._run.thread:
            return nullcontext()
        known = name in PART_KEYS
        return self._driver.region(Part[name.upper()] if known else Part.CALLBACKS, None if known else name)

    def _current_run(self) -> PlainLoop:
        if self._run.is_over:
            self._reset()
        return self._run


def _check_loop(name: str) -> None:
    if name not in _LOOPS:
        require("loop", name, False, "one of " + ", ".join(map(repr, _LOOPS)))


def _is_device(value: Any) -> bool:
    try:
        torch.device(value)
    except (RuntimeError, TypeError):
        return False
    return True
