"""Samples one thread's Python stack from another thread.

It takes no signal, timer or tracing hook from the job.
"""

import gc
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from types import FrameType

from msgspec.structs import replace

from lit_stallwatch._model.samples import Line, Samples, Stack, Tick
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.sampling.pipelines import Pipelines
from lit_stallwatch._record.sampling.switching import hold_lock, quick_switching
from lit_stallwatch._words import encodable

_INTERVAL_S = 0.001  # a choice: a sample takes some tens of microseconds, and a line that matters takes milliseconds
_COARSE_INTERVAL_S = 0.01  # a choice: half of the shortest event that is worth a finding
_GROWTH = 500  # a limit on the samples of long steps: the interval grows to this fraction of the time sampled so far
_GOLDEN = 0.6180339887  # its multiples fall in no regular pattern, so the samples keep in step with no loop
_MAX_DEPTH = 200  # a limit for deep recursion. The outer frames are dropped

Where = Callable[[], tuple[int, str | None] | None]  # the part and region that the thread is in; None to skip it


class StackSampler:
    """Made on the thread that is to be sampled. A stack is cut off at the function named `outermost`."""

    def __init__(self, where: Where, pipelines: Pipelines, outermost: str = "") -> None:
        self._where, self._outermost, self._thread = where, outermost, threading.get_ident()
        self._cpu_s = cpu_clock(self._thread)
        self._scheduler_file = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._lines: dict[tuple[str, int, str, object], int] = {}
        self._stacks: dict[Stack, int] = {}
        self._ticks: list[Tick] = []
        self._pipelines = pipelines
        self._scheduled_before = self._scheduled_ns()

    def run(self, wait: Callable[[float], bool], *, coarse: bool = False) -> None:
        """Samples until `wait`, which is given the seconds to sleep for, returns True. Call it on another thread.

        `coarse` samples show only what takes tens of milliseconds, and slow the job by under 1%.
        """
        sampled_s, before, collections = 0.0, self._clocks(), _full_collections()
        with nullcontext() if coarse else quick_switching():
            for count in itertools.count():
                interval_s = _COARSE_INTERVAL_S if coarse else max(_INTERVAL_S, sampled_s / _GROWTH)
                if wait(interval_s * (0.5 + count * _GOLDEN % 1)):
                    return
                hold_lock(True)
                stack = self._read_stack(*where) if (where := self._where()) else None
                now, collected_before, collections = self._clocks(), collections, _full_collections()
                # A full collection has a finding of its own, and is not the doing of the line that it stops.
                if stack is not None and collections == collected_before:
                    wall_ms, cpu_ms, process_ms = ((new - old) * 1e3 for new, old in zip(now, before, strict=True))
                    self._ticks.append(Tick(now[0], stack, wall_ms, cpu_ms, max(process_ms, cpu_ms)))
                    sampled_s += wall_ms / 1e3
                before = now
                hold_lock(False)

    def samples(self) -> Samples:
        ticks, stacks = list(self._ticks), list(self._stacks)  # in this order, as each may still be growing
        running, queued = (
            now - before for now, before in zip(self._scheduled_ns(), self._scheduled_before, strict=True)
        )
        return Samples([_line(*key) for key in list(self._lines)], stacks, ticks, 1 + queued / max(running, 1))

    def _clocks(self) -> tuple[float, float, float]:
        return time.monotonic(), self._cpu_s(), time.process_time() - time.thread_time()

    def _scheduled_ns(self) -> list[int]:
        """How long the thread has run, and how long it has waited for a core. Only Linux says."""
        with suppress(FileNotFoundError, PermissionError, ProcessLookupError):
            return [int(ns) for ns in self._scheduler_file.read_text().split()[:2]]
        return [0, 0]

    def _read_stack(self, part: int, region: str | None) -> int | None:
        if not (frames := _frames_of(self._thread, self._outermost)):
            return None
        lines = tuple(self._lines.setdefault(_key(frame), len(self._lines)) for frame in frames)
        transform, size = self._pipelines.running(frames) if part == Part.DATA_WAIT else (None, None)
        return self._stacks.setdefault(Stack(lines, part, region, transform, size), len(self._stacks))


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def compacted(samples: Samples) -> Samples:
    """With one tick for each different stack, and only the lines and stacks that those need."""
    totals: dict[Stack, list[float]] = {}
    for tick in samples.ticks:
        before = totals.get(stack := samples.stacks[tick.stack], [0.0] * 3)
        totals[stack] = [old + new for old, new in zip(before, tick[2:], strict=True)]
    places = {line: at for at, line in enumerate(dict.fromkeys(line for stack in totals for line in stack.lines))}
    return replace(
        samples,
        lines=[samples.lines[line] for line in places],
        stacks=[replace(stack, lines=tuple(places[line] for line in stack.lines)) for stack in totals],
        ticks=[Tick(0.0, at, *times) for at, times in enumerate(totals.values())],
    )


def stack_of(thread: int, outermost: str = "") -> list[Line]:
    """Where a thread stands now, innermost frame first."""
    is_own = thread == threading.get_ident()
    frames = _outwards(sys._getframe(1), outermost) if is_own else _frames_of(thread, outermost)
    return [_line(*_key(frame)) for frame in frames]


def cpu_clock(thread: int) -> Callable[[], float]:
    """A thread's processor time. macOS and Windows give only that of the whole process."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    clock = time.pthread_getcpuclockid(thread)
    return lambda: time.clock_gettime(clock)


def _frames_of(thread: int, outermost: str) -> list[FrameType]:
    # Before Python 3.12, making a frame object can start a collection, which lets the other thread leave that frame.
    # The process then deadlocks or crashes.
    if sys.version_info >= (3, 12):
        return _walk(thread, outermost)
    with _collector_lock:
        if not gc.isenabled():
            return _walk(thread, outermost)
        _collector_paused.append(True)
        gc.disable()
        try:
            return _walk(thread, outermost)
        finally:
            gc.enable()
            _collector_paused.clear()


def _resume_collector_in_child() -> None:
    global _collector_lock
    _collector_lock = threading.RLock()
    if _collector_paused:
        gc.enable()
        _collector_paused.clear()


_collector_lock, _collector_paused = threading.RLock(), list[bool]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector_in_child)


def _walk(thread: int, outermost: str) -> list[FrameType]:
    threads = sys._current_frames()
    # With this frame in it, the dictionary would be in a cycle, and keep every thread's variables alive.
    del threads[threading.get_ident()]
    frames = _outwards(threads.get(thread), outermost)
    if frames and frames[0].f_code.co_name == torch_internals.RUNS_BACKWARD:
        # On a GPU, hooks and autograd functions run on autograd's own thread, while this one waits for it.
        started = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy")}
        frames = _outwards(next((frame for other, frame in threads.items() if other not in started), None), "") + frames
    return frames


def _outwards(frame: FrameType | None, outermost: str) -> list[FrameType]:
    frames: list[FrameType] = []
    while frame and frame.f_code.co_name != outermost and len(frames) < _MAX_DEPTH:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _key(frame: FrameType) -> tuple[str, int, str, object]:
    code = frame.f_code
    return code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name, frame.f_globals.get("__name__")


def _line(file: str, number: int, function: str, module: object) -> Line:
    return Line(encodable(file), number, encodable(function), encodable(str(module)))
