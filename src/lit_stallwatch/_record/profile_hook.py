"""Python's profiling hook, for following one step call by call."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from lit_stallwatch._record.signals import pass_on_signals


class ProfileHook:
    """Sends `sys.setprofile` events to `on_event`, until that raises.

    It does nothing if another profiler has the hook.
    """

    def __init__(self, on_event: Callable[[FrameType, str, Any], None]) -> None:
        self.error: Exception | None = None
        self._on_event, self._stopped = on_event, True
        self._hook = self._call  # keeps it alive: Python may still call a hook that a finaliser has just removed

    def start(self) -> None:
        self._stopped = False
        if sys.getprofile() is None:
            sys.setprofile(self._hook)

    def stop(self) -> None:
        self._stopped = True  # if this is another thread, the hook sees the flag and removes itself
        if sys.getprofile() is self._hook:
            sys.setprofile(None)

    def _call(self, frame: FrameType, event: str, value: Any) -> None:
        try:
            if self._stopped:
                sys.setprofile(None)
            else:
                self._on_event(frame, event, value)
        except Exception as error:  # otherwise it would be raised in the user's code
            pass_on_signals(error)
            self.error = error
            sys.setprofile(None)
