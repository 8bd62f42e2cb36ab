"""Finds which transform of a pipeline a stack is in, and the size of the image that it was given.

A pipeline is an object that is being called and has a list named `transforms`, as in torchvision, Albumentations and
MONAI, or a `torch.nn.Sequential`. None of the user's code is run to find that out.
"""

from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from lit_stallwatch._model.samples import Transform

_CALLS = ("__call__", "forward")
_MAX_CHANNELS = 4  # red, green, blue and alpha


class PipelineReader:
    def __init__(self) -> None:
        self._not_pipelines: set[tuple[str, int]] = set()  # functions, by file and line

    def running(self, frames: list[FrameType]) -> tuple[Transform | None, tuple[int, int] | None]:
        """Of the innermost pipeline. `frames` are innermost first."""
        for depth, frame in enumerate(frames):
            code = frame.f_code
            # Reading the variables of a frame that a debugger is tracing could undo a change that it has made.
            if (
                code.co_name not in _CALLS
                or frame.f_trace
                or (code.co_filename, code.co_firstlineno) in self._not_pipelines
            ):
                continue
            if not (steps := _steps_of(next(iter(_arguments(frame)), None))):
                self._not_pipelines.add((code.co_filename, code.co_firstlineno))
                continue
            for inner in reversed(frames[:depth]):
                given = [] if inner.f_trace else _arguments(inner)
                for position, step in enumerate(steps):
                    if (given and given[0] is step) or (type(step) is FunctionType and step.__code__ is inner.f_code):
                        size = next(filter(None, map(_image_size, given)), None)
                        return Transform(_name(step), tuple(map(_name, steps)), position), size
        return None, None


def _arguments(frame: FrameType) -> list[Any]:
    """The first two, with `*args` unpacked."""
    values = frame.f_locals
    found = [values.get(name) for name in frame.f_code.co_varnames[:2]]
    return [each[0] if type(each) is tuple and each else each for each in found]


def _steps_of(owner: object) -> list[Any]:
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return []
    steps = attributes.get("transforms")
    if type(steps) in (list, tuple):
        return list(steps)
    return list(attributes["_modules"].values()) if issubclass(type(owner), torch.nn.Sequential) else []


def _name(step: object) -> str:
    return step.__name__ if type(step) is FunctionType else type(step).__name__


def _image_size(value: Any) -> tuple[int, int] | None:
    kind = type(value)
    if kind.__module__.startswith("PIL."):
        return getattr(value, "size", None)
    if (
        not (kind in (np.ndarray, torch.Tensor) or kind.__module__.startswith("torchvision.tv_tensors"))
        or value.ndim != 3
    ):
        return None
    first, second, third = value.shape
    return (third, second) if first <= _MAX_CHANNELS else (second, first) if third <= _MAX_CHANNELS else None
