"""The host's time for each action, as it would be with no profiler."""

import numpy as np

from lit_stallwatch._model.steps import COMPUTE, Array, Part
from lit_stallwatch._replay.graph import Graph
from lit_stallwatch._replay.simulator import QUEUE_DEPTH

# What the profiler costs the host for each event that it records, where nothing better is known, and the range that a
# fit may reach. It covers the costs that were fitted on the hosts of H100s.
DEFAULT_EVENT_US, EVENT_US_RANGE = 2.0, (0.3, 8.0)
# What an event of the forward pass costs in a window with samples and shapes, against one of the backward pass, which
# runs no Python. The median of the jobs in which neither part waits, on H100s: they range from 1.1 to 2.
_SAMPLED_FORWARD_COST = 1.5
_MIN_OWN_SHARE = 0.15  # of an action's traced time, however many events it has
_MAX_CARRIED_COST_US = 50.0  # of the profiler's, from one action to the next
_MIN_EVENTS_TO_MEASURE = 100  # with fewer in a step, the profiler's cost is lost in the step's noise
_MAX_TIMER_US = 75.0  # a CUDA event that takes longer to record is waiting for room in the queue


class HostTimes:
    """`measured_ms` is each part's time on the host in steps that weren't profiled, or NaN where that is not known.

    A part in which the host never waits is scaled to that. In the others the measurement includes the waits,
    so it is only a ceiling, and a cost per event is taken off.
    """

    def __init__(self, graph: Graph, measured_ms: Array | None = None, *, sampled: bool = False) -> None:
        actions = graph.actions
        self._traced = np.array([action.host_us for action in actions])
        self._part = np.array([action.part for action in actions], int)
        costs = np.where(sampled & (self._part == Part.FORWARD), _SAMPLED_FORWARD_COST, 1.0)
        self._events = np.array([action.events for action in actions]) * costs
        self._step = np.array([action.step for action in actions], int)
        self._launches = np.array([action.work is not None for action in actions], bool)
        self._steps = graph.steps
        self.event_us, self.cost_measured = DEFAULT_EVENT_US, False
        self._known_us: dict[int, float] = {}
        self._at_most_us: dict[int, float] = {}
        if measured_ms is not None:
            drained = len({action.step for action in actions if action.wait and action.streams}) == graph.steps
            waiting = {action.part for action in actions if action.wait}
            self._measure(measured_ms * 1e3, waiting, drained and self._launches.sum() < QUEUE_DEPTH * graph.steps)

    @property
    def fetch_change_ms(self) -> float:
        """How much longer a fetch was in the trace than it was measured to be."""
        traced_us = float(self._traced[self._part == Part.DATA_WAIT].sum()) / self._steps
        return (traced_us - self._known_us.get(Part.DATA_WAIT, traced_us)) / 1e3

    def without_profiler(self, event_us: float) -> Array:
        times, carried = [], 0.0
        for traced, events in zip(self._traced.tolist(), self._events.tolist(), strict=True):
            # An event's cost falls partly on its way out, which is in the next action.
            wanted = traced - event_us * events - carried
            times.append(max(wanted, traced * _MIN_OWN_SHARE))
            carried = min(times[-1] - wanted, _MAX_CARRIED_COST_US)
        host = np.array(times)
        for part, us in self._known_us.items():
            mine = self._part == part
            if self._launches[mine].any() and part != Part.DATA_WAIT:
                host[mine] *= us * self._steps / max(host[mine].sum(), 1e-9)
            else:  # step by step, so that a burst or a checkpoint inside the window leaves no mark
                host[mine] *= us / np.maximum(np.bincount(self._step[mine], host[mine]), 1e-9)[self._step[mine]]
        for part, us in self._at_most_us.items():
            mine = self._part == part
            host[mine] *= min(us * self._steps / max(host[mine].sum(), 1e-9), 1)
        return host

    def without_timer(self, host: Array, ms: float) -> Array:
        """The timer takes `ms` of each step, where one part gives way to the next."""
        ends = self._part != np.roll(self._part, -1)
        taken = np.cumsum(ends) * min(ms * 1e3 * self._steps / max(ends.sum(), 1), _MAX_TIMER_US)
        # What an action is too short to give comes from those after it.
        return np.diff(np.maximum.accumulate(np.r_[0, np.cumsum(host) - taken]))

    def _measure(self, measured_us: Array, waiting: set[int], queue_has_room: bool) -> None:
        traced = np.bincount(self._part, self._traced, len(Part)) / self._steps
        events = np.bincount(self._part, self._events, len(Part)) / self._steps
        self._at_most_us = {part: float(measured_us[part]) for part in waiting if measured_us[part] > 0}
        for part in set(self._part.tolist()) - waiting:
            # Where a part took longer with no profiler, its launches may have waited for room in the queue.
            quiet = part == Part.DATA_WAIT or not self._launches[self._part == part].any()
            unqueued = queue_has_room or (quiet and part not in COMPUTE)
            if 0 <= measured_us[part] <= (np.inf if unqueued else traced[part]):
                self._known_us[part] = float(measured_us[part])

        def cost(parts: list[Part]) -> float:
            return float((traced[parts] - measured_us[parts]).sum() / max(events[parts].sum(), 1))

        compute = [part for part in COMPUTE if part in self._known_us]
        # A part that waits shows too low a cost. So where it shows a higher one than the others, it hardly waited.
        least = cost(compute) if compute else DEFAULT_EVENT_US
        compute += [part for part in COMPUTE if part in self._at_most_us and cost([part]) > least]
        if events[compute].sum() >= _MIN_EVENTS_TO_MEASURE:
            self.event_us, self.cost_measured = float(np.clip(cost(compute), *EVENT_US_RANGE)), True
