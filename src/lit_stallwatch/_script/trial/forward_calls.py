"""A script may say `model.forward(x)`, which passes by all that stands in for a module's calls.

Its layers then look like so many models. A patch makes it `model(x)`, and a live trial does the same from outside.
"""

import inspect
import os
import sys
import traceback
from types import FrameType
from typing import Any

import torch

from lit_stallwatch._source.variant import is_editable
from lit_stallwatch._torch.patches import Patches


def model_behind(module: torch.nn.Module) -> tuple[torch.nn.Module, FrameType | None]:
    """Of an outermost module that is being called. If it is another, with the frame that has called its `forward`."""
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        if frame.f_code.co_name == "forward" and (caller := frame.f_back) and "forward" in caller.f_code.co_names:
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module) and is_editable(os.path.realpath(caller.f_code.co_filename)):
                if frame.f_code is getattr(type(owner).forward, "__code__", None) and _is_better_called(owner):
                    return owner, caller
    return module, None


def call_in_place_of_forward(model: torch.nn.Module, undo: Patches) -> None:
    forward = model.forward

    def either(*args: Any, **kwargs: Any) -> Any:
        is_torchs_call = sys._getframe(1).f_globals is vars(torch.nn.modules.module)
        return (forward if is_torchs_call else model)(*args, **kwargs)

    undo.shadow(model, "forward", either)


def _is_better_called(model: torch.nn.Module) -> bool:
    """One that only hands on to a network of its own needs no edit."""
    kinds = (each for each in type(model).__mro__ if each is not torch.nn.Module)
    has_own_call = any(inspect.isfunction(vars(each).get("__call__")) for each in kinds)
    layers = [each for each in model.children() if next(each.parameters(recurse=False), None) is not None]
    return len(layers) > 1 and not has_own_call
