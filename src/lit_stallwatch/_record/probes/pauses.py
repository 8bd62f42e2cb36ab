"""Times the host's pauses: garbage collection and compiling."""

import gc
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from lit_stallwatch._model.steps import COMPILE, GC
from lit_stallwatch._record.probe import AfterStep, LoopState, Probe, Stage
from lit_stallwatch._torch import torch_internals

_MIN_COLLECTION_S = 0.0005  # those of the young generations take less, and come too often to list
_MAX_TIMES = 100_000  # for a step that never ends


def _stamper(times: deque[float]) -> Callable[..., Any]:
    """A callable that takes any arguments, adds the time to `times`, and runs no Python code.

    A signal that comes during a collection is raised in the first Python code after it. In a callback of the
    collector's it would be swallowed, and the user's Ctrl-C would be lost.
    """
    stamps = map(times.append, iter(time.perf_counter, None))
    # Formatting anything but a string would look for signals too.
    return partial("{0.now.__class__.__name__}".format, type("Clock", (), {"now": property(partial(next, stamps))})())


class PauseTimer(Probe):
    def __init__(self, stage: Stage) -> None:
        self._report = stage.timer.add_pause
        self._times: deque[float] = deque(maxlen=_MAX_TIMES)  # of each collection's start and end
        self._on_collection = _stamper(self._times)
        self._compiling = 0.0
        self._hidden: set[str] = set()
        gc.callbacks.append(self._on_collection)

    def step(self, loop: LoopState) -> None:
        """The compiler may be imported late, and its `reset()` drops every callback."""
        if lists := torch_internals.compile_callbacks():
            for callbacks, ours in zip(lists, (self._on_compile_start, self._on_compile_end), strict=True):
                if ours not in callbacks:
                    callbacks.append(ours)
                    torch_internals.hide_from_compiler(self._hidden)

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        self._report_collections()

    def _report_collections(self) -> None:
        for _ in range(len(self._times) // 2):
            start, end = self._times.popleft(), self._times.popleft()
            if end - start > _MIN_COLLECTION_S and not 0 < self._compiling < start:
                self._report(GC, start, end)

    def close(self) -> None:
        lists = (gc.callbacks, *(torch_internals.compile_callbacks() or ()))
        ours = (self._on_collection, self._on_compile_start, self._on_compile_end)
        for callbacks, callback in zip(lists, ours, strict=False):
            with suppress(ValueError):
                callbacks.remove(callback)  # in one step, as another thread may be changing the list

    after_fork = close

    def _on_compile_start(self, *_: Any) -> None:
        self._compiling = time.perf_counter()

    def _on_compile_end(self, *_: Any) -> None:
        self._report_collections()
        if self._compiling:
            self._report(COMPILE, self._compiling, time.perf_counter())
        self._compiling = 0.0
