"""Finds the reads in one step with no GPU.

It only observes, so it can't change a result. Python's profiling hook shows each call of a tensor's method, with the
tensor, but neither operators nor results. So a tensor counts as being on the GPU if it is marked so, or if its line has
used such a tensor or a variable that was set from one. `float(x)` and `if x > 0` call no method, and are not seen.
"""

import dis
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch

from lit_stallwatch._model.journal import Operand
from lit_stallwatch._record.device import operand_of
from lit_stallwatch._record.probes.syncs.placement import Placement
from lit_stallwatch._record.profile_hook import ProfileHook
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.blocking_ops import operation_of

Report = Callable[[FrameType, str, Operand | None], object]
_READS = ("item", "tolist", "numpy", "cpu")
_FINITE_CHECKS = ("isnan", "isinf", "isfinite")  # in a step, these are assumed to check tensors on the device
_GIVE_NO_TENSOR = ("size", "dim", "numel", "stride", "element_size")
_MAKE_ON_THE_HOST = (
    "tensor", "from_numpy", "zeros", "ones", "empty", "full", "arange", "rand", "randn", "randint", "randperm",
)  # fmt: skip
_ACCESS = re.compile(r"(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF|ATTR)")
_MAX_RESULT_ITEMS = 64  # of a returned tuple or dictionary
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)  # looking at a subclass could run its code


class ReadObserver(ProfileHook):
    def __init__(self, report: Report) -> None:
        super().__init__(self._observe)
        self.placement = Placement(all_parameters=True)
        self._report = report
        # For each running function: its latest line, and whether that line's value is on the device.
        self._lines: dict[CodeType, tuple[int, bool]] = {}
        # Each function's variables that were set on such a line.
        self._variables: dict[CodeType, set[str]] = defaultdict(set)
        self._attributes: set[str] = set()  # the attributes, of any object, that were set on such a line

    def _observe(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "c_call":
            self._on_call(frame, value)
        elif event == "return" and frame.f_back:
            self._on_return(frame, frame.f_back, value)

    def _on_call(self, frame: FrameType, function: Any) -> None:
        tensor = function.__self__
        if type(tensor) in _PLAIN_TENSORS:
            with torch_internals.no_torch_function():
                self._on_method(frame, function.__name__, tensor)
        elif getattr(function, "__module__", None) in ("torch", "torch._C._nn"):
            self._note_result(
                frame, function.__name__, function.__name__ not in _MAKE_ON_THE_HOST and self._line_on_device(frame)
            )

    def _on_method(self, frame: FrameType, name: str, tensor: torch.Tensor) -> None:
        placement = self.placement
        if tensor.requires_grad:
            placement.put([tensor])
        # Lightning keeps its own copies of what is logged, and reads them in to_item.
        guessed = self._line_on_device(frame) or frame.f_code.co_name == "to_item"
        on_device = placement.holds(tensor) or (guessed and not placement.moved_to_host(tensor))
        if on_device and name in _READS and tensor.numel():
            self._report(frame, operation_of(name), operand_of(tensor, on_host=False))
        if name == "cpu":
            placement.keep_on_host([tensor])  # with no GPU, `.cpu()` returns the same tensor
        self._note_result(frame, name, on_device and name not in _READS and name not in _GIVE_NO_TENSOR)

    def _note_result(self, frame: FrameType, function: str, on_device: bool) -> None:
        self._set_line(frame, on_device)
        if (function in _FINITE_CHECKS or (on_device and function in ("any", "all"))) and _result_is_a_condition(frame):
            self._report(frame, "aten::is_nonzero", None)

    def _on_return(self, frame: FrameType, caller: FrameType, value: Any) -> None:
        values = value if type(value) is tuple else value.values() if type(value) is dict else [value]
        tensors = [each for each in islice(values, _MAX_RESULT_ITEMS) if type(each) in _PLAIN_TENSORS]
        if tensors:
            with torch_internals.no_torch_function():
                if frame.f_code is torch_internals.MODULE_CALL or self._line_on_device(frame):
                    self.placement.put(tensors)
                known = any(each.requires_grad or self.placement.holds(each) for each in tensors)
            if known:
                self._set_line(caller, True)
        self._lines.pop(frame.f_code, None)

    def _line_on_device(self, frame: FrameType) -> bool:
        """Whether the frame's current line has used a tensor, a variable or an attribute that is on the device."""
        line, on_device = self._lines.get(frame.f_code, (0, False))
        if line == frame.f_lineno:
            return on_device
        names = _names_by_line(frame.f_code)[frame.f_lineno]
        return bool(self._variables[frame.f_code] & names.loaded or self._attributes & names.loaded_attributes)

    def _set_line(self, frame: FrameType, on_device: bool) -> None:
        """Notes whether the current line's value is on the device, and with it the names that the line assigns to."""
        self._lines[frame.f_code] = frame.f_lineno, on_device
        names, change = _names_by_line(frame.f_code)[frame.f_lineno], set.update if on_device else set.difference_update
        change(self._variables[frame.f_code], names.stored)
        change(self._attributes, names.stored_attributes)


@dataclass(slots=True)
class _Names:
    loaded: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    loaded_attributes: set[str] = field(default_factory=set)
    stored_attributes: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def _names_by_line(code: CodeType) -> dict[int | None, _Names]:
    """Returns the names that each line loads and stores.

    They come from the bytecode, as reading a frame's variables would keep their tensors alive.
    """
    starts, line = dict(dis.findlinestarts(code)), None
    found: dict[int | None, _Names] = defaultdict(_Names)
    for instruction in dis.get_instructions(code):
        names = found[line := starts.get(instruction.offset, line)]
        # One instruction may load or store two variables.
        given = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        for (action, kind), name in zip(_ACCESS.findall(instruction.opname), given, strict=False):
            if kind == "ATTR":
                (names.loaded_attributes if action == "LOAD" else names.stored_attributes).add(name)
            else:
                (names.loaded if action == "LOAD" else names.stored).add(name)
    return found


def _result_is_a_condition(frame: FrameType) -> bool:
    """Whether the result of the call that is running goes straight into a condition."""
    later = (each.opname for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    following = next((name for name in later if name != "EXTENDED_ARG"), "")
    return following in ("TO_BOOL", "UNARY_NOT") or "_IF_TRUE" in following or "_IF_FALSE" in following
