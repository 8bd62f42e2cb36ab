"""`find_syncs`: the syncs that a block of code makes, or would make on a GPU."""

import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lit_stallwatch._config import require
from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.syncs.choose import key_of
from lit_stallwatch._fixes.syncs.sites import site_of
from lit_stallwatch._model.journal import Operand
from lit_stallwatch._model.report import Site
from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._model.trace import STAGED_BYTES
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.device import operand_of
from lit_stallwatch._record.probes.syncs import cuda_warnings
from lit_stallwatch._record.probes.syncs.cpu_emulator import SyncEmulator
from lit_stallwatch._record.probes.syncs.placement import Placement
from lit_stallwatch._record.users_sources import users_sources
from lit_stallwatch._report.finding_text import site_lines
from lit_stallwatch._torch import torch_internals, versions
from lit_stallwatch._torch.blocking_ops import operation_of, operation_of_subscript

_SUBSCRIPTS = ("__getitem__", "__setitem__")


class find_syncs:
    """Collects the lines at which the host waits for the GPU.

        with find_syncs(on_device=[model, batch]) as found:
            step(model, batch)
        assert not found.sites, found

    With no GPU it follows the tensors of `on_device`, which may hold tensors, modules, optimizers and
    containers of them. By default those are all parameters, and whatever is moved `.to(device)`.
    """

    def __init__(self, on_device: Iterable[Any] | torch.nn.Module | torch.Tensor | None = None) -> None:
        usable = on_device is None or isinstance(on_device, Iterable | torch.nn.Module)
        require("on_device", on_device, usable and not isinstance(on_device, str), "a list of tensors and modules")
        is_single = isinstance(on_device, torch.nn.Module | torch.Tensor | dict)
        self._owners = None if on_device is None else [on_device] if is_single else list(on_device)  # type: ignore[arg-type]
        self._sites = CallSites()
        self._counts: Counter[int] = Counter()  # by call site
        self._calls: list[tuple[str, Operand | None]] = []  # the torch calls that are running now, innermost last
        self._others: SettingSources | None = None
        self._stack = ExitStack()
        self._emulator: SyncEmulator | None = None

    @property
    def sites(self) -> list[Site]:
        """The lines that synced outside `allow_syncs`, in order. Each has a `file`, `line`, `op`, `text` and `fix`."""
        locations = {number: self._sites.locations[number] for number in self._counts}
        if not locations:
            return []
        self._others = self._others or users_sources(self._sites)
        code = UserCode(self._sites.sources, list(locations.values()), None, versions.library_versions(), self._others)
        lines: dict[object, Sync] = {}
        for number, location in locations.items():
            if not location.allowed:
                sync = lines.setdefault(key_of(location)[:2], Sync(location, location.op, per_step=0, code=code))
                sync.per_step = (sync.per_step or 0) + self._counts[number]
        return [site_of(sync) for sync in lines.values()]

    def __str__(self) -> str:
        return "\n".join(line for site in self.sites for line in site_lines(site)) or "No syncs."

    __repr__ = __str__

    def __enter__(self) -> "find_syncs":
        self._sites.adopt(self._owners or ())
        with ExitStack() as stack:
            if torch.cuda.is_available():
                stack.enter_context(versions.eager())
                stack.enter_context(_CallWatcher(self._calls, self._count))
                stack.callback(cuda_warnings.unlisten, self._count)
                cuda_warnings.listen(self._count)
            else:
                placement = Placement(all_parameters=self._owners is None)
                placement.adopt(self._owners or ())
                self._emulator = SyncEmulator(placement, self._count)
                stack.callback(self._emulator.stop)
                self._emulator.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._stack.close()
        if not error and self._emulator and self._emulator.error:
            raise RuntimeError(
                "find_syncs lost track of some tensors, and may have missed syncs."
            ) from self._emulator.error

    def _count(self, frame: FrameType, op: str | None, operand: Operand | None = None) -> None:
        called, given = self._calls[-1] if self._calls else (None, None)
        self._counts[self._sites.find_sync(frame, op or called, operand or given)] += 1


class _CallWatcher(TorchFunctionMode):
    """Names the operation behind a warning, and finds the `non_blocking` copies that block without one."""

    def __init__(self, calls: list[tuple[str, Operand | None]], count: Any) -> None:
        super().__init__()
        self._calls, self._count = calls, count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_followed = (
            name in ("to", "cuda", "cpu", "item", "__float__") and bool(args) and isinstance(args[0], torch.Tensor)
        )
        is_followed = is_followed and not torch_internals.has_own_dispatch(args[0])
        with torch_internals.no_torch_function():
            op = operation_of_subscript(name, args[1]) if name in _SUBSCRIPTS else operation_of(name)
            self._calls.append((op, operand_of(args[0]) if is_followed else None))
        try:
            result = func(*args, **kwargs)
            if name in ("to", "cuda", "copy_") and (kwargs.get("non_blocking") or any(a is True for a in args[1:])):
                source = args[1] if name == "copy_" and len(args) > 1 else args[0]
                if isinstance(source, torch.Tensor) and _blocks_on_pageable_memory(source, result):
                    self._count(sys._getframe(), None)
            return result
        finally:
            self._calls.pop()


def _blocks_on_pageable_memory(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether a `non_blocking` copy blocks all the same: any copy to pageable memory, or a large one from it."""
    if source.layout != torch.strided:
        return False
    if source.is_cuda:
        return target.is_cpu and not target.is_pinned()
    return target.is_cuda and source.is_cpu and source.nbytes > STAGED_BYTES and not source.is_pinned()
