"""The timer, with made-up clocks, and the window schedule."""

from types import SimpleNamespace

import numpy as np
import pytest

from lit_stallwatch._config import Options
from lit_stallwatch._model.steps import DEVICE, HOST, RETRIES, TIMING, Part
from lit_stallwatch._record.probe import AfterStep
from lit_stallwatch._record.probes.retries import RetryCounter
from lit_stallwatch._record.schedule import LoopPlan, Schedule
from lit_stallwatch._record.timer import StepTimer, WholeStepTimer


class Machine:
    """A host's clock, and a device that works through what it is given. Times are in milliseconds."""

    def __init__(self, record_ms=0):
        self.now = self.free = 0.0
        self.record_ms = record_ms
        self.pool, self.made, self.recorded = [], 0, 0

    def record(self):
        self.made += not self.pool
        self.recorded += 1
        self.now += self.record_ms
        event = self.pool.pop() if self.pool else Event(self)
        event.time = self.free = max(self.now, self.free)
        return event

    def release(self, events):
        self.pool += events

    def run(self, host_ms, device_ms=0):
        self.free = max(self.now, self.free) + device_ms
        self.now += host_ms


class Event:
    def __init__(self, machine):
        self.machine = machine

    def query(self):
        return self.time <= self.machine.now

    def elapsed_time(self, later):
        assert later.query(), "asking would wait for the device"
        return later.time - self.time


def run_steps(fetch_ms, steps, record_ms=0, kind=StepTimer):
    machine, rows = Machine(record_ms), []
    timer = kind(machine, lambda: machine.now / 1e3)
    for _ in range(steps):
        timer.begin(0, 0, slot=Part.DATA_WAIT)
        machine.run(fetch_ms)
        timer.switch(Part.FORWARD)
        machine.run(2, device_ms=20)
        machine.now = max(machine.now, machine.free - 100)  # the launch queue is full
        if drained := timer.drain():
            rows.append(drained.values)
    return np.concatenate(rows), machine


@pytest.mark.parametrize(("fetch_ms", "exposed_ms"), [(10, 0), (18, 0), (30, 12)])
def test_a_fetch_costs_only_what_the_device_waited(fetch_ms, exposed_ms):
    step = run_steps(fetch_ms, 20)[0][-1]

    assert step[HOST + Part.DATA_WAIT] == pytest.approx(fetch_ms)
    assert step[DEVICE + Part.DATA_WAIT] == pytest.approx(exposed_ms)
    assert step[DEVICE:HOST].sum() == pytest.approx(20 + exposed_ms)


@pytest.mark.parametrize(("fetch_ms", "step_ms"), [(10, 20), (30, 32)], ids=["device-bound", "host-bound"])
def test_one_event_for_each_step_is_enough_to_time_it_whole(fetch_ms, step_ms):
    rows, machine = run_steps(fetch_ms, 40, kind=WholeStepTimer)

    assert machine.recorded == 40
    assert rows[2:, DEVICE : DEVICE + len(Part)].sum(axis=1) == pytest.approx(step_ms)


def test_each_step_has_what_its_own_events_cost():
    rows, _ = run_steps(10, 20, record_ms=0.03)

    assert rows[:, TIMING] == pytest.approx(2 * 0.03, abs=1e-5)


def test_allocator_retries_just_before_the_last_step_ends_are_counted():
    timer, retries = StepTimer(), iter([0, 0, 3])
    counter = RetryCounter(SimpleNamespace(events=SimpleNamespace(retries=retries.__next__), timer=timer))
    for then in (AfterStep.STEP, AfterStep.GAP):
        timer.begin(0, 0)
        counter.end_step(then, whole=True)
    timer.begin(0, 0)

    assert timer.drain().values[:, RETRIES].tolist() == [0, 3]


def test_events_are_used_again():
    rows, machine = run_steps(10, 2000)

    assert (len(rows) > 1990, machine.made < 20) == (True, True)


def run_tiny_steps(steps, forward_ms, last=Part.OTHER, first=Part.FORWARD, *, syncs=True):
    """Steps of 1 ms on the host, the last of it a sync. Gives the rows, and how many events each step recorded."""
    machine, rows, events = Machine(), [], np.zeros(steps)
    timer = StepTimer(machine, lambda: machine.now / 1e3)
    for step in range(steps):
        before = machine.recorded
        timer.begin(0, 0, slot=Part.DATA_WAIT)
        machine.run(0.2)
        timer.switch(first)
        machine.run(0.6, device_ms=forward_ms(step))
        timer.switch(last)
        machine.run(0.2)
        machine.now = max(machine.now, machine.free * syncs)
        events[step] = machine.recorded - before
        if step % 100 == 99:
            rows.append(timer.drain().values)
    return np.concatenate(rows), events


def test_a_device_that_keeps_up_needs_one_event_for_several_short_steps():
    rows, events = run_tiny_steps(1000, lambda _: 0.1)

    assert (events[:100].mean(), events[100:].mean() < 0.4) == (3, True)
    assert rows[:, DEVICE:HOST] == pytest.approx(rows[:, HOST : HOST + len(Part)], abs=1e-4)


def test_the_events_come_back_once_the_device_falls_behind_even_if_a_sync_hides_that():
    rows, events = run_tiny_steps(1000, lambda step: 3 if step > 450 else 0.1)

    assert rows[600:, DEVICE + Part.FORWARD] == pytest.approx(3)
    assert events[600:].min() == 3


@pytest.mark.parametrize("at", range(250, 255))
def test_rare_work_in_steps_that_share_an_event_is_all_counted_and_none_as_data_wait(at):
    rows, _ = run_tiny_steps(400, lambda step: 50 if step == at else 0.1, syncs=False)

    assert rows[240:, DEVICE + Part.DATA_WAIT].max() == pytest.approx(0.2)
    assert rows[at : at + 6, DEVICE:HOST].sum() == pytest.approx(50, abs=6)


def test_rare_work_on_the_device_is_never_charged_to_the_callback_that_waits_for_it():
    rows, _ = run_tiny_steps(3000, lambda step: 50 if step % 300 == 250 else 0.1, last=Part.CALLBACKS)

    assert rows[250::300, DEVICE + Part.FORWARD] == pytest.approx(50)
    assert rows[:, DEVICE + Part.CALLBACKS].max() == pytest.approx(0.2)


@pytest.mark.parametrize("part", [Part.CALLBACKS, Part.LOGGING, Part.CHECKPOINT])
def test_rare_work_that_a_callback_queues_is_its_own_and_not_the_next_syncs(part):
    rows, _ = run_tiny_steps(3000, lambda step: 50 if step % 300 == 250 else 0.1, first=part)

    assert rows[250::300, DEVICE + part] == pytest.approx(50)


def test_nested_regions_count_their_own_time_only():
    machine = Machine()
    timer = StepTimer(clock=lambda: machine.now / 1e3)
    timer.begin(0, 0)
    for slot, ms in ((Part.OPTIMIZER, 1), (timer.slot(Part.CALLBACKS, "Mine"), 4), (None, 2), (None, 8)):
        timer.switch(slot, nested=slot is not None)
        machine.run(ms)
    timer.begin(0, 0)

    rows = timer.drain()

    assert rows.values[0, [DEVICE + Part.OPTIMIZER, DEVICE + Part.CALLBACKS, DEVICE + Part.OTHER]] == pytest.approx(
        [3, 4, 8]
    )
    assert rows.costs == [(0, "Mine", Part.CALLBACKS, pytest.approx(4))]


@pytest.mark.parametrize(
    ("plan", "span"),
    [
        (LoopPlan(), (15, 17, 22)),
        (LoopPlan(end=22), (15, 17, 22)),
        (LoopPlan(cycle=4), (15, 17, 25)),
        (LoopPlan(end=12), (7, 8, 12)),
        (LoopPlan(end=1), (0, 0, 1)),
        (LoopPlan(end=100, interruption=18), (18, 20, 25)),
    ],
)
def test_the_window_fits_what_is_known_of_the_loop(plan, span):
    schedule, step = Schedule(Options()), 0
    while (found := schedule.next_window(step, plan)).warm_from > step:
        step += 1

    assert (found.warm_from, found.first, found.end) == span
