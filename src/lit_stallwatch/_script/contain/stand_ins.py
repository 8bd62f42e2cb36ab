"""Replaces a library's function for the rest of a cut run, as soon as the script imports that library."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from wrapt import ObjectProxy, register_post_import_hook

Around = Callable[..., Any]  # is given the original function, and then its arguments


class StandIn(ObjectProxy):  # type: ignore[type-arg]
    """For a module's function or class. A function would not do: stored in a class, it would turn into a method."""

    def __init__(self, name: str, original: Any, around: Around) -> None:
        super().__init__(original)
        self._self_name, self._self_call = name, partial(around, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_call(*args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.__wrapped__)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pkgutil.resolve_name, (self._self_name,)

    def __deepcopy__(self, memo: Any) -> "StandIn":
        return self


def replace(name: str, around: Around) -> None:
    """`name` is as in "os:open" or "h5py:File.__init__". A function that the library doesn't have needs no guard."""
    module_name, _, path = name.partition(":")
    *owners, attribute = path.split(".")

    def on_import(module: ModuleType) -> None:
        owner: Any = module
        for inner in owners:
            owner = getattr(owner, inner, None)
        if owner is None or (original := getattr(owner, attribute, None)) is None:
            return
        if inspect.isclass(owner) and not _is_static(owner, attribute):
            setattr(owner, attribute, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))
        else:
            setattr(owner, attribute, StandIn(name, original, around))

    register_post_import_hook(on_import, module_name)


def _is_static(kind: type, name: str) -> bool:
    member = inspect.getattr_static(kind, name)
    return isinstance(member, staticmethod | classmethod) or inspect.isbuiltin(member)
