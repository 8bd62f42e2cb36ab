"""Times the host's pauses: garbage collection and compiling."""

import gc
import time
from collections.abc import Callable
from typing import Any

from lit_stallwatch._capture import internals
from lit_stallwatch._model.steps import COMPILE, GC

_GC_FLOOR_MS = 0.5


class Pauses:
    def __init__(self, report: Callable[[str, float], None]) -> None:
        self._report = report
        self._collecting = self._compiling = 0.0
        self._hidden: set[str] = set()
        gc.callbacks.append(self._on_collection)
        self.renew()

    def renew(self) -> None:
        """The compiler may be imported late, and its `reset()` drops every callback."""
        if lists := internals.compile_callbacks():
            for callbacks, ours in zip(lists, (self._on_compile_start, self._on_compile_end), strict=True):
                if ours not in callbacks:
                    callbacks.append(ours)
                    internals.hide_from_compiler(self._hidden)

    def close(self) -> None:
        ours = (self._on_collection, self._on_compile_start, self._on_compile_end)
        for callbacks in (gc.callbacks, *(internals.compile_callbacks() or ())):
            callbacks[:] = [callback for callback in callbacks if callback not in ours]

    def _on_collection(self, phase: str, _: Any) -> None:
        if phase == "start":
            self._collecting = time.perf_counter()
            return
        ms = (time.perf_counter() - self._collecting) * 1e3
        if self._collecting and ms > _GC_FLOOR_MS and not self._compiling:
            self._report(GC, ms)

    def _on_compile_start(self, *_: Any) -> None:
        self._compiling = time.perf_counter()

    def _on_compile_end(self, *_: Any) -> None:
        if self._compiling:
            self._report(COMPILE, (time.perf_counter() - self._compiling) * 1e3)
        self._compiling = 0.0
