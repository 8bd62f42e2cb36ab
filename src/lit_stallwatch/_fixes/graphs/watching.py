"""Watches real, eager calls of a module for what a graph would leave out. So no call is made twice, or for nothing."""

import random
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np
import torch

from lit_stallwatch._fixes.graphs.call import Call
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.blocking_ops import blocking_operation

# Their globals and classes are not what a script changes as it trains.
FIXED_PACKAGES = frozenset({"torch", "numpy", "lit_stallwatch", *sys.stdlib_module_names}) - {"__main__"}
# The C functions of these give what their arguments decide. Any other may read the clock, a file or a hidden state.
_PURE = (
    "builtins", "torch", "numpy", "math", "cmath", "collections", "_collections", "_operator", "_functools",
    "itertools", "re", "_sre", "_abc", "_typing", "sys", "_thread", "_warnings", "_weakref", "_contextvars",
)  # fmt: skip
_COMPUTE_A_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter"}
_READ_ALL_FIELDS = ("dataclasses", "copy")


class PythonReads:
    """The names that the Python code of one call can read or write."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()
        self.computes_names = False  # so any attribute may be read
        self.globals: dict[int, dict[str, Any]] = {}  # by id
        self.global_names: dict[int, set[str]] = defaultdict(set)  # likewise
        self.owners: dict[int, Callable[[], Any]] = {}  # of the methods that ran, however the call got hold of them
        self.obstacle: str | None = None

    def follow(self, call: Call) -> Any:
        before = _random_states()
        sys.setprofile(self._on_event)
        try:
            outputs = call.run()
        finally:
            sys.setprofile(None)
        if _random_states() != before:
            self.obstacle = "draws random numbers on the host"
        return outputs

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if event == "c_call" and package != "lit_stallwatch":
            if _package_of(function) not in _PURE or function is print or "synchronize" in function.__name__:
                self.obstacle = f"calls {function.__name__}()"
        elif event == "call" and package != "lit_stallwatch":
            self._note_code(frame, package)

    def _note_code(self, frame: FrameType, package: str) -> None:
        code = frame.f_code
        self.attributes.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        if package not in FIXED_PACKAGES or package in _READ_ALL_FIELDS:
            self.computes_names |= not _COMPUTE_A_NAME.isdisjoint(code.co_names)
        if package not in FIXED_PACKAGES:
            self.globals[id(frame.f_globals)] = frame.f_globals
            self.global_names[id(frame.f_globals)].update(code.co_names)
        if package != "torch" and code.co_argcount and code.co_varnames[0] == "self":
            with suppress(TypeError, KeyError):  # it can have no weak reference
                owner = frame.f_locals["self"]
                is_new = code.co_name == "__init__"  # made by this very call, as its outputs are
                self.owners.setdefault(id(owner), (lambda: None) if is_new else weakref.ref(owner))


class Operators(torch_internals.TorchDispatchMode):
    """Notes the memory that operators write to, and the first that can't be captured, before which it `raises`."""

    def __init__(self, device: torch.device, raises: type[Exception] | None = None) -> None:
        super().__init__()
        self._device, self._raises = device, raises
        self.obstacle = ""
        self.written: set[int | None] = set()  # by `storage_key`

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.written.update(map(torch_internals.storage_key, torch_internals.written_by(op, args, kwargs or {})))
        self.obstacle = self.obstacle or self._obstacle_in(op, args, kwargs or {})
        if self.obstacle and self._raises:
            raise self._raises(self.obstacle)
        return op(*args, **kwargs or {})

    def _obstacle_in(self, op: Any, args: Any, kwargs: dict[str, Any]) -> str:
        if "c10d" in op.namespace:
            return "talks to other ranks"
        tensors = [each for each in torch_internals.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        name, target = op.overloadpacket.__name__, kwargs.get("device")
        devices = {each.device.type for each in tensors if each.dim() or name in ("copy_", "_to_copy")}
        # `lift_fresh` is all that shows of `torch.tensor(data, device=...)`.
        is_upload = name == "lift_fresh" and tensors[0].is_cuda
        if is_upload or (name in ("copy_", "_to_copy") and len(devices | ({target.type} if target else set())) > 1):
            return "copies between the host and the GPU"
        if any(map(self._is_on_device, tensors)) and (
            waits := blocking_operation(op, args, kwargs, self._is_on_device)
        ):
            return f"waits for the GPU, in {waits}"
        return ""

    def _is_on_device(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.device == self._device


def _package_of(c_function: Any) -> str:
    """For a method, that of the class which defines it, such as `dict` for a config that is one."""
    if c_function.__module__:
        return str(c_function.__module__).partition(".")[0]
    owner = c_function.__self__
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    defining = next((kind for kind in reversed(kinds) if c_function.__name__ in vars(kind)), object)
    return str(defining.__module__).partition(".")[0]


def _random_states() -> tuple[Any, ...]:
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2:], torch.get_rng_state().numpy().tobytes()
