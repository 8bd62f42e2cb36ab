"""Owns the torch profiler of one window. Each window gets a new profiler, which is stopped exactly once.

Stopping it twice, exiting while it runs, or letting a second profiler start beside it can crash the process. So
a process has one window at a time, and that window closes when any other profiler starts.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import FETCH_MARK, PART_MARK, STEP_MARK
from lit_stallwatch._record.probes.profiler.child_exit import let_forked_children_exit
from lit_stallwatch._record.probes.profiler.memory_ceiling import MemoryCeiling
from lit_stallwatch._record.signals import suppress_own
from lit_stallwatch._record.warning_filters import ignoring_warnings
from lit_stallwatch._torch import torch_internals, versions
from lit_stallwatch._torch.patches import Patches

_TEARDOWN = "TEARDOWN_CUPTI"
_TEARDOWN_TRIES = 6  # one is enough on an idle machine
# Set by Nsight Systems, Nsight Compute, compute-sanitizer and rocprof, which need the GPU's profiling interface.
_OUTSIDE_TOOLS = (
    "NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "NV_NSIGHT_INJECTION_PORT_BASE", "NV_SANITIZER_INJECTION_PORT_BASE", "ROCP_TOOL_LIBRARIES",
)  # fmt: skip
_GIVE_WAY_S = 2.0  # a profiler on another thread waits no longer for our window, as the loop may be waiting for it
# The lock that an open window holds, by process id, as a forked child would inherit a lock that is held.
_window_locks: dict[int, threading.Lock] = {}
_open_windows: list["ProfilerWindow"] = []  # one at most. In a forked child, it may be the parent's


class AnotherProfiler(Exception):
    """A profiler that isn't ours is in use."""


class InheritedWindow(Exception):
    """This process was forked during a window on a GPU. Only the parent can stop that profiler."""


def why_cupti_stays() -> str | None:
    """Returns why CUPTI can't be torn down after a window, or None if it can. If it stays, launches remain slower."""
    if _TEARDOWN in os.environ:
        return None if os.environ[_TEARDOWN] == "1" else f"{_TEARDOWN} is set to {os.environ[_TEARDOWN]!r}"
    return "detaching it can crash CUDA below 12.6" if versions.detaching_cupti_can_crash() else None


def open_window(device: torch.device, give_way: Callable[[], None]) -> "ProfilerWindow | None":
    """Opens a window, or returns None if another of ours is open.

    `give_way` is called when another profiler is starting on the window's thread, and must close the window.
    """
    window_lock = _window_locks.setdefault(os.getpid(), threading.Lock())
    if not window_lock.acquire(blocking=False):
        return None
    with ExitStack() as undo:
        undo.callback(window_lock.release)
        for inherited in list(_open_windows):
            if inherited.on_gpu:
                raise InheritedWindow
            inherited.discard_in_child()
        let_forked_children_exit()
        return ProfilerWindow(device, give_way, undo)


class ProfilerWindow:
    """One profiler, from the start of its warm-up.

    It takes over `undo`, and closes that once the profiler has stopped.
    """

    def __init__(self, device: torch.device, give_way: Callable[[], None], undo: ExitStack) -> None:
        self.began_s: list[float] = []  # when each traced step began, by `time.monotonic`
        self.sequence_starts: list[int] = []
        self.is_awaited = False  # whether a profiler on another thread is waiting for this window to close
        self.on_gpu = device.type == "cuda"
        self.missed_the_gpu = False  # whether it has closed with a trace that holds nothing of the GPU's
        self._device, self._give_way = device, give_way
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._has_session = self._recording = self._closing = self._in_own_call = False
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._other_profilers: list[Any] = []  # those that could not wait, and have taken over this one's session
        self._step, self._fetch = ExitStack(), ExitStack()
        self._tears_down = self.on_gpu and bool(torch.version.cuda) and why_cupti_stays() is None
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self.on_gpu else [ProfilerActivity.CPU]
        undo.callback(self._closed.set)
        patches = undo.enter_context(Patches())
        with self._own_call():
            for owner, name in torch_internals.PROFILER_STARTS:
                patches.around(owner, name, self._start_profiler)
            if any(name in os.environ for name in _OUTSIDE_TOOLS) or torch_internals.profiler_in_use():
                raise AnotherProfiler
            self._profiler = torch_internals.new_profiler(activities, sync_records=self.on_gpu)
            self.ceiling = MemoryCeiling()
            undo.callback(self.ceiling.stop)
            self._profiler.prepare_trace()
            self._has_session = True
        _open_windows.append(self)
        undo.callback(_open_windows.remove, self)
        self._undo = undo.pop_all()

    def record(self) -> None:
        with self._own_call():
            if not self._other_profilers:
                self._recording = True
                self._profiler.start_trace()
                self.ceiling.record()

    def begin_step(self, number: int) -> None:
        self.sequence_starts.append(torch_internals.sequence_number())
        self._step.enter_context(record_function(f"{STEP_MARK}{number}"))
        self.began_s.append(time.monotonic())

    def mark(self, part: int) -> None:
        """Leaves a mark in the trace where the host enters a part of the step."""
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
        # `undo` lets the next profiler start, so it comes after the environment has been put back.
        with self._lock, ExitStack() as undo, self._own_call():
            if self._closed.is_set() or os.getpid() != self._process:
                return False
            self.end_step()
            self.ceiling.stop()
            if threading.current_thread() is not self._thread:
                self._leave_to_its_thread(undo)
                return False
            if self._recording and not all(map(torch_internals.has_finished, self._other_profilers)):
                # Stopping ours now would stop the other profiler too. So ours stays idle, until another profiler starts
                # on this thread or the process exits.
                torch_internals.record_operations(False)
                self._closing = True
                atexit.register(self.close, None)
                return False
            self._has_session = False
            undo.push(self._undo)
            if self._recording or not self._other_profilers:
                self._stop(target if self.sequence_starts and not self._other_profilers else None)
        return bool(target and target.exists())

    def discard_in_child(self) -> None:
        """Ends a forked child's copy of the window, so that the child can have a profiler of its own."""
        torch_internals.record_operations(True)  # recording was switched off at the fork
        self.end_step()
        if self._recording and torch_internals.recording_here():
            torch_internals.drop_recording()
        else:
            self._end_session()
        torch_internals.forget_trace(self._profiler)
        self._undo.close()

    def _leave_to_its_thread(self, undo: ExitStack) -> None:
        """Closes what another thread can: the session, which would crash the process if it were still open at exit.

        Only the window's own thread can stop the recording.
        """
        self._take_session(None)
        if self._recording and self._thread.is_alive():
            self._closing = True
        else:
            undo.push(self._undo)

    def _take_session(self, profiler: Any) -> None:
        """Ends our session, so that `profiler` can start its own."""
        with self._lock:
            self._other_profilers.append(profiler)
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
        if self._other_profilers:
            torch_internals.renew_session(self._profiler)
        before, started = _threads(), None
        try:
            torch_internals.skip_parsing(self._profiler)
            self._profiler.stop_trace()
            started = _threads() - before
            if target:
                self._profiler.export_chrome_trace(str(target))
                self.missed_the_gpu = self.on_gpu and not torch_internals.has_device_events(self._profiler)
        finally:
            torch_internals.forget_trace(self._profiler)
            self._finish_teardown(_threads() - before if started is None else started)
            self.ceiling.release_freed_memory()

    def _start_profiler(self, start: Callable[..., Any], profiler: Any, *args: Any, **kwargs: Any) -> Any:
        self._make_way_for(profiler)
        return start(profiler, *args, **kwargs)

    def _make_way_for(self, profiler: Any) -> None:
        on_its_thread = threading.current_thread() is self._thread
        if on_its_thread and self._in_own_call:
            return
        if os.getpid() != self._process:
            self.discard_in_child()
        elif not on_its_thread:
            self.is_awaited = True
            if self._other_profilers or not self._closed.wait(_GIVE_WAY_S):
                self._take_session(profiler)
        elif self._closing:
            self._other_profilers = [None]  # whether or not they have finished, the profiler that is starting ends them
            self.close(None)
        else:
            self._give_way()

    def _finish_teardown(self, threads: set[Path]) -> None:
        # CUPTI's teardown has its own thread which, once it is ready, waits for a CUDA call. Without one the process
        # hangs at exit, and the next window records no kernels. Sleeps of 20 ms before the call and 50 ms after it were
        # enough on an H100, but on a busy machine the thread is ready later, so this repeats until it has ended.
        for _ in range(_TEARDOWN_TRIES if self._tears_down else 0):
            time.sleep(0.02)
            torch.cuda.synchronize(self._device)
            time.sleep(0.05)
            if not any(thread.exists() for thread in threads):
                return

    @contextmanager
    def _own_call(self) -> Iterator[None]:
        """Wraps our calls to the profiler: takes the lock, hides warnings, and sets the variables it reads."""
        on_device = torch.cuda.device(self._device) if self.on_gpu else nullcontext()
        with self._lock, Patches() as patches, ignoring_warnings(), on_device:
            patches.set(self, "_in_own_call", True)
            # Level 6 silences the lines that Kineto prints for each window.
            patches.set_variable("KINETO_LOG_LEVEL", os.environ.get("KINETO_LOG_LEVEL", "6"))
            patches.set_variable(_TEARDOWN, "1" if self._tears_down else os.environ.get(_TEARDOWN))
            yield


def _threads() -> set[Path]:
    """Returns the /proc entries of this process's threads."""
    with suppress_own(OSError):  # not Linux, or out of file descriptors; the profiler must still be stopped
        return set(Path("/proc/self/task").iterdir())
    return set()
