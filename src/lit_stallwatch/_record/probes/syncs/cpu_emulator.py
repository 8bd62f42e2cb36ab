"""Finds syncs with no GPU, by following the tensors that would be on one and reporting what would block there.

It can't see copies outside the operators, as by `torch.save`; backward formulas that take another path when watched,
as that of `prod` does; or tensors that a Python function of torch's makes for itself, as `unravel_index` does.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lit_stallwatch._record.device import operand_of
from lit_stallwatch._record.probes.syncs.placement import Placement
from lit_stallwatch._record.probes.syncs.read_observer import Report
from lit_stallwatch._record.signals import pass_on_signals
from lit_stallwatch._torch import torch_internals, versions
from lit_stallwatch._torch.blocking_ops import (
    CHECKED_ON_CPU_ONLY,
    READS,
    blocking_in_assignment,
    blocking_operation,
    is_assigned_on_device,
)

_MOVES = ("to", "type_as")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


class SyncEmulator:
    """Reports the operations that would sync on a GPU.

    It may change which kernels run: under its modes, compiled code runs eagerly and torch's fast paths are off.
    """

    def __init__(self, placement: Placement, report: Report) -> None:
        self.placement = placement
        self.error: Exception | None = None
        # The torch function now running, and whether its result is on the device.
        self.call: tuple[str, bool] | None = None
        self._report = report
        self._functions = _FunctionMode(self)
        self._stack = ExitStack()
        self._reported = False

    def start(self) -> None:
        self._stack.enter_context(versions.eager())
        self._stack.enter_context(_OperatorMode(self))
        self._functions.__enter__()
        self._stack.callback(torch_internals.remove_function_mode, self._functions)

    def stop(self) -> None:
        self._stack.close()

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Runs our bookkeeping and stores any error, which would otherwise be raised inside the user's operation."""
        try:
            with torch_internals.no_torch_function():
                return action(*args)
        except Exception as error:
            pass_on_signals(error)
            self.error = self.error or error
            return None

    def begin_call(self, name: str, on_device: bool) -> None:
        self.call, self._reported = (name, on_device), False

    def report(self, op: str, tensor: torch.Tensor | None = None, *, on_host: bool = False) -> None:
        """Reports a sync, but only once for each torch function, apart from a backward pass, which may have many."""
        if not self._reported or not self.call or self.call[0] in ("backward", "grad"):
            self._reported = True
            operand = None if tensor is None else operand_of(tensor, on_host=on_host)
            self._report(sys._getframe(), op, operand)

    def settle(self, op: str | None) -> None:
        """Reports the sync of the torch function now running, if it has one, and none that its operators suggest."""
        if op:
            self.report(op)
        self._reported = True


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch_internals.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _FunctionMode(TorchFunctionMode):
    """Sees what Python calls: reads, moves between places, and tensors made from Python data."""

    def __init__(self, emulator: SyncEmulator) -> None:
        super().__init__()
        self._emulator, self._placement = emulator, emulator.placement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        emulator, kwargs, name = self._emulator, kwargs or {}, getattr(func, "__name__", "")
        places = emulator.guarded(self._before, name, args, kwargs, sys._getframe(1))
        try:
            result = func(*args, **kwargs)
        finally:
            emulator.call = None
        placed = places and emulator.guarded(self._after, name, args, result, *places)
        return placed[0] if placed else result

    def _before(self, name: str, args: Any, kwargs: dict[str, Any], caller: FrameType) -> tuple[bool, bool]:
        """Reports any sync in the call. Returns whether its input is on the device, and whether its result will be."""
        placement, emulator = self._placement, self._emulator
        source = any(map(placement.holds, _tensors((args, kwargs))))
        target = placement.means_device(kwargs.get("device"), caller)
        if name in _MOVES:
            source = placement.holds(args[0])
            target = placement.means_device(args[1], caller) if target is None and len(args) > 1 else target
            source &= not (target and args[0] in placement.unmoved)
        if name == "cpu" or (name == "tensor" and target is None):
            target = False
        if name in ("copy_", "__setitem__"):
            target = placement.holds(args[0])
        result = source if target is None else target
        emulator.begin_call(name, result)

        if name in READS or name == "cpu":
            if placement.holds(args[0]) and args[0].numel():
                emulator.report(READS.get(name, "aten::to"), args[0])
        elif name in _MOVES and source != result:
            waits = not (kwargs.get("non_blocking") or any(argument is True for argument in args[2:]))
            waits &= caller.f_code.co_name != "batch_to"  # Lightning's helper passes non_blocking only on a real GPU
            if waits and args[0].numel():
                emulator.report("aten::to", args[0], on_host=not source)
        elif name == "__setitem__" and is_assigned_on_device(args[0], args[2], placement.holds):
            emulator.settle(blocking_in_assignment(args[1], args[2], placement.holds))
        elif name == "one_hot":
            if source and kwargs.get("num_classes", args[1] if len(args) > 1 else -1) < 0:
                emulator.report("aten::one_hot")
        elif name in _FROM_DATA:
            data = kwargs.get("data", args[-1] if name == "new_tensor" else next(iter(args), None))
            if not isinstance(data, torch.Tensor) and any(map(placement.holds, _tensors(data))):
                emulator.report("aten::item")
            elif placement.holds(data) != result:
                emulator.report("aten::to")
        return source, result

    def _after(self, name: str, args: Any, result: Any, source: bool, on_device: bool) -> tuple[Any]:
        """Notes where the result lives, and returns it in a tuple, to tell a result of None from a failure."""
        placement = self._placement
        if name == "__get__" and isinstance(result, torch.device) and result.type == "cpu":
            return (placement.device if on_device else placement.host,)
        if source != on_device and name in (*_MOVES, *_FROM_DATA, "cpu") and args and result is args[0]:
            # On a GPU the two would be different tensors.
            self._emulator.begin_call("", on_device=False)
            result, self._emulator.call = result.clone(), None
        if on_device:
            placement.put(_tensors(result))
        else:
            placement.keep_on_host(_tensors(result))
        return (result,)


class _OperatorMode(torch_internals.TorchDispatchMode):
    """Sees the operators that the Python calls are made of, including those of the backward pass."""

    def __init__(self, emulator: SyncEmulator) -> None:
        super().__init__()
        self._emulator = emulator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        emulator, kwargs = self._emulator, kwargs or {}
        if parts := torch.is_inference_mode_enabled() and emulator.guarded(torch_internals.as_its_parts, func):
            with self:
                return parts(*args, **kwargs)
        on_device = emulator.guarded(self._before, func, args, kwargs)
        with torch_internals.no_torch_function():
            result = func(*args, **kwargs)
        if on_device:
            emulator.guarded(emulator.placement.put, _tensors(result))
        return result

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Reports the operator if it would sync, and returns whether its result is on the device."""
        emulator, holds = self._emulator, self._emulator.placement.holds
        name, call_on_device = emulator.call or ("", False)
        tensors = _tensors((args, kwargs))
        if not tensors:
            return call_on_device  # a temporary tensor is made where the function's other tensors are
        if not any(map(holds, tensors)):
            return False
        if name not in CHECKED_ON_CPU_ONLY and (op := blocking_operation(func, args, kwargs, holds)):
            emulator.report(op)
        return holds(args[0]) if func is torch.ops.aten.copy_.default else call_on_device or emulator.call is None
