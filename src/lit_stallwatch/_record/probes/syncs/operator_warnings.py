"""Lets the warning of a sync inside `torch.ops` reach Python.

torch's own bindings gather the warnings of their C++ code, and raise them in Python when they return. Calls through
`torch.ops`, such as torchvision's `nms`, don't: their warnings go straight to stderr. The gathering holds for all that
runs inside such a binding. So these calls are made from inside `torch.Size(iterable)`, a binding that needs no tensor.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _Call:
    """An empty iterable that calls a function when it is iterated over, and keeps the result or the exception."""

    __slots__ = ("_args", "_function", "_kwargs", "error", "result")

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self.error: BaseException | None = None
        self.result = None

    def __iter__(self) -> Iterator[int]:
        try:
            self.result = self._function(*self._args, **self._kwargs)
        except BaseException as error:  # the binding can't raise its warnings while an exception is under way
            self.error = error
        return iter(())


def _gather_warnings(call: _Call) -> Any:
    torch.Size(call)
    try:
        if call.error:
            raise call.error
        return call.result
    finally:
        call.error = None  # breaks a reference cycle: the error's traceback holds `call`


GATHERER = _gather_warnings.__code__


def with_python_warnings(operator_call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(operator_call)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return operator_call(*args, **kwargs)
        return _gather_warnings(_Call(operator_call, args, kwargs))

    return call
