"""Samples one thread's Python stack from another thread.

It takes no signal, timer or tracing hook from the job.
"""

import dis
import gc
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from lit_stallwatch._model.samples import Line, Samples, Stack, Tick
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.sampling.own_time import OwnTime
from lit_stallwatch._record.sampling.pipelines import Pipelines
from lit_stallwatch._record.sampling.snapshot import Frame, snapshot
from lit_stallwatch._record.sampling.switching import ShortTimerSlack, quick_switching
from lit_stallwatch._statistics import GOLDEN_RATIO
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._words import encodable

# Intervals. Each sample stops the thread for up to 0.2 ms. Fine samples split a batch among its lines,
# sparse ones name the gaps of a trace without distorting it, and coarse ones show what takes tens of milliseconds.
FINE_S, SPARSE_S, COARSE_S = 0.001, 0.003, 0.01
_MIN_INTERVAL_SHARE = 1 / 500  # of the time sampled so far, so that long steps give few samples
# Where cores are short, the sampler may get through its own work only once the thread waits, and the next sample would
# give all that time to the line that waits. So past this long, it goes to the sample before. Of 3 and 20 ms, measured
# on a busy machine, 3 gave the truer shares.
_HELD_UP_S = 0.003
_MAX_DEPTH = 200  # frames. The outer ones are dropped
# Instructions that let go of a value. Python never pauses a thread at one, but torch does while it frees a tensor.
_FREEING = {
    number
    for name, number in dis.opmap.items()
    if name.startswith(("POP_TOP", "STORE_", "DELETE_")) and not name.endswith(("SUBSCR", "SLICE"))
}

# From the thread's state, the part and the region that it is in. None leaves the sample out.
Where = Callable[[Any], tuple[int, str | None] | None]


class _GcCounters(NamedTuple):
    stats: list[dict[str, Any]]
    pending: tuple[int, ...]

    def ran_in_full_since(self, earlier: "_GcCounters") -> bool:
        """A full collection is counted only as it ends, but resets `pending` as it begins.

        Both matter: a finaliser lets the sampler in half way through.
        """
        return bool(self.stats[-1] != earlier.stats[-1] or self.pending[-1] < earlier.pending[-1])


class StackSampler:
    """Made on the thread that is to be sampled. A stack is cut off at the function named `outermost`.

    `state` is a C function, which is called at the very moment of each sample.
    """

    def __init__(self, state: Callable[[], Any], where: Where, pipelines: Pipelines, outermost: str = "") -> None:
        self._state, self._where, self._pipelines, self._outermost = state, where, pipelines, outermost
        self.every_s = FINE_S  # a coarse interval may be changed while it runs
        self._thread = threading.get_ident()
        self._clocks = time.monotonic, cpu_clock(self._thread), time.process_time, time.thread_time
        self._scheduler_file = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._own_time = OwnTime()
        self._lines: dict[tuple[str, int, str, object], int] = {}
        self._stacks: dict[Stack, int] = {}
        self._seen: dict[object, tuple[int, object]] = {}
        self._ticks: list[Tick] = []
        self._scheduled_before = self._scheduled_ns()

    def run(self, sleep: Callable[[float], Any], is_over: Callable[[], bool]) -> None:
        """Call it on another thread. `sleep` is a C function, and is given seconds."""
        coarse = self.every_s >= COARSE_S
        with nullcontext() if coarse else quick_switching():
            slack = None if coarse else ShortTimerSlack()
            sampled_s, before = 0.0, [clock() for clock in self._clocks]
            collector = _GcCounters(gc.get_stats(), gc.get_count())
            stack: int | None = None
            late_s = 0.0  # of the latest sample
            for count in itertools.count():
                interval_s = self.every_s if coarse else max(self.every_s, sampled_s * _MIN_INTERVAL_SHARE)
                nap_s = interval_s * (0.5 + count * GOLDEN_RATIO % 1)
                # A call that keeps the interpreter lock is sampled only as it ends. A whole nap from there would step
                # over a short line after it every time. So fine samples keep to their times, as if none had been late.
                carried_s = late_s % nap_s if self.every_s == FINE_S and stack is not None else 0.0
                before = self._move_to_next_tick(carried_s, before)
                nap = partial(sleep, nap_s - carried_s)
                readings, threads = snapshot(*self._clocks, nap, gc.get_stats, gc.get_count, self._state, *self._clocks)
                ready, (_, stats, pending, state, *now) = readings[: len(before)], readings[len(before) :]
                late_s = max(now[0] - ready[0] - (nap_s - carried_s), 0)
                earlier, collector = collector, _GcCounters(stats, pending)
                # A full collection has a finding of its own, and is not the doing of the line that it stops.
                is_counted = not collector.ran_in_full_since(earlier)
                if is_counted and stack is not None and ready[0] - before[0] - carried_s > _HELD_UP_S:
                    held = _tick(stack, before, ready)
                    self._ticks.append(self._own_time.without_pauses(held, 0) if coarse else held)
                    sampled_s, before = sampled_s + ready[0] - before[0], ready
                tick = _tick(0, before, now)
                if coarse:  # such samples are for slow steps, which the machine's own pauses make too
                    tick = self._own_time.without_pauses(tick, nap_s)
                where, frames = self._where(state), _frames_of(threads, self._thread, self._outermost)
                stack = self._number(frames, *where) if is_counted and where and frames else None
                if stack is not None:
                    self._ticks.append(tick._replace(stack=stack))
                    sampled_s += tick.ms / 1e3
                    if slack:
                        slack.note(late_ms=(late_s - interval_s / 2) * 1e3, own_cpu_ms=(now[-1] - ready[-1]) * 1e3)
                before = now
                if is_over():
                    return
                if not where:  # `is_over` may have waited for the thread to have work again
                    before = [clock() for clock in self._clocks]

    def samples(self) -> Samples:
        ticks, stacks = list(self._ticks), list(self._stacks)  # in this order, as each may still be growing
        running, queued = (
            now - before for now, before in zip(self._scheduled_ns(), self._scheduled_before, strict=True)
        )
        return Samples([_line(*key) for key in list(self._lines)], stacks, ticks, 1 + queued / max(running, 1))

    def _move_to_next_tick(self, seconds: float, clocks: list[float]) -> list[float]:
        """Takes that long off the latest tick, and sets `clocks` back by as much, so that the next tick gets it."""
        if not seconds:
            return clocks
        tick = self._ticks[-1]
        wall, cpu, process = (ms * seconds / (tick.ms / 1e3) for ms in (tick.ms, tick.cpu_ms, tick.process_cpu_ms))
        self._ticks[-1] = Tick(tick.at_s, tick.stack, tick.ms - wall, tick.cpu_ms - cpu, tick.process_cpu_ms - process)
        return [clock - ms / 1e3 for clock, ms in zip(clocks, (wall, cpu, process, 0), strict=True)]

    def _scheduled_ns(self) -> list[int]:
        """How long the thread has run, and how long it has waited for a core. Only Linux says."""
        with suppress(FileNotFoundError, PermissionError, ProcessLookupError):
            return [int(ns) for ns in self._scheduler_file.read_text().split()[:2]]
        return [0, 0]

    def _number(self, frames: list[Frame], part: int, region: str | None) -> int:
        codes, numbers, _, offsets = zip(*frames, strict=True)
        frees = codes[0].co_code[max(offsets[0], 0)] in _FREEING
        key = (part, region, frees, numbers, *map(id, codes))  # hashing code itself is slow, and the job is waiting
        if key not in self._seen or part == Part.DATA_WAIT:  # its transforms may not have been known before
            self._seen[key] = self._describe(frames, part, region, frees), codes  # which keeps their ids in use
        return self._seen[key][0]

    def _describe(self, frames: list[Frame], part: int, region: str | None, frees: bool) -> int:
        lines = tuple(self._lines.setdefault(_key(frame), len(self._lines)) for frame in frames)
        transform, size = (
            self._pipelines.running([frame[0] for frame in frames]) if part == Part.DATA_WAIT else (None, None)
        )
        return self._stacks.setdefault(Stack(lines, part, region, transform, size, frees), len(self._stacks))


def _tick(stack: int, before: list[float], now: list[float]) -> Tick:
    wall_ms, cpu_ms, all_ms, own_ms = ((new - old) * 1e3 for new, old in zip(now, before, strict=True))
    return Tick(now[0], stack, wall_ms, cpu_ms, max(all_ms - own_ms, cpu_ms))


def compacted(samples: Samples, *, by_time: bool = False) -> Samples:
    """With one tick for each different stack, or stack and time, and only the lines and stacks that those need."""
    stacks: dict[Stack, int] = {}
    totals: dict[tuple[float, int], list[float]] = {}
    for tick in samples.ticks:
        key = (tick.at_s if by_time else 0.0, stacks.setdefault(samples.stacks[tick.stack], len(stacks)))
        totals[key] = [old + new for old, new in zip(totals.get(key, [0.0] * 3), tick[2:], strict=True)]
    places = {line: at for at, line in enumerate(dict.fromkeys(line for stack in stacks for line in stack.lines))}
    return replace(
        samples,
        lines=[samples.lines[line] for line in places],
        stacks=[replace(stack, lines=tuple(places[line] for line in stack.lines)) for stack in stacks],
        ticks=[Tick(*key, *times) for key, times in totals.items()],
    )


def stack_of(thread: int, outermost: str = "") -> list[Line]:
    """Where a thread stands now, innermost frame first."""
    return [_line(*_key(frame)) for frame in _frames_of(snapshot()[1], thread, outermost)]


def cpu_clock(thread: int) -> Callable[[], float]:
    """A thread's processor time. macOS and Windows give only that of the whole process."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    return partial(time.clock_gettime, time.pthread_getcpuclockid(thread))


def _frames_of(threads: dict[int, list[Frame]], thread: int, outermost: str) -> list[Frame]:
    frames = threads.get(thread, [])
    if frames and frames[0][0].co_name == torch_internals.RUNS_BACKWARD:
        # On a GPU, hooks and autograd functions run on autograd's own thread, while this one waits for it.
        started = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy")}
        frames = next((stack for other, stack in threads.items() if other not in started), []) + frames
    frames = frames[:_MAX_DEPTH]
    return list(itertools.takewhile(lambda frame: frame[0].co_name != outermost, frames)) if outermost else frames


def _key(frame: Frame) -> tuple[str, int, str, object]:
    code, number, names, _ = frame
    return code.co_filename, number or code.co_firstlineno, code.co_name, names.get("__name__")


def _line(file: str, number: int, function: str, module: object) -> Line:
    return Line(encodable(file), number, encodable(function), encodable(str(module)))
