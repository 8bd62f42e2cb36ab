"""What `patches.py` puts in place of an object that is no plain method."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from wrapt import ObjectProxy


class StandIn(ObjectProxy):  # type: ignore[type-arg]
    """For a module's function or class. A function would not do: stored in a class, it would turn into a method."""

    def __init__(self, name: str, original: Any, around: Callable[..., Any]) -> None:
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

    def __deepcopy__(self, memo: Any) -> StandIn:
        return self
