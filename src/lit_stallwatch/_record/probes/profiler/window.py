"""One profiler's lifetime: a fresh one per window, stopped exactly once.

Stopping it twice, exiting while it runs, or letting a second profiler start beside it can crash the process. So
a process has one window at a time, and that window closes when any other profiler starts.
"""

import atexit
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import FETCH_MARK, PART_MARK, STEP_MARK
from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.patches import Patches
from lit_stallwatch._record.probes.profiler.memory_ceiling import MemoryCeiling
from lit_stallwatch._record.signals import pass_on_signals

_TEARDOWN = "TEARDOWN_CUPTI"
_TEARDOWN_TRIES = 6
# Set by Nsight Systems, Nsight Compute, compute-sanitizer and rocprof, which need the GPU's profiling interface.
_OUTSIDE_TOOLS = (
    "NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "NV_NSIGHT_INJECTION_PORT_BASE", "NV_SANITIZER_INJECTION_PORT_BASE", "ROCP_TOOL_LIBRARIES",
)  # fmt: skip
_GIVE_WAY_S = 2.0  # that a profiler on another thread waits for the loop's thread, which may be waiting for it
_places: dict[int, threading.Lock] = {}  # by process, as a forked child inherits a lock that is held


class AnotherProfiler(Exception):
    """A profiler that isn't ours is in use."""


def why_cupti_stays() -> str | None:
    """Unless CUPTI is torn down after a window, each launch stays slower for good."""
    if _TEARDOWN in os.environ:
        return None if os.environ[_TEARDOWN] == "1" else f"{_TEARDOWN} is set to {os.environ[_TEARDOWN]!r}"
    if torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 6):
        return "detaching it can crash CUDA below 12.6"
    return None


def open_window(device: torch.device, give_way: Callable[[], None]) -> "ProfilerWindow | None":
    """None while another window of ours is open. `give_way` must close it: a profiler is starting on its thread."""
    place = _places.setdefault(os.getpid(), threading.Lock())
    if not place.acquire(blocking=False):
        return None
    with ExitStack() as undo:
        undo.callback(place.release)
        return ProfilerWindow(device, give_way, undo)


class ProfilerWindow:
    """Made at the start of its warm-up. It takes over `undo`, which it closes once its profiler has gone."""

    def __init__(self, device: torch.device, give_way: Callable[[], None], undo: ExitStack) -> None:
        self.sequence_starts: list[int] = []
        self.wanted = False  # a profiler on another thread waits for this one to close
        self._device, self._cuda, self._give_way = device, device.type == "cuda", give_way
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._has_session = self._recording = self._closing = self._in_own_call = False
        self._lock, self._gone = threading.RLock(), threading.Event()
        self._intruders: list[Any] = []  # profilers that could not wait, and have taken this one's session
        self._step, self._fetch = ExitStack(), ExitStack()
        self._tears_down = self._cuda and bool(torch.version.cuda) and why_cupti_stays() is None
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._cuda else [ProfilerActivity.CPU]
        undo.callback(self._gone.set)
        patches = undo.enter_context(Patches())
        with self._ours():
            for owner, name in torch_internals.PROFILER_STARTS:
                patches.set(owner, name, _after(self._on_profiler_start, getattr(owner, name)))
            if any(name in os.environ for name in _OUTSIDE_TOOLS) or torch_internals.profiler_in_use():
                raise AnotherProfiler
            self._profiler = torch_internals.new_profiler(activities, sync_records=self._cuda)
            self.ceiling = MemoryCeiling()
            undo.callback(self.ceiling.stop)
            self._profiler.prepare_trace()
            self._has_session = True
        self._undo = undo.pop_all()

    def record(self) -> None:
        with self._ours():
            if not self._intruders:
                self._recording = True
                self._profiler.start_trace()
                self.ceiling.record()

    def begin_step(self, number: int) -> None:
        self.sequence_starts.append(torch_internals.sequence_number())
        self._step.enter_context(record_function(f"{STEP_MARK}{number}"))

    def mark(self, part: int) -> None:
        self._fetch.close()
        with torch_internals.fast_mark(f"{PART_MARK}{int(part)}"):
            pass
        if part == Part.DATA_WAIT:
            self._fetch.enter_context(torch_internals.fast_mark(FETCH_MARK))

    def end_step(self) -> None:
        self._fetch.close()
        self._step.close()

    def close(self, target: Path | None) -> bool:
        """Stops the profiler, and says whether a trace was written to `target`."""
        with self._ours():
            if self._gone.is_set() or os.getpid() != self._process:
                return False
            self.end_step()
            self.ceiling.stop()
            if threading.current_thread() is not self._thread:
                self._leave_to_its_thread()
                return False
            if self._recording and not all(map(torch_internals.has_finished, self._intruders)):
                # Stopping now would stop theirs. Until the next profiler on this thread, or the exit, ours lies idle.
                torch_internals.record_operations(False)
                self._closing = True
                atexit.register(self.close, None)
                return False
            self._has_session = False
            with self._undo:
                if self._recording or not self._intruders:
                    self._stop(target if self.sequence_starts and not self._intruders else None)
        return bool(target and target.exists())

    def _leave_to_its_thread(self) -> None:
        """Only that one can stop the recording. A session that is still open at exit would crash the process."""
        self._take_session(None)
        if self._recording and self._thread.is_alive():
            self._closing = True
        else:
            self._undo.close()

    def _take_session(self, profiler: Any) -> None:
        with self._lock:
            self._intruders.append(profiler)
            self._end_session()

    def _end_session(self) -> None:
        if self._has_session:
            self._has_session = False
            torch_internals.end_session(self._profiler)

    def _stop(self, target: Path | None) -> None:
        if not self._recording:  # a prepared profiler is released only by starting and stopping it
            self._profiler.start_trace()
        if self._closing:
            torch_internals.record_operations(True)
        if not torch_internals.recording_here():
            return  # someone else has stopped it
        if self._intruders:
            torch_internals.renew_session(self._profiler)
        before, started = _threads(), None
        try:
            torch_internals.skip_parsing(self._profiler)
            self._profiler.stop_trace()
            started = _threads() - before
            if target:
                self._profiler.export_chrome_trace(str(target))
        finally:
            torch_internals.forget_trace(self._profiler)
            self._finish_teardown(_threads() - before if started is None else started)
            self.ceiling.give_back()

    def _on_profiler_start(self, profiler: Any) -> None:
        on_its_thread = threading.current_thread() is self._thread
        if on_its_thread and self._in_own_call:
            return
        if os.getpid() != self._process:
            self._give_way_in_child()
        elif not on_its_thread:
            self.wanted = True
            if self._intruders or not self._gone.wait(_GIVE_WAY_S):
                self._take_session(profiler)
        elif self._closing:
            self._intruders = [None]  # whether or not they have finished, the profiler that is starting ends them
            self.close(None)
        else:
            self._give_way()

    def _give_way_in_child(self) -> None:
        torch_internals.record_operations(True)  # which was switched off at the fork
        if not self._recording:  # torch itself ends one that records on this thread
            self._end_session()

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
    def _ours(self) -> Iterator[None]:
        """Around each call of ours to the profiler, which reads these variables as it starts and as it stops."""
        on_device = torch.cuda.device(self._device) if self._cuda else nullcontext()
        with self._lock, Patches() as patches, warnings.catch_warnings(), on_device:
            warnings.simplefilter("ignore")
            patches.set(self, "_in_own_call", True)
            patches.set_variable("KINETO_LOG_LEVEL", os.environ.get("KINETO_LOG_LEVEL", "6"))
            patches.set_variable(_TEARDOWN, "1" if self._tears_down else os.environ.get(_TEARDOWN))
            yield


def _threads() -> set[Path]:
    try:
        return set(Path("/proc/self/task").iterdir())
    except OSError as error:  # not Linux, or no file descriptor to spare. The profiler must be stopped all the same
        pass_on_signals(error)
        return set()


def _after(first: Callable[[Any], None], then: Callable[..., Any]) -> Callable[..., Any]:
    def both(profiler: Any, *args: Any, **kwargs: Any) -> Any:
        first(profiler)
        return then(profiler, *args, **kwargs)

    return both
