"""Makes temporary changes to other code's objects and to the environment, and undoes them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

_ABSENT = object()
# Patches that were closed while a later patch covered them. Each id maps to the patch and the value that it replaced.
_covered: dict[int, tuple[Any, Any]] = {}
_locks: dict[int, threading.RLock] = {}  # by process id, as a forked child would inherit a lock that is held


def process_lock() -> threading.RLock:
    """Hold it from reading something that the whole process shares until changing it: jobs may run on two threads."""
    return _locks.setdefault(os.getpid(), threading.RLock())


class Patches(ExitStack):
    """A set of patches. `close()` undoes them, the latest first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        with process_lock():
            before = vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            self.callback(_restore, owner, name, value, before)

    def wrap(self, owner: Any, name: str, wrapper_of: Callable[[Any], Any]) -> None:
        """Replaces a function with what `wrapper_of` makes of it."""
        with process_lock():
            self.set(owner, name, wrapper_of(getattr(owner, name)))

    def shadow(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Replaces a method on one instance, in a way that still lets the instance be pickled."""
        shadow = _Shadow(function)
        shadow.method = owner, name
        self.set(owner, name, shadow)

    def set_variable(self, name: str, value: str | None) -> None:
        self.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)


class _Shadow(partial[Any]):
    method: tuple[Any, str]

    def __reduce__(self) -> tuple[Any, ...]:
        # The unpickled owner has no attributes yet at this point, so `getattr` gives it the method of its class.
        return getattr, self.method


def _restore(owner: Any, name: str, ours: Any, before: Any) -> None:
    with process_lock():
        if vars(owner).get(name) is not ours:
            # Someone has patched over ours since, and restoring now would remove their patch. If theirs is from
            # another StallWatch run, that run removes both.
            _covered[id(ours)] = ours, before
            return
        while id(before) in _covered:
            before = _covered.pop(id(before))[1]
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
