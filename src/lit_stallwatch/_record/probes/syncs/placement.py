"""With no GPU: which tensors, and which `torch.device` objects, stand for the device."""

import linecache
import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.device import tensors_in

_NAMES_THE_HOST = re.compile(r"(?i)\bcpu|cpu\b|\bhost")


class Placement:
    """Marks storages, so that views and in-place results follow by themselves."""

    def __init__(self, *, all_parameters: bool) -> None:
        # What `.device` gives. They are equal to any CPU device, and told apart by identity.
        self.device, self.host = torch.device("cpu"), torch.device("cpu")
        self.devices = [self.device]
        self._all_parameters = all_parameters
        self._storages: dict[int, StorageWeakRef] = {}
        self._host_views = WeakIdKeyDictionary()  # what `.cpu()` gave: the same storage, but not on the device
        # A batch that the loop has yet to move. It counts as on the device, as a script for a CPU may never move it.
        self.unmoved = WeakIdKeyDictionary()
        self._prune_at = 4096

    def adopt(self, owners: Iterable[Any]) -> None:
        for owner in owners:
            if isinstance(owner, torch.nn.Module):
                tensors = [*owner.parameters(), *owner.buffers()]
                tensors += [parameter.grad for parameter in owner.parameters() if parameter.grad is not None]
            elif isinstance(owner, torch.optim.Optimizer):
                # Its step counters stay on the host.
                states = [state for state in owner.state.values() if isinstance(state, dict)]
                tensors = tensors_in([value for state in states for key, value in state.items() if key != "step"])
            else:
                tensors = tensors_in(owner)
            self.put(tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))

    def put(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            key = torch_internals.storage_key(tensor)
            if key is not None and key not in self._storages:
                # The weak reference also keeps the key from being given to another storage.
                self._storages[key] = StorageWeakRef(tensor.untyped_storage())
        if len(self._storages) > self._prune_at:
            self._storages = {key: storage for key, storage in self._storages.items() if not storage.expired()}
            self._prune_at = 2 * len(self._storages) + 4096

    def keep_on_host(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if torch_internals.storage_key(tensor) in self._storages:
                self._host_views[tensor] = True

    def moved_to_host(self, tensor: torch.Tensor) -> bool:
        return tensor in self._host_views

    def holds(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            return False
        if self._all_parameters and isinstance(value, torch.nn.Parameter):
            self.put([value])
        return torch_internals.storage_key(value) in self._storages and value not in self._host_views

    def means_device(self, target: Any, caller: FrameType) -> bool | None:
        """Whether the target of a `.to()` or a `device=` stands for the device. None where it is no place."""
        if isinstance(target, torch.Tensor):
            return self.holds(target)
        if not isinstance(target, str | torch.device):
            return None
        if target is self.host or any(target is device for device in self.devices):
            return target is not self.host
        # Here `device = "cuda" if ... else "cpu"` is the CPU too. Only the source tells it from `.to("cpu")`.
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        return bool(line) and not _NAMES_THE_HOST.search(line) and torch.device(target).type == "cpu"
