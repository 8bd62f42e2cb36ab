"""Tracks, when there is no GPU, which tensors and `torch.device` objects would be on one."""

import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from lit_stallwatch._record.device import tensors_in
from lit_stallwatch._record.source_lines import source_line
from lit_stallwatch._torch import torch_internals

_STORAGES_BETWEEN_PRUNINGS = 4096
_NAMES_THE_HOST = re.compile(r"(?i)\bcpu|cpu\b|\bhost")


class Placement:
    """The tensors that count as being on the device. Storages are marked, so views and in-place results count too."""

    def __init__(self, *, all_parameters: bool) -> None:
        # What `tensor.device` returns for each of the two places. Both equal any CPU device, so identity tells them
        # apart.
        self.device, self.host = torch.device("cpu"), torch.device("cpu")
        self.devices = [self.device]
        self._all_parameters = all_parameters
        self._storages: dict[int, StorageWeakRef] = {}
        # Results of `.cpu()`, which share a marked storage but count as on the host.
        self._host_views = WeakIdKeyDictionary()
        # Batches that the loop has yet to move. They count as on the device, as a script for a CPU may never move them.
        self.unmoved = WeakIdKeyDictionary()
        self._prune_at = _STORAGES_BETWEEN_PRUNINGS

    def adopt(self, owners: Iterable[Any]) -> None:
        """Marks the tensors of modules, optimizers and containers as being on the device."""
        for owner in owners:
            if isinstance(owner, torch.nn.Module):
                tensors = [*owner.parameters(), *owner.buffers()]
                tensors += [parameter.grad for parameter in owner.parameters() if parameter.grad is not None]
            elif isinstance(owner, torch.optim.Optimizer):
                # An optimizer's step counters stay on the host.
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
            self._prune_at = 2 * len(self._storages) + _STORAGES_BETWEEN_PRUNINGS

    def keep_on_host(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if torch_internals.storage_key(tensor) in self._storages:
                self._host_views[tensor] = True

    def moved_to_host(self, tensor: torch.Tensor) -> bool:
        return tensor in self._host_views

    def holds(self, value: Any) -> bool:
        """Whether the value is a tensor that counts as being on the device."""
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            return False
        if self._all_parameters and isinstance(value, torch.nn.Parameter):
            self.put([value])
        return torch_internals.storage_key(value) in self._storages and value not in self._host_views

    def means_device(self, target: Any, caller: FrameType) -> bool | None:
        """Whether the target of a `.to()` or a `device=` stands for the device.

        None if it names no place, as a dtype.
        """
        if isinstance(target, torch.Tensor):
            return self.holds(target)
        if not isinstance(target, str | torch.device):
            return None
        if target is self.host or any(target is device for device in self.devices):
            return target is not self.host
        # With no GPU, `device = "cuda" if ... else "cpu"` is the CPU too. Only the source line tells it from
        # `.to("cpu")`.
        line = source_line(caller.f_code.co_filename, caller.f_lineno)
        return bool(line) and not _NAMES_THE_HOST.search(line) and torch.device(target).type == "cpu"
