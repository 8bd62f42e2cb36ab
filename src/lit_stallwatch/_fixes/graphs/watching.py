"""Watches real, eager calls of a module for what a graph would leave out. So no call is made twice, or for nothing."""

import random
import sys
from collections import defaultdict
from types import FrameType
from typing import Any

import numpy as np
import torch

from lit_stallwatch._fixes.graphs.call import Call
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.blocking_ops import blocking_operation

# Their globals and classes are not what a script changes as it trains.
FIXED_PACKAGES = frozenset({"torch", "numpy", "lit_stallwatch", *sys.stdlib_module_names}) - {"__main__"}
_OF_THE_OUTSIDE = ("time", "posix", "nt", "io", "_io", "_socket", "datetime", "_datetime")  # modules of C functions
_COMPUTE_A_NAME = {"getattr", "vars", "__dict__", "attrgetter"}


class PythonReads:
    """The names that the Python code of one call can read or write."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()
        self.computes_names = False  # so any attribute may be read
        self.globals: dict[int, dict[str, Any]] = {}  # by id
        self.global_names: dict[int, set[str]] = defaultdict(set)  # likewise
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
            owner = function.__module__ or type(function.__self__).__module__
            if owner in _OF_THE_OUTSIDE or function is print or "synchronize" in function.__name__:
                self.obstacle = f"calls {function.__name__}()"
        elif event == "call" and package != "lit_stallwatch":
            code = frame.f_code
            self.attributes.update(code.co_names, (each for each in code.co_consts if type(each) is str))
            if package not in FIXED_PACKAGES:
                self.computes_names |= not _COMPUTE_A_NAME.isdisjoint(code.co_names)
                self.globals[id(frame.f_globals)] = frame.f_globals
                self.global_names[id(frame.f_globals)].update(code.co_names)


class Operators(torch_internals.TorchDispatchMode):
    """Counts operators, and notes the first that can't be captured. Nothing else may be inside it when it `raises`."""

    def __init__(self, device: torch.device, raises: type[Exception] | None = None) -> None:
        super().__init__()
        self._device, self._raises = device, raises
        self.count, self.obstacle = 0, ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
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


def _random_states() -> tuple[Any, ...]:
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2:], torch.get_rng_state().numpy().tobytes()
