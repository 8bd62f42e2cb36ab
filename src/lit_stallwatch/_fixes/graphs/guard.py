"""Holds all the Python values that a call may read to what they were, as a graph has them built in.

It starts from the module and from the globals of the code that ran, and follows each attribute that the code names.
"""

import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import attrgetter, getitem, is_
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from lit_stallwatch._fixes.graphs.call import CONSTANTS, CannotCapture
from lit_stallwatch._fixes.graphs.watching import FIXED_PACKAGES, PythonReads
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.tensors import is_plain

_MAX_VALUES = 50_000  # comparing that many takes some milliseconds
_MAX_HOST_NUMBERS = 4096  # in one array, whose bytes are compared
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_NEVER_READ = ("lit_stallwatch", "logging")


class Guard:
    """It is checked at each call, so it keeps flat lists, which C's own loops go through."""

    def __init__(self, module: torch.nn.Module, reads: PythonReads, device: torch.device) -> None:
        self._reads, self._device = reads, device
        self.tensors: list[torch.Tensor] = []  # on the device. A graph sees what is written into them
        self.obstacle: str | None = None
        self._on_host: list[Any] = []  # arrays
        self._sized: list[Collection[Any]] = []
        self._whole: list[Iterable[Any]] = []  # lists, sets, and views of dictionaries
        self._namespaces: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._holders: list[Any] = []  # cells, and objects with slots
        self._fields: list[str] = []
        self._getters: list[Callable[[], Any]] = []
        try:
            self._walk(module)
        except CannotCapture as reason:
            self.obstacle = str(reason)
        self._values, self._figures = self._read_values(), self._read_figures()
        self._by_name = list(map(getitem, self._namespaces, self._keys))
        self._trained = [each for each in self.tensors if each.requires_grad]

    def holds(self) -> bool:
        try:
            if self._read_figures() != self._figures:
                return False
            values = self._read_values()
        except (KeyError, AttributeError, ValueError):  # something has been deleted
            return False
        return all(map(is_, values, self._values)) or all(map(_is_same, values, self._values))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Puts attributes and globals back for a while, as they were when the call was captured."""
        with ExitStack() as undo:
            for namespace, key, before in zip(self._namespaces, self._keys, self._by_name, strict=True):
                if isinstance(namespace, dict) and namespace.get(key, before) is not before:
                    undo.callback(namespace.__setitem__, key, namespace[key])
                    namespace[key] = before
            for tensor in (each for each in self._trained if not each.requires_grad):
                undo.callback(tensor.requires_grad_, False)
                tensor.requires_grad_()
            yield

    def _read_values(self) -> list[Any]:
        by_name = chain(map(getitem, self._namespaces, self._keys), map(getattr, self._holders, self._fields))
        return [*chain.from_iterable(self._whole), *by_name, *(get() for get in self._getters)]

    def _read_figures(self) -> list[Any]:
        return [
            *map(len, self._sized),
            *map(torch.Tensor.data_ptr, self.tensors),
            *map(torch.Tensor.stride, self.tensors),
            *map(attrgetter("requires_grad", "shape", "dtype"), self.tensors),
            *map(torch_internals.gradient_hooks, self.tensors),
            *(repr(each.tolist()) for each in self._on_host),
        ]

    def _walk(self, module: torch.nn.Module) -> None:
        queue: deque[Any] = deque([module, *(owner() for owner in self._reads.owners.values())])
        for place, namespace in self._reads.globals.items():
            queue += self._guard_names(namespace, names := self._reads.global_names[place])
            imported = (*names, *(f"{namespace.get('__package__')}.{name}" for name in names))  # inside a function
            queue += map(sys.modules.get, imported)
        seen: dict[int, Any] = {}
        while queue:
            if type(value := queue.popleft()) not in CONSTANTS and id(value) not in seen:
                seen[id(value)] = value
                queue += self._guard(value)
            if len(seen) + len(queue) > _MAX_VALUES:
                raise CannotCapture("can read too many Python values")

    def _guard(self, value: Any) -> Iterator[Any]:
        """Yields the values inside it."""
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            self._guard_numbers(value)
            yield from self._guard_names(getattr(value, "__dict__", {}), self._reads.attributes)
        elif issubclass(kind, (torch.jit.ScriptModule, *weakref.ProxyTypes)):
            raise CannotCapture(f"can read a {kind.__name__}, whose state is hidden")
        elif kind in (ContextVar, weakref.ref):
            self._getters.append(partial(value.get, None) if kind is ContextVar else value)
            yield self._getters[-1]()
        elif issubclass(kind, _GENERATORS) or (hasattr(kind, "__next__") and _package_of(kind) != "_io"):
            raise CannotCapture(f"can draw from a {kind.__name__} on the host")
        elif issubclass(kind, type | ModuleType):
            if _package_of(value) not in FIXED_PACKAGES:
                yield from self._guard_names(vars(value), self._reads.attributes)
                yield from value.__bases__ if issubclass(kind, type) else ()
        elif kind is FunctionType:
            yield from (*(value.__defaults__ or ()), *self._guard_names(vars(value), self._reads.attributes))
            yield from (each for cell in value.__closure__ or () for each in self._guard_field(cell, "cell_contents"))
        elif wrapped := _wrapped_by(value):
            yield from wrapped
        elif _package_of(kind) not in _NEVER_READ:
            yield from self._guard_items(value)
            yield from self._guard_attributes(value)

    def _guard_numbers(self, array: Any) -> None:
        if torch.is_tensor(array) and not is_plain(array):
            raise CannotCapture("has a tensor that is sparse, or of a subclass")
        if torch.is_tensor(array) and array.device == self._device:
            self.tensors.append(array)
        elif np.prod(array.shape) > _MAX_HOST_NUMBERS or (torch.is_tensor(array) and not array.is_cpu):
            raise CannotCapture("can read a large array on the host, or one on another device")
        else:
            self._on_host.append(array)

    def _guard_items(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            return list(value)
        if not issubclass(kind, dict | list | set | deque | bytearray):
            return ()
        self._sized.append(value)
        views: list[Any] = [dict.keys(value), dict.values(value)] if issubclass(kind, dict) else [value]
        self._whole += views if value else ()
        return list(views[-1])

    def _guard_attributes(self, owner: Any) -> Iterator[Any]:
        kind = type(owner)
        if issubclass(kind, torch.nn.Module) and torch_internals.has_hooks(owner):
            raise CannotCapture(f"has a hook, on a {kind.__name__}")
        with suppress(AttributeError):
            namespace = vars(owner) if issubclass(kind, threading.local) else object.__getattribute__(owner, "__dict__")
            self._sized.append(namespace)
            yield from self._guard_names(namespace, self._reads.attributes)
            if self._reads.computes_names:
                # Any attribute may be read, so all are compared. Following all would lead to a Trainer and its data.
                self._guard_names(namespace, others := namespace.keys() - self._reads.attributes)
                if issubclass(kind, torch.nn.Module):
                    yield from (namespace[key] for key in others if not key.startswith("_"))
        for base in (each for each in kind.__mro__ if "__slots__" in vars(each)):
            for name in (name for name, member in vars(base).items() if type(member) is MemberDescriptorType):
                yield from self._guard_field(owner, name)
        yield kind

    def _guard_names(self, namespace: Mapping[str, Any], names: Collection[str]) -> list[Any]:
        keys = [
            key for key in list(namespace) if key in names and key not in ("__builtins__", "__loader__", "__spec__")
        ]
        self._namespaces += [namespace] * len(keys)
        self._keys += keys
        return [namespace[key] for key in keys]

    def _guard_field(self, holder: Any, name: str) -> Iterator[Any]:
        with suppress(AttributeError, ValueError):  # it has no value yet
            yield getattr(holder, name)
            self._holders.append(holder)
            self._fields.append(name)


def _is_same(value: Any, before: Any) -> bool:
    if value is not before and type(value) is type(before) and isinstance(value, tuple):
        return len(value) == len(before) and all(map(_is_same, value, before))
    is_constant = type(value) in CONSTANTS or isinstance(value, np.generic)
    return value is before or (is_constant and type(value) is type(before) and bool(value == before))


def _package_of(value: type | ModuleType) -> str:
    return str(value.__module__ if isinstance(value, type) else vars(value).get("__name__")).partition(".")[0]


def _wrapped_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
        return [getattr(value, "__func__", None), getattr(value, "__self__", None)]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    return [value.fget] if kind is property else []
