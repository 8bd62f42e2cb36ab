"""One profiler's lifetime: a fresh one per window, stopped exactly once.

Stopping it twice, exiting while it runs, or letting a second profiler start beside it can crash the process.
"""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from lit_stallwatch._capture import internals
from lit_stallwatch._capture.patches import Patches
from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import FETCH_MARK, PART_MARK, STEP_MARK

_TEARDOWN = "TEARDOWN_CUPTI"
_TEARDOWN_TRIES = 6
_OUTSIDE_TOOLS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")


def other_profiler_in_use() -> bool:
    return any(name in os.environ for name in _OUTSIDE_TOOLS) or internals.profiler_in_use()


def why_cupti_stays() -> str | None:
    """Unless CUPTI is torn down after a window, each launch stays slower for good."""
    if _TEARDOWN in os.environ:
        return None if os.environ[_TEARDOWN] == "1" else f"{_TEARDOWN} is set to {os.environ[_TEARDOWN]!r}"
    if torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 6):
        return "detaching it can crash CUDA below 12.6"
    return None


class Window:
    """Made at the start of its warm-up. `give_way` is called just before another profiler starts."""

    def __init__(self, device: torch.device, give_way: Callable[[], None]) -> None:
        self.sequence_starts: list[int] = []
        self._device, self._cuda = device, device.type == "cuda"
        self._recording = self._closed = False
        self._step, self._fetch, self._patches = ExitStack(), ExitStack(), Patches()
        self._tears_down = self._cuda and bool(torch.version.cuda) and why_cupti_stays() is None
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._cuda else [ProfilerActivity.CPU]
        with self._patches, self._quietly():
            self._patches.set_variable("KINETO_LOG_LEVEL", os.environ.get("KINETO_LOG_LEVEL", "6"))
            self._patches.set_variable(_TEARDOWN, "1" if self._tears_down else os.environ.get(_TEARDOWN))
            self._profiler = internals.new_profiler(activities, sync_records=self._cuda)
            self._profiler.prepare_trace()
            for owner, name in internals.PROFILER_STARTS:
                self._patches.set(owner, name, _after(give_way, getattr(owner, name)))
            kept = self._patches.pop_all()
        self._patches = kept

    def record(self) -> None:
        self._recording = True
        with self._quietly():
            self._profiler.start_trace()

    def begin_step(self, number: int) -> None:
        self.sequence_starts.append(internals.sequence_number())
        self._step.enter_context(record_function(f"{STEP_MARK}{number}"))

    def mark(self, part: int) -> None:
        self._fetch.close()
        with internals.fast_mark(f"{PART_MARK}{int(part)}"):
            pass
        if part == Part.DATA_WAIT:
            self._fetch.enter_context(internals.fast_mark(FETCH_MARK))

    def end_step(self) -> None:
        self._fetch.close()
        self._step.close()

    def close(self, target: Path | None) -> bool:
        """Stops the profiler, and says whether a trace was written to `target`."""
        if self._closed:
            return False
        self._closed = True
        with self._patches, self._quietly():
            self.end_step()
            if not self._recording:  # a prepared profiler is released only by starting and stopping it
                self._profiler.start_trace()
            if not internals.recording_here():
                return False  # someone else has stopped it
            before = _threads()
            self._profiler.stop_trace()
            started = _threads() - before
            try:
                if target and self.sequence_starts:
                    self._profiler.export_chrome_trace(str(target))
            finally:
                self._finish_teardown(started)
        return bool(target and target.exists())

    def _finish_teardown(self, threads: set[Path]) -> None:
        # The teardown has a thread of its own which, once it is ready, waits for a CUDA call. Without one the
        # process hangs at exit, and the next window records no kernels. On a busy machine it is ready late.
        for _ in range(_TEARDOWN_TRIES * self._tears_down):
            time.sleep(0.02)
            torch.cuda.synchronize(self._device)
            time.sleep(0.05)
            if not any(thread.exists() for thread in threads):
                return

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        with warnings.catch_warnings(), torch.cuda.device(self._device) if self._cuda else nullcontext():
            warnings.simplefilter("ignore")
            yield


def _threads() -> set[Path]:
    try:
        return set(Path("/proc/self/task").iterdir())
    except OSError:  # not Linux, or no file descriptor to spare. The profiler must be stopped all the same
        return set()


def _after(first: Callable[[], None], then: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return then(*args, **kwargs)

    return both
