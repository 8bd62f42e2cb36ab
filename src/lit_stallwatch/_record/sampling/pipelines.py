"""Finds which transform of a pipeline a stack is in, and the size of the image that it was given.

A pipeline is an object that is being called and has a list named `transforms`, as in torchvision, Albumentations and
MONAI, or a `torch.nn.Sequential`. A dataset's `transform` that is none counts as a pipeline of one. None of the user's
code is run to find that out.

Reading the variables of a frame that another thread is running can crash the interpreter. So the thread that makes a
batch follows its first sample call by call, and the sampler then knows each transform by its code alone.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from lit_stallwatch._model.samples import Transform
from lit_stallwatch._record.profile_hook import ProfileHook

_CALLS = ("__call__", "forward")
_MAX_CHANNELS = 4  # red, green, blue and alpha
# The calls and returns that are followed, before a pipeline is met and inside it. Each takes a microsecond.
_MAX_EVENTS_BEFORE, _MAX_EVENTS_INSIDE = 3_000, 20_000


class Pipelines:
    def __init__(self) -> None:
        self._pipeline_codes: set[CodeType] = set()
        self._transforms: dict[CodeType, Transform] = {}  # by the code of each of its methods
        self._lone_transforms: dict[CodeType, Transform] = {}  # likewise
        self._sizes: dict[Transform, tuple[int, int]] = {}

    def running(self, codes: list[CodeType]) -> tuple[Transform | None, tuple[int, int] | None]:
        """For the code of a stack's frames, innermost first."""
        codes = codes[::-1]
        inside = codes[next((at for at, code in enumerate(codes) if code in self._pipeline_codes), len(codes)) :]
        transform = next(filter(None, map(self._transforms.get, inside)), None)
        transform = transform or next(filter(None, map(self._lone_transforms.get, codes)), None)
        return transform, self._sizes.get(transform) if transform else None

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Wraps a fetch, on the thread that makes it. It does nothing where another hook or a debugger is at work."""
        events_left, pipeline, steps = _MAX_EVENTS_BEFORE, None, {}

        def follow(frame: FrameType, event: str, _: Any) -> None:
            nonlocal events_left, pipeline, steps
            events_left -= 1
            if events_left < 0 or (event == "return" and frame is pipeline):
                hook.stop()
            elif event == "call" and frame.f_code.co_name == "__getitem__":
                self._add_lone(next(iter(_arguments(frame)), None))
            elif event == "call" and (frame.f_code.co_name in _CALLS or id(frame.f_code) in steps):
                given = _arguments(frame)
                if pipeline is None and given and _steps_of(given[0]):
                    events_left, pipeline, steps = _MAX_EVENTS_INSIDE, frame, self._add(frame.f_code, given[0])
                transform = steps.get(id(frame.f_code)) or steps.get(id(given[0]) if given else 0)
                if transform and (size := next(filter(None, map(_image_size, given)), None)):
                    self._sizes.setdefault(transform, size)

        hook = ProfileHook(follow)
        if not sys.gettrace():
            hook.start()
        try:
            yield
        finally:
            hook.stop()
            pipeline = None

    def _add_lone(self, dataset: object) -> None:
        step = _attributes(dataset).get("transform")
        if step is not None and not _steps_of(step):
            transform = Transform(_name(step), (_name(step),), 0)
            self._lone_transforms.update(dict.fromkeys(_codes_of(step), transform))

    def _add(self, code: CodeType, pipeline: object) -> dict[int, Transform]:
        """Returns its transforms, by the id of each object, or of a plain function's code."""
        steps = list(_leaves(pipeline))
        names, owners = tuple(map(_name, steps)), defaultdict(set)
        transforms = [Transform(name, names, names.index(name)) for name in names]
        for step, transform in zip(steps, transforms, strict=True):
            for method in _codes_of(step):
                owners[method].add(transform)
        # A method that several transforms inherit says nothing of which is running.
        self._transforms.update({method: each.pop() for method, each in owners.items() if len(each) == 1})
        self._pipeline_codes.add(code)
        keys = [step.__code__ if type(step) is FunctionType else step for step in steps]
        return dict(zip(map(id, keys), transforms, strict=True))


def _leaves(pipeline: object) -> Iterator[object]:
    for step in _steps_of(pipeline):
        yield from _leaves(step) if _steps_of(step) else [step]


def _codes_of(step: object) -> list[CodeType]:
    if type(step) is FunctionType:
        return [step.__code__]
    classes = [kind for kind in type(step).__mro__ if kind is not torch.nn.Module]
    methods = [
        each.__func__ if type(each) is staticmethod else each for kind in classes for each in vars(kind).values()
    ]
    return [method.__code__ for method in methods if type(method) is FunctionType]


def _arguments(frame: FrameType) -> list[Any]:
    """The first two, with `*args` unpacked."""
    values = frame.f_locals
    found = [values.get(name) for name in frame.f_code.co_varnames[:2]]
    return [each[0] if type(each) is tuple and each else each for each in found]


def _attributes(owner: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}


def _steps_of(owner: Any) -> list[Any]:
    steps: Any = _attributes(owner).get("transforms")
    if type(steps) in (list, tuple) and not issubclass(type(owner), torch.utils.data.Dataset):
        return list(steps)
    return list(torch.nn.Sequential.__iter__(owner)) if issubclass(type(owner), torch.nn.Sequential) else []


def _name(step: object) -> str:
    return step.__name__ if type(step) is FunctionType else type(step).__name__


def _image_size(value: Any) -> tuple[int, int] | None:
    kind = type(value)
    if kind.__module__.startswith("PIL."):
        return getattr(value, "size", None)
    is_array = kind in (np.ndarray, torch.Tensor) or kind.__module__.startswith("torchvision.tv_tensors")
    if not is_array or value.ndim != 3:
        return None
    first, second, third = value.shape
    return (third, second) if first <= _MAX_CHANNELS else (second, first) if third <= _MAX_CHANNELS else None
