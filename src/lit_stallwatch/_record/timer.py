"""Splits time into rows and parts, on the host's clock and the device's, and never waits for the device.

    host     |fetch......|forward..|backward|
    events   e           e         e        e     each completes when the device gets there
    device   ..last step's kernels|forward kernels...|backward kernels....|

A fetch that ends while the device still has work takes no time between its two events: it is hidden.

Where the device keeps up with the host, both clocks agree, and steps are short enough for the events' cost to matter.
Most events are then left out. A few steps after each `drain` still get them all, to check that the clocks still agree.
"""

import math
import time
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from lit_stallwatch._model import steps
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._model.trace import CORRECTS_LAST_MARK

# A part shorter than this gets no event of its own, unless it launches the step's work or borders the fetch.
# Recording an event takes 10 to 35 µs in a real step on an H100, about as long as such a part.
_EVENT_AFTER_S = 50e-6
_ALWAYS_ENDED = (Part.DATA_WAIT, Part.FORWARD, Part.BACKWARD)
_SPARSE_EVENT_AFTER_S = 0.005  # while the device keeps up. Events then cost under 1% of the time
# These parts get an event on each side even then. Otherwise they could be blamed for rare device work that they only
# wait for, or escape the blame for rare work that they queue.
_EVENTS_ON_BOTH_SIDES = (Part.CALLBACKS, Part.LOGGING, Part.CHECKPOINT)
_CHECK_ROWS = 6  # after each drain, which get every event
_KEPT_UP_ROWS, _BACK_OFF_FACTOR = 50, 8  # for how many rows the clocks must agree before events are left out
# The clocks agree if they differ by no more than this noise for each part, plus this share of the time.
_CLOCK_NOISE_MS, _CLOCK_NOISE_SHARE = 0.05, 0.02
RECENT_STEPS = 100  # from which a loop's usual step is taken
_OTHER, _DATA_WAIT = int(Part.OTHER), int(Part.DATA_WAIT)
# The places in a row of `StepTimer.rows`. The last has the nanoseconds that were spent on timing it.
_FIRST_MARK, _LOOP, _FLAGS, _AXIS, _RETRIES, _OWN_NS = range(6)


class Events(Protocol):
    def record(self) -> Any: ...
    def release(self, events: list[Any]) -> None: ...


@dataclass(frozen=True, slots=True)
class TimedRows:
    values: Array
    axis: Array  # each row's position on the logger's step axis
    costs: list[tuple[int, str, int, float]]  # (row, name, part, milliseconds)
    first: int  # the number of the first row, counted from the start of the stage
    edges: Array  # the host's time at the start of each row, and at the end of the last

    def steps_by_loop(self) -> dict[int, Array]:
        """The rows that are no gaps, by the number of their loop."""
        rows = self.values[self.values[:, steps.FLAGS].astype(int) & steps.GAP == 0]
        return {int(loop): rows[rows[:, steps.LOOP] == loop] for loop in set(rows[:, steps.LOOP].tolist())}


class StepTimer:
    """Times each row (a step, or a gap between steps) by the slots that the host passes through.

    A slot is a part, or a named region within a part. A part's unnamed slot has the part's own number. A mark is the
    moment of a switch from one slot to the next.
    """

    def __init__(self, events: Events | None = None, clock: Callable[[], float] | None = None) -> None:
        self.on_switch: Callable[[int], None] | None = None
        self.rows: list[list[int]] = []
        self.gaps = 0  # begun so far
        self.own_s = 0.0  # the time spent on recording events in the current row
        self._events, self._clock = events, clock or time.perf_counter
        self._keys: list[tuple[Part, str | None]] = []
        # By slot. The first two are for rows that get every event, and the third for the others.
        self._always_ended, self._is_fetch, self._events_on_both_sides = list[bool](), list[bool](), list[bool]()
        self._event_on_leaving = self._event_on_entering = self._events_on_both_sides
        for part in Part:
            self.slot(part)
        self._slot, self._drained = _OTHER, 0
        self._stack: list[int] = []
        self._times: list[float] = []
        self._slots: list[int] = []
        self._mark_events: dict[int, Any] = {}  # the CUDA event of each mark that has one
        self._next_event_due, self._last_event_at = math.inf, -math.inf
        self._all_events = False
        self._rows_with_all_events = math.inf  # how many of the coming rows get every event
        self._kept_up_rows, self._needed_rows = 0, _KEPT_UP_ROWS
        self._pauses: list[tuple[int, str, int, float]] = []
        self._corrections_ms: dict[int, float] = {}  # by row, counted from the start of the stage

    def slot(self, part: Part, name: str | None = None) -> int:
        """Returns the number of the slot for a part, or for a named region in it, and adds the slot if it is new."""
        if (part, name) not in self._keys:
            self._keys.append((part, name))
            self._always_ended.append(part in _ALWAYS_ENDED)
            self._is_fetch.append(part is Part.DATA_WAIT and name is None)
            self._events_on_both_sides.append(part in _EVENTS_ON_BOTH_SIDES)
        return self._keys.index((part, name))

    @property
    def running(self) -> tuple[Part, str | None]:
        return self._keys[self._slot]

    @property
    def rows_begun(self) -> int:
        return self._drained + len(self.rows)

    @property
    def step_number(self) -> int:
        """The current row's place on the logger's step axis."""
        return self.rows[-1][_AXIS]

    def key_of(self, slot: int) -> tuple[Part, str | None]:
        return self._keys[slot]

    def slot_reader(self) -> Callable[[], int]:
        """Gives the slot that the host is in, and runs no Python code to do so."""
        return partial(getattr, self, "_slot")

    def begin(self, loop: int, flags: int, axis: int = 0, slot: int = _OTHER) -> None:
        """Ends the current row, and starts the next one in `slot`."""
        if self._events and self.rows:
            self.rows[-1][_OWN_NS], self.own_s = int(self.own_s * 1e9), 0.0
        self.rows.append([len(self._times), loop, flags, axis, 0, 0])
        self._stack.clear()
        self.gaps += flags & steps.GAP
        if self._events:
            self._rows_with_all_events = math.inf if flags else self._rows_with_all_events - 1
            had_all_events, self._all_events, now = self._all_events, self._rows_with_all_events >= 0, self._clock()
            if had_all_events != self._all_events:
                self._event_on_leaving = self._always_ended if self._all_events else self._events_on_both_sides
                self._event_on_entering = self._is_fetch if self._all_events else self._events_on_both_sides
            # Very short steps share an event. It is at the start of one, so that no fetch gets the others' device time.
            shares = not (had_all_events or self._all_events) and now < self._last_event_at + _SPARSE_EVENT_AFTER_S
            self._next_event_due = now + _SPARSE_EVENT_AFTER_S if shares else -math.inf
        self.switch(slot)

    def switch(self, slot: int | None = None, nested: bool = False) -> None:
        """Moves to `slot`. If it is `nested`, a later call with no slot moves back."""
        if nested:
            self._stack.append(self._slot)
        if slot is None:
            slot = self._stack.pop() if self._stack else _OTHER
        now = self._clock()
        if self._events and (
            now > self._next_event_due or self._event_on_leaving[self._slot] or self._event_on_entering[slot]
        ):
            self._record_event(now)
        self._times.append(now)
        self._slots.append(slot)
        self._slot = slot
        if self.on_switch:
            self.on_switch(self._keys[slot][0])

    def relabel(self, loop: int | None = None, flags: int = 0) -> None:
        """Sets the current row's loop, or adds to its flags, when those become known only after it has begun."""
        row = self.rows[-1]
        row[_LOOP], row[_FLAGS] = row[_LOOP] if loop is None else loop, row[_FLAGS] | flags

    def recast(self, part: int, as_part: int) -> None:
        """If the host has been in `part` since the last mark, books that time to `as_part` instead."""
        if self._slot == part:
            self._slot = self._slots[-1] = int(as_part)
            if self.on_switch:
                self.on_switch(as_part + CORRECTS_LAST_MARK)

    @property
    def in_gap(self) -> bool:
        return bool(self.rows[-1][_FLAGS] & steps.GAP)

    def is_past_fetch(self) -> bool:
        """Whether the host is in a step, and in another part of it than the wait for data."""
        return self._slot != _DATA_WAIT and not self.in_gap

    def correct(self, ms: float) -> None:
        """Adds time that passed before the current row began. Below 0, takes out time that was a later row's."""
        row = self.rows_begun - 1
        self._corrections_ms[row] = self._corrections_ms.get(row, 0.0) + ms

    def add_retries(self, count: int) -> None:
        self.rows[-1][_RETRIES] += count

    def add_pause(self, name: str, start: float, end: float) -> None:
        mark = max(bisect(self._times, start) - 1, 0)
        row = bisect(self.rows, mark, key=lambda head: head[_FIRST_MARK]) - 1
        self._pauses.append((row, name, int(self._keys[self._slots[mark]][0]), (end - start) * 1e3))

    def drain(self) -> TimedRows | None:
        """Removes and returns the rows that the device has finished, or None if there are none yet."""
        done = next((row for row in range(len(self.rows) - 1, 0, -1) if self._device_has_begun(row)), 0)
        if not done:
            return None
        heads = np.array(self.rows[: done + 1])
        marks = int(heads[-1, _FIRST_MARK])
        times = np.array(self._times[: marks + 1])
        host_ms = np.diff(times) * 1e3
        device_ms = self._device_ms(host_ms) if self._events else host_ms
        slots = np.array(self._slots[:marks])
        row = np.repeat(np.arange(done), np.diff(heads[:, _FIRST_MARK]))
        cell = row * len(Part) + np.array([part for part, _ in self._keys])[slots]

        values = np.zeros((done, steps.WIDTH), np.float32)
        values[:, [steps.LOOP, steps.FLAGS, steps.RETRIES]] = heads[:-1, [_LOOP, _FLAGS, _RETRIES]]
        values[:, steps.TIMING], values[:, steps.NUMBER] = heads[:-1, _OWN_NS] / 1e6, heads[:-1, _AXIS] + 1
        for column, ms in ((steps.DEVICE, device_ms), (steps.HOST, host_ms)):
            values[:, column : column + len(Part)] = np.bincount(cell, ms, done * len(Part)).reshape(done, -1)
        for number in [number for number in self._corrections_ms if number < self._drained + done]:
            _correct(values[number - self._drained], self._corrections_ms.pop(number))
        pauses, self._pauses = self._pauses, []
        costs = self._named_costs(row, slots, device_ms) + [pause for pause in pauses if pause[0] < done]

        if self._events:
            self._compare_clocks(host_ms, device_ms, heads[:, _FIRST_MARK])
        del self._times[:marks], self._slots[:marks], self.rows[:done]
        self._mark_events = {mark - marks: event for mark, event in self._mark_events.items() if mark >= marks}
        self._drained += done
        for head in self.rows:
            head[_FIRST_MARK] -= marks
        self._pauses += [(at - done, name, part, ms) for at, name, part, ms in pauses if at >= done]
        return TimedRows(values, heads[:-1, _AXIS], costs, self._drained - done, times[heads[:, _FIRST_MARK]])

    def detach(self) -> None:
        """Stops recording events and calling `on_switch`. Regions that are still open can be left safely afterwards."""
        self._events = self.on_switch = None

    def forget(self) -> None:
        """Frees the events now. The garbage collector might free them in a forked worker, which would crash it."""
        self._mark_events = {}

    def _record_event(self, now: float) -> None:
        if self._events and (event := self._events.record()) is not None:
            self._mark_events[len(self._times)] = event
            self.own_s += self._clock() - now
        self._last_event_at = now
        self._next_event_due = now + (_EVENT_AFTER_S if self._all_events else _SPARSE_EVENT_AFTER_S)

    def _compare_clocks(self, host_ms: Array, device_ms: Array, first_marks: Array) -> None:
        """Decides from these rows whether the device keeps up with the host, so that events can be left out."""
        excess = np.maximum(np.abs(device_ms - host_ms) - _CLOCK_NOISE_MS, 0) - _CLOCK_NOISE_SHARE * host_ms
        if excess.sum() > 0:
            # If events were being left out, the device gets work only now and then, so wait longer before leaving them
            # out again.
            self._needed_rows *= _BACK_OFF_FACTOR if self._kept_up_rows >= self._needed_rows else 1
            self._kept_up_rows = 0
        else:
            self._kept_up_rows += len(first_marks) - 1
        checked = excess[: first_marks[: _CHECK_ROWS + 2][-1]].sum() <= 0
        self._rows_with_all_events = _CHECK_ROWS if checked and self._kept_up_rows >= self._needed_rows else math.inf

    def _device_has_begun(self, row: int) -> bool:
        event = self._mark_events.get(self.rows[row][_FIRST_MARK])
        return self._events is None or (event is not None and bool(event.query()))

    def _device_ms(self, host_ms: Array) -> Array:
        """Returns the device's time from each mark to the next, and releases the events that it has read."""
        assert self._events
        stamps = {mark: event for mark, event in self._mark_events.items() if mark <= len(host_ms)}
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
        """Returns (row, name, part, milliseconds) for each named region that took long enough to be stored."""
        named = slots >= len(Part)
        totals = np.bincount(row[named] * len(self._keys) + slots[named], device_ms[named])
        costs = []
        for cell in np.flatnonzero(totals >= steps.NAMED_FLOOR_MS).tolist():
            part, name = self._keys[cell % len(self._keys)]
            stored = f"{steps.NOT_A_PAUSE}{name}" if name in steps.HOST_PAUSES else str(name)
            costs.append((cell // len(self._keys), stored, int(part), float(totals[cell])))
        return costs


class WholeStepTimer(StepTimer):
    """Records an event only as a row begins. That costs least, and a row's time is right, but not its parts'."""

    def _record_event(self, now: float) -> None:
        if len(self._times) == self.rows[-1][_FIRST_MARK]:
            super()._record_event(now)


def _correct(row: Array, ms: float) -> None:
    for parts in (row[column : column + len(Part)] for column in (steps.DEVICE, steps.HOST)):
        if ms > 0:
            parts[Part.FORWARD] += ms
        else:
            parts *= max(1 + ms / max(float(parts.sum()), 1e-9), 0)
