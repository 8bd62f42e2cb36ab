"""Runs a function on the main thread, interrupting whatever Python code is running there.

It uses Python's pending calls, which interrupt as a signal does, but leave the job's signals alone. A pending call must
be a C function of one argument, so this uses `PyObject_IsTrue`, which calls an object's `__bool__`.
"""

import ctypes
from collections import deque
from collections.abc import Callable


class _Actions(deque[Callable[[], object]]):
    def __bool__(self) -> bool:
        self.popleft()()
        return False


_actions = _Actions()  # must never be freed, as a pending call holds no reference to it


def call_on_main_thread(action: Callable[[], object]) -> None:
    """Schedules `action` on the main thread. An exception from it is raised in the code that it interrupts."""
    _actions.append(action)
    if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_actions)):
        _actions.pop()  # Python's queue is full
