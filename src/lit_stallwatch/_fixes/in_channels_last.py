"""`in_channels_last`: that layout, for a job that may resume with a fused optimizer. This file imports torch."""

from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lit_stallwatch._config import require

_Module = TypeVar("_Module", bound=torch.nn.Module)
_laid_out: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # each optimizer's state, which loading replaces


def in_channels_last(module: _Module) -> _Module:
    """As `module.to(memory_format=torch.channels_last)`, and a fused optimizer's state follows.

    A fused kernel goes through a weight and its state side by side, and an older checkpoint has the other layout. So
    the state is laid out like its weight at the first step after it has been loaded.
    """
    require("in_channels_last's argument", module, isinstance(module, torch.nn.Module), "a torch.nn.Module")
    _watch_optimizers()
    _laid_out.clear()
    torch.nn.Module.to(module, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_lay_out_state)


def _lay_out_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _laid_out.get(optimizer) is optimizer.state:
        return
    _laid_out[optimizer] = optimizer.state
    for weight in (each for group in optimizer.param_groups if group.get("fused") for each in group["params"]):
        for name, value in (state := optimizer.state.get(weight, {})).items():
            if torch.is_tensor(value) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
