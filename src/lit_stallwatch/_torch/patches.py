"""The one way to change another library's objects. It imports neither torch nor NumPy.

- `Patches` makes changes that can be undone. `lasting` is one that is never closed.
- `patch("h5py:File.__init__", around)` makes a lasting change by name, as soon as that library is imported.

An `around` function is called in place of the original, as `around(original, *args, **kwargs)`.
"""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

from wrapt import ObjectProxy, register_post_import_hook

Original = Callable[..., Any]
Around = Callable[..., Any]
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

    def around(self, owner: Any, name: str, around: Around) -> None:
        """Replaces a function of a module or a class. It costs a call more than `wrap`."""
        self.wrap(owner, name, partial(_stand_in_for, owner, name, around))

    def shadow(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Replaces a method on one instance, in a way that still lets the instance be pickled."""
        shadow = _Shadow(function)
        shadow.method = owner, name
        self.set(owner, name, shadow)

    def set_property(self, owner: Any, name: str, value: Any) -> None:
        """For one of a library's switches, such as `torch.backends.cudnn.benchmark`."""
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def set_variable(self, name: str, value: str | None) -> None:
        self.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)


lasting = Patches()


def when_imported(module: str, change: Callable[[ModuleType], object]) -> None:
    """Calls `change` now if the module has been imported, and otherwise just after its import."""
    register_post_import_hook(change, module)


def patch(name: str, around: Around) -> None:
    """`name` is as in "os:open" or "h5py:File.__init__". One that this version of the library lacks is skipped."""
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")

    def change(owner: Any) -> None:
        for inner in owners:
            owner = getattr(owner, inner, None)
        if owner is not None and getattr(owner, attribute, None) is not None:
            lasting.around(owner, attribute, around)

    when_imported(module, change)


def patch_everywhere(arounds: Mapping[str, Around], *, but_in: Collection[ModuleType]) -> None:
    """Like `patch`, for functions that imported modules already hold: under any name, in a class, or as a default."""
    originals = {name: pkgutil.resolve_name(name) for name in arounds}
    by_id = {id(original): _StandIn(name, original, arounds[name]) for name, original in originals.items()}

    def put_in(owner: Any, module: str) -> None:
        for name, member in list(vars(owner).items()):
            value = member.__func__ if type(member) is staticmethod else member
            if id(value) in by_id:
                setattr(owner, name, by_id[id(value)])
            elif inspect.isfunction(value) and value.__defaults__:
                value.__defaults__ = tuple(by_id.get(id(each), each) for each in value.__defaults__)
            elif type(value) is type and inspect.ismodule(owner) and value.__module__ == module:
                put_in(value, module)

    for name, module in list(sys.modules.items()):
        if inspect.ismodule(module) and module not in but_in:
            put_in(module, name)


@contextmanager
def reaching_libraries() -> Iterator[None]:
    """Patches that are made in it also reach the names that libraries other than torch have imported already."""
    modules = [(name, vars(each)) for name, each in list(sys.modules.items()) if type(each) is ModuleType]
    before = [(module.partition(".")[0], names, names.copy()) for module, names in modules]
    yield
    patched = {
        id(old): names[name]
        for _, names, olds in before
        for name, old in olds.items()
        if names.get(name, old) is not old and callable(old)
    }
    for package, names, olds in before:
        if package not in ("torch", "lit_stallwatch") and package not in sys.stdlib_module_names:
            names.update({name: patched[id(old)] for name, old in olds.items() if id(old) in patched})


def _stand_in_for(owner: Any, name: str, around: Around, original: Any) -> Any:
    if not inspect.isclass(owner):
        return _StandIn(f"{owner.__name__}:{name}", original, around)
    member = inspect.getattr_static(owner, name)
    if isinstance(member, staticmethod | classmethod) or inspect.isbuiltin(member):
        return _StandIn(f"{owner.__module__}:{owner.__qualname__}.{name}", original, around)
    return wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))


class _StandIn(ObjectProxy):  # type: ignore[type-arg]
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

    def __deepcopy__(self, memo: Any) -> _StandIn:
        return self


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
