"""Calls listeners at each sync on a CUDA device, with the frame that made it.

torch's sync debug mode raises a warning for most. It is caught by a filter whose pattern is our own object, so
that it is never shown, never remembered as a repeat, and never turned into an error by the user's filters.
"""

import functools
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

import torch

from lit_stallwatch._record.probes.syncs.operator_warnings import GATHERER, with_python_warnings
from lit_stallwatch._torch.patches import Patches, process_lock
from lit_stallwatch._torch.torch_internals import OPERATOR_CALLS, SILENT_WAITS
from lit_stallwatch._torch.versions import filters_in_force

# A listener is given the frame, and the operation if that is known. It may return a context to enter around the wait.
Listener = Callable[[FrameType, str | None], AbstractContextManager[Any] | None]

SYNC_WARNING = "called a synchronizing CUDA operation"
_MODE_WARNING = "Synchronization debug mode is a prototype"
_listeners: list[Listener] = []
_patches = Patches()


def in_use_by_user() -> bool:
    """Whether the job has switched on torch's sync debug mode by itself."""
    return not _listeners and torch.cuda.get_sync_debug_mode() != 0


def listen(listener: Listener) -> None:
    """Adds a listener. Calling it again is harmless, and puts our filter back in front of the other warning filters."""
    with process_lock():
        holder, name = filters_in_force()
        if not isinstance(filters := getattr(holder, name), _Filters):
            _patches.set(holder, name, ours := _Filters([_FILTER, *filters]))
            _patches.callback(_copy_back, ours, filters)
        if listener in _listeners:
            return
        _listeners.append(listener)
        if len(_listeners) == 1:
            _patches.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
            for owner, name, known_as in SILENT_WAITS:
                _patches.wrap(owner, name, functools.partial(_with_listeners, known_as=known_as))
            for operator, name in OPERATOR_CALLS:
                _patches.wrap(operator, name, with_python_warnings)


def unlisten(listener: Listener) -> None:
    with process_lock():
        if listener in _listeners:
            try:
                if len(_listeners) == 1:
                    _patches.close()
            finally:
                _listeners.remove(listener)


def forget_in_child() -> None:
    _listeners.clear()


class _Pattern:
    """Stands in for a warning filter's regular expression.

    Python calls `match` for each warning, which tells the listeners.
    """

    pattern = SYNC_WARNING  # scikit-learn and others copy the filters, as if each held a regular expression

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)

    def match(self, message: str) -> bool:
        if not _listeners:
            return False
        if not message.startswith(SYNC_WARNING):
            if sys._getframe(1).f_code is not GATHERER:
                return message.startswith(_MODE_WARNING)
            # Without us this one would have gone to stderr, where no filter could have made it an error.
            print(f"Warning: {message}", file=sys.stderr)
            return True
        for listener in list(_listeners):
            with listener(sys._getframe(1), None) or ExitStack():
                pass
        return True


_FILTER: Any = ("ignore", _Pattern(), Warning, None, 0)


class _Filters(list[Any]):
    """Keeps our filter first through `simplefilter`, `resetwarnings` and `catch_warnings`."""

    def insert(self, index: Any, entry: Any) -> None:
        super().insert(index or 1, entry)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Filters(found) if index == slice(None) else found

    def __setitem__(self, index: Any, entries: Any) -> None:
        super().__setitem__(index, entries)
        if _FILTER not in self:
            super().insert(0, _FILTER)

    def __delitem__(self, index: Any) -> None:
        super().__delitem__(index)
        self[:] = list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def clear(self) -> None:
        self[:] = []


def _copy_back(ours: _Filters, original: list[Any]) -> None:
    """The job may have changed its filters meanwhile."""
    original[:] = [entry for entry in ours if entry is not _FILTER]


def _with_listeners(wait: Callable[..., Any], known_as: str) -> Callable[..., Any]:
    """Wraps a wait that raises no warning, so that the listeners are told of it too."""

    @functools.wraps(wait)
    def announce(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return wait(*args, **kwargs)
        with ExitStack() as around:
            for listener in list(_listeners):
                around.enter_context(listener(sys._getframe(1), known_as) or ExitStack())
            return wait(*args, **kwargs)

    return announce
