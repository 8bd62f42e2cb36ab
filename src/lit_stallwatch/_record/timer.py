"""Splits time into rows and parts, on the host's clock and the device's, and never waits for the device.

    host     |fetch......|forward..|backward|
    events   e           e         e        e     each completes when the device gets there
    device   ..last step's kernels|forward kernels...|backward kernels....|

A fetch that ends while the device still has work takes no time between its two events: it is hidden.

Where the device keeps up with the host, both clocks say the same, and steps are short enough for the events' cost to
matter. Most events are then left out, but for a few steps after each drain, which check that it still holds.
"""

import math
import time
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from lit_stallwatch._model.steps import (
    DEVICE,
    FLAGS,
    GAP,
    HOST,
    LOOP,
    NOT_A_PAUSE,
    PAUSES,
    RETRIES,
    TIMING,
    WIDTH,
    Array,
    Part,
)
from lit_stallwatch._model.trace import CORRECTS_LAST_MARK

# A part shorter than this gets no event of its own, unless it launches the step's work or borders the fetch.
_EVENT_AFTER_S = 50e-6
_ALWAYS_ENDED = (Part.DATA_WAIT, Part.FORWARD, Part.BACKWARD)
# While the device keeps up. These parts could otherwise be blamed for rare work that they only wait for, or get
# away with rare work that they queue.
_SPARE_EVENT_AFTER_S = 0.005
_FENCED = (Part.CALLBACKS, Part.LOGGING, Part.CHECKPOINT)
_CHECK_ROWS = 6
_KEPT_UP_ROWS = 50
_CLOCK_NOISE_MS, _CLOCKS_AGREE = 0.05, 0.02
_NAMED_FLOOR_MS = 0.25
_OTHER = int(Part.OTHER)


class Events(Protocol):
    def record(self) -> Any: ...
    def release(self, events: list[Any]) -> None: ...


@dataclass(frozen=True, slots=True)
class TimedRows:
    values: Array
    axis: Array  # each row's place on the logger's step axis
    costs: list[tuple[int, str, int, float]]  # (row, name, part, milliseconds)
    edges: Array  # when the host began each row, and ended the last


class StepTimer:
    """A slot is a part, or a named region within one. The unnamed slot of a part has the part's number."""

    def __init__(self, events: Events | None = None, clock: Callable[[], float] | None = None) -> None:
        self.on_switch: Callable[[int], None] | None = None
        self.rows: list[list[int]] = []  # first mark, loop, flags, axis, allocator retries, own nanoseconds
        self.own_s = 0.0  # that timing has taken of the row under way
        self._events, self._clock = events, clock or time.perf_counter
        self._keys: list[tuple[Part, str | None]] = [(part, None) for part in Part]
        self._always_ended = [part in _ALWAYS_ENDED for part in Part]
        self._fenced = [part in _FENCED for part in Part]
        self._slot = _OTHER
        self._stack: list[int] = []
        self._times: list[float] = []
        self._slots: list[int] = []
        self._stamps: dict[int, Any] = {}  # the event of each mark that has one
        self._stamp_from = math.inf
        self._thorough = False
        self._thorough_rows = math.inf  # that are still to come
        self._kept_up_rows, self._needed_rows = 0, _KEPT_UP_ROWS
        self._pauses: list[tuple[int, str, int, float]] = []

    def slot(self, part: Part, name: str | None = None) -> int:
        if (part, name) not in self._keys:
            self._keys.append((part, name))
            self._always_ended.append(part in _ALWAYS_ENDED)
            self._fenced.append(part in _FENCED)
        return self._keys.index((part, name))

    @property
    def running(self) -> tuple[Part, str | None]:
        return self._keys[self._slot]

    def begin(self, loop: int, flags: int, axis: int = 0, slot: int = _OTHER) -> None:
        """Ends the row under way, and starts the next in `slot`."""
        if self._events and self.rows:
            self.rows[-1][5], self.own_s = int(self.own_s * 1e9), 0.0
        self.rows.append([len(self._times), loop, flags, axis, 0, 0])
        self._stack.clear()
        if self._events:
            self._thorough_rows = math.inf if flags else self._thorough_rows - 1
            self._thorough, self._stamp_from = self._thorough_rows >= 0, -math.inf
        self.switch(slot)

    def switch(self, slot: int | None = None, nested: bool = False) -> None:
        """Moves to `slot`. If it is `nested`, a later call with no slot moves back."""
        if nested:
            self._stack.append(self._slot)
        if slot is None:
            slot = self._stack.pop() if self._stack else _OTHER
        now = self._clock()
        if self._thorough:
            needed = self._always_ended[self._slot] or not slot
        else:
            needed = self._fenced[slot] or self._fenced[self._slot]
        if needed or now > self._stamp_from:
            self._stamp(now)
        self._times.append(now)
        self._slots.append(slot)
        self._slot = slot
        if self.on_switch:
            self.on_switch(self._keys[slot][0])

    def relabel(self, loop: int | None = None, flags: int = 0) -> None:
        """Adds what was learnt only after the row under way had begun."""
        row = self.rows[-1]
        row[1], row[2] = row[1] if loop is None else loop, row[2] | flags

    def recast(self, part: Part, as_part: Part) -> None:
        """If the host has been in `part` since the last mark, it turns out to have been in `as_part`."""
        if self._slot == part:
            self._slot = self._slots[-1] = int(as_part)
            if self.on_switch:
                self.on_switch(as_part + CORRECTS_LAST_MARK)

    @property
    def in_gap(self) -> bool:
        return bool(self.rows[-1][2] & GAP)

    def add_retries(self, count: int) -> None:
        self.rows[-1][4] += count

    def add_pause(self, name: str, start: float, end: float) -> None:
        mark = max(bisect(self._times, start) - 1, 0)
        row = bisect(self.rows, mark, key=lambda head: head[0]) - 1
        self._pauses.append((row, name, int(self._keys[self._slots[mark]][0]), (end - start) * 1e3))

    def drain(self) -> TimedRows | None:
        """The rows that the device has got past."""
        done = next((row for row in range(len(self.rows) - 1, 0, -1) if self._reached(self.rows[row][0])), 0)
        if not done:
            return None
        heads = np.array(self.rows[: done + 1])
        marks = int(heads[-1, 0])
        times = np.array(self._times[: marks + 1])
        host_ms = np.diff(times) * 1e3
        device_ms = self._device_ms(host_ms) if self._events else host_ms
        slots = np.array(self._slots[:marks])
        row = np.repeat(np.arange(done), np.diff(heads[:, 0]))
        cell = row * len(Part) + np.array([part for part, _ in self._keys])[slots]

        values = np.zeros((done, WIDTH), np.float32)
        values[:, [LOOP, FLAGS, RETRIES]] = heads[:-1, [1, 2, 4]]
        values[:, TIMING] = heads[:-1, 5] / 1e6
        for column, ms in ((DEVICE, device_ms), (HOST, host_ms)):
            values[:, column : column + len(Part)] = np.bincount(cell, ms, done * len(Part)).reshape(done, -1)
        pauses, self._pauses = self._pauses, []
        costs = self._named_costs(row, slots, device_ms) + [pause for pause in pauses if pause[0] < done]

        if self._events:
            self._compare_clocks(host_ms, device_ms, heads[:, 0])
        del self._times[:marks], self._slots[:marks], self.rows[:done]
        self._stamps = {mark - marks: event for mark, event in self._stamps.items() if mark >= marks}
        for head in self.rows:
            head[0] -= marks
        self._pauses += [(at - done, name, part, ms) for at, name, part, ms in pauses if at >= done]
        return TimedRows(values, heads[:-1, 3], costs, times[heads[:, 0]])

    def detach(self) -> None:
        """Regions that are still open may yet be left. They no longer reach the device."""
        self._events = self.on_switch = None

    def forget(self) -> None:
        """Frees the events now. Left to the collector, they could be freed in a forked worker, which would crash."""
        self._stamps = {}

    def _stamp(self, now: float) -> None:
        if self._events and (event := self._events.record()) is not None:
            self._stamps[len(self._times)] = event
            self.own_s += self._clock() - now
        self._stamp_from = now + (_EVENT_AFTER_S if self._thorough else _SPARE_EVENT_AFTER_S)

    def _compare_clocks(self, host_ms: Array, device_ms: Array, first_marks: Array) -> None:
        excess = np.maximum(np.abs(device_ms - host_ms) - _CLOCK_NOISE_MS, 0) - _CLOCKS_AGREE * host_ms
        if excess.sum() > 0:
            # Work that the device gets only now and then must find the events in place the next time.
            self._needed_rows *= 8 if self._kept_up_rows >= self._needed_rows else 1
            self._kept_up_rows = 0
        else:
            self._kept_up_rows += len(first_marks) - 1
        checked = excess[: first_marks[: _CHECK_ROWS + 2][-1]].sum() <= 0
        self._thorough_rows = _CHECK_ROWS if checked and self._kept_up_rows >= self._needed_rows else math.inf

    def _reached(self, mark: int) -> bool:
        event = self._stamps.get(mark)
        return self._events is None or (event is not None and bool(event.query()))

    def _device_ms(self, host_ms: Array) -> Array:
        assert self._events
        stamps = {mark: event for mark, event in self._stamps.items() if mark <= len(host_ms)}
        at, events = np.array(list(stamps)), list(stamps.values())
        between = np.maximum([first.elapsed_time(second) for first, second in pairwise(events)], 0)
        self._events.release(events[:-1])
        # The short parts between two events keep their host time, as far as it fits. The last part gets the rest.
        device_ms = host_ms.copy()
        if len(between):
            device_ms[at[1:] - 1] = 0
            short = np.add.reduceat(device_ms, at[:-1])
            kept = np.minimum(short, between)
            device_ms[at[0] :] *= np.repeat(kept / np.maximum(short, 1e-9), np.diff(at))
            device_ms[at[1:] - 1] = between - kept
        return device_ms

    def _named_costs(self, row: Array, slots: Array, device_ms: Array) -> list[tuple[int, str, int, float]]:
        named = slots >= len(Part)
        totals = np.bincount(row[named] * len(self._keys) + slots[named], device_ms[named])
        costs = []
        for cell in np.flatnonzero(totals >= _NAMED_FLOOR_MS).tolist():
            part, name = self._keys[cell % len(self._keys)]
            stored = NOT_A_PAUSE * (name in PAUSES) + str(name)
            costs.append((cell // len(self._keys), stored, int(part), float(totals[cell])))
        return costs
