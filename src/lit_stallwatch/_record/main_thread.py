"""Gets the main thread to do something, wherever it happens to be.

Python's pending calls reach it as a signal would, and take none of the job's signals. They need a C function of one
argument, so it is `PyObject_IsTrue`, which calls an object's `__bool__`.
"""

import ctypes
from collections import deque
from collections.abc import Callable


class _Actions(deque[Callable[[], object]]):
    def __bool__(self) -> bool:
        self.popleft()()
        return False


_actions = _Actions()  # never freed: a pending call holds no reference to it


def call_on_main_thread(action: Callable[[], object]) -> None:
    """What `action` raises is raised in the code that it interrupts."""
    _actions.append(action)
    if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_actions)):
        _actions.pop()  # Python's queue is full
