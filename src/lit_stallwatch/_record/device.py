"""What the capture needs to know of the device that a job runs on."""

import sys
from typing import Any

import torch
from torch.torch_version import TorchVersion

from lit_stallwatch._model.journal import Loader, Operand
from lit_stallwatch._record.signals import pass_on_signals
from lit_stallwatch._record.torch_internals import tree_leaves


class CudaEvents:
    """Timing events, recorded on the loop's stream and used again once they have been read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: list[Any] = []
        self.follow_stream()

    def follow_stream(self) -> None:
        self._stream = torch.cuda.current_stream(self._device)
        self._capturable = self._stream != torch.cuda.default_stream(self._device)

    def record(self) -> Any:
        if self._capturable and self.capturing():
            return None
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def release(self, events: list[Any]) -> None:
        self._pool += events

    def capturing(self) -> bool:
        """Asking about an event while a CUDA graph is being captured would spoil the graph."""
        return torch.cuda.is_current_stream_capturing()

    def retries(self) -> int:
        return int((_allocator_stats(self._device) or {}).get("num_alloc_retries", 0))


def _allocator_stats(device: torch.device | int) -> dict[str, Any] | None:
    try:
        return torch.cuda.memory.memory_stats_as_nested_dict(device)
    except RuntimeError as error:  # an allocator that the job has plugged in keeps none
        pass_on_signals(error)
        return None


def device_in_use() -> torch.device:
    """Where a job keeps its tensors, found without creating a context on any device."""
    if torch.cuda.is_initialized():
        current = torch.cuda.current_device()
        for index in (current, *range(torch.cuda.device_count())):
            if _allocator_stats(index) is None or torch.cuda.memory_allocated(index):
                return torch.device("cuda", index)
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return torch.device("mps")
    if hasattr(torch, "xpu") and torch.xpu.is_initialized():
        return torch.device("xpu")
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def library_versions() -> dict[str, str]:
    """Of those in use whose advice depends on their version."""
    modules = {"pytorch_lightning": "lightning", "lightning": "lightning", "torchmetrics": "torchmetrics"}
    found = [(name, getattr(sys.modules.get(module), "__version__", None)) for module, name in modules.items()]
    versions: dict[str, str] = {}
    for name, version in found:
        if isinstance(version, str):  # of Lightning's two packages the older counts, as either may be the Trainer's
            versions[name] = min(version, versions.get(name, version), key=TorchVersion)
    return versions


def operand_of(tensor: torch.Tensor, *, on_host: bool | None = None) -> Operand:
    """`on_host` is for where there is no GPU, and the tensor only stands for one."""
    dtype, sparse = str(tensor.dtype).removeprefix("torch."), tensor.layout != torch.strided or tensor.is_nested
    if on_host is not None:
        return Operand(dtype, not tensor.dim(), on_host, None, sparse)
    return Operand(dtype, not tensor.dim(), tensor.is_cpu, tensor.is_cpu and not sparse and tensor.is_pinned(), sparse)


def describe_loader(candidates: list[Any]) -> Loader | None:
    """The settings of the loader with the fewest workers, looking through wrappers such as tqdm's and Fabric's."""
    found = []
    for loader in candidates:
        for _ in range(4):
            if isinstance(loader, torch.utils.data.DataLoader):
                size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
                size = size if isinstance(size, int) else None
                iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
                pinned, persistent = bool(loader.pin_memory), bool(loader.persistent_workers)
                found.append(Loader(loader.num_workers, pinned, persistent, size, iterable))
                break
            inner = (getattr(loader, name, None) for name in ("iterable", "_dataloader", "base_dataloader"))
            loader = next((one for one in inner if one is not None), None)
    return min(found, key=lambda loader: loader.workers, default=None)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except Exception as error:  # a loader with no length may refuse in any way
        pass_on_signals(error)
        return None


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those of a batch, whether it is a container or an object of the user's."""
    found = []
    for leaf in tree_leaves(value):
        inner = [leaf] if isinstance(leaf, torch.Tensor) else tree_leaves(dict(getattr(leaf, "__dict__", {})))
        found += [tensor for tensor in inner if isinstance(tensor, torch.Tensor)]
    return found
