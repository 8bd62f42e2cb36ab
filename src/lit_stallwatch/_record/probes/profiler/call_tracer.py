"""Traces one untimed step call by call, to find the lines that no warning gives.

Those are the copies from or to pageable memory, and the forward operations whose backward pass syncs. It also notes the
tensors that are read or moved, as an edit depends on their dtype and place, the modes that the step runs in,
and what its modules are called with.
"""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace

from lit_stallwatch._model.journal import Copy, TracedCalls
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.device import operand_of
from lit_stallwatch._record.probes.profiler.module_calls import ModuleCalls
from lit_stallwatch._record.probes.profiler.operation_lines import OperationLines
from lit_stallwatch._record.probes.profiler.users_calls import UsersCalls
from lit_stallwatch._record.profile_hook import ProfileHook
from lit_stallwatch._torch import torch_internals

_MAX_EVENTS = 2_000_000  # a step that compiles makes far more, and is not worth slowing down


class CallTracer(ProfileHook):
    def __init__(self, sites: CallSites, part: Callable[[], Part], device: torch.device) -> None:
        super().__init__(self._follow)
        self._sites, self._part, self._on_gpu = sites, part, device.type == "cuda"
        self._lines = lines = OperationLines(sites)
        self._users_calls, self.module_calls = UsersCalls(sites), ModuleCalls(sites, device, lambda: lines.calls)
        self._began_at = sites.number_lines(sys._getframe())
        self._anomaly_mode = self._autocast = False
        self._training: bool | None = None
        self._copies: dict[Copy, None] = {}
        # For each run of autograd nodes: its first and end sequence numbers within the step, its call site, and its
        # module.
        self._nodes: list[tuple[int, int, int, str]] = []
        self._calls: Counter[str] = Counter()
        self._backward_calls: list[int] = []
        self._modules = [""]
        self._events = 0
        self._first = self._sequence = torch_internals.sequence_number()
        self.start()

    def finish(self) -> TracedCalls:
        self.stop()
        copies = [replace(copy, location=self._sites.with_all_operands(copy.location)) for copy in self._copies]
        for copy in copies:
            self._sites.keep_source(copy.location)
        lines = self._lines
        return TracedCalls(
            list(dict.fromkeys(copies)),
            self._nodes,
            dict(self._calls),
            dict(lines.functions),
            lines.operators,
            lines.subscripts,
            lines.kept,
            self._anomaly_mode,
            self._autocast,
            self._training,
            backward_calls=self._backward_calls,
            order=dict(lines.order),
            passes=self._users_calls.passes,
            began_at=self._began_at,
            model_calls=dict(self.module_calls.outermost),
            checkpoints=dict(self._users_calls.checkpoints),
            piling_hooks=list(self._users_calls.piling_hooks.values()),
        )

    def _follow(self, frame: FrameType, event: str, called: Any) -> None:
        self._events += 1
        if self._events > _MAX_EVENTS:
            self.stop()
        sequence = torch_internals.sequence_number()
        # Autocast makes a node for each weight's cast even under `no_grad`. A custom function is called with it too.
        if sequence != self._sequence and (torch.is_grad_enabled() or event == "call"):
            # An operator such as `x[i]` makes no hook event, so the line is certain only when a torch call returns.
            location = self._sites.find(frame) if event == "c_return" and _is_torch(called) else -1
            self._nodes.append((self._sequence - self._first, sequence - self._first, location, self._modules[-1]))
            if location < 0:
                self._lines.note_nodes(frame, event, range(self._sequence - self._first, sequence - self._first))
        self._sequence = sequence
        self._lines.note_event(frame, event)
        self._users_calls.follow(frame, event)
        self.module_calls.follow(frame, event, called)
        if event == "c_call" and _is_torch(called):
            self._calls[self._modules[-1]] += 1
            if not torch_internals.in_backward() and self._part() != Part.OPTIMIZER:  # no operator there gets a line
                self._lines.note_call(frame, called.__name__, self._modules[-1])
            self._anomaly_mode |= torch.is_anomaly_enabled()
            self._autocast |= torch.is_autocast_enabled()
            if self._on_gpu:
                self._note_copy(frame, called)
        elif event == "c_call" and called.__name__ == "append" and type(called.__self__) is list:
            self._lines.note_append(frame, called.__self__)
        elif event == "call" and frame.f_code.co_name == torch_internals.RUNS_BACKWARD:
            self._backward_calls.append(self._sites.find(frame))
        elif frame.f_code is torch_internals.MODULE_CALL:
            if event == "call":
                module = frame.f_locals["self"]
                self._modules.append(type(module).__name__)
                # A loss is a module too, which nobody puts in evaluation mode.
                if torch_internals.has_members(module):
                    self._training = bool(self._training or vars(module).get("training"))
            elif event == "return" and len(self._modules) > 1:
                self._modules.pop()

    def _note_copy(self, frame: FrameType, called: Any) -> None:
        """Notes the tensor of a call that reads or moves one, and the copy if it may involve pageable memory."""
        tensor = called.__self__
        if called.__name__ not in ("to", "cuda", "copy_", "item", "cpu") or not isinstance(tensor, torch.Tensor):
            return
        if torch.compiler.is_compiling() or torch_internals.has_own_dispatch(tensor):
            return
        with torch_internals.no_torch_function():
            self._sites.note_operand(frame, operand := operand_of(tensor))
            if operand.sparse or called.__name__ in ("item", "cpu"):
                return
            if called.__name__ == "copy_" if tensor.is_cuda else tensor.is_cpu and not operand.pinned:
                upload = called.__name__ != "copy_" or tensor.is_cuda
                self._copies[Copy(self._sites.find(frame), int(self._part()), tensor.nbytes, upload)] = None


def _is_torch(called: Any) -> bool:
    module = getattr(called, "__module__", None)
    return module in ("torch", "torch._C._nn", "torch._C._linalg") or isinstance(called.__self__, torch.Tensor)
