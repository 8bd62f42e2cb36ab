"""Runs a graph to its steady state."""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lit_stallwatch._replay.graph import Graph

# The host may run this many launches ahead of the device; then a launch blocks. Measured on an H100.
QUEUE_DEPTH = 1024
_LAPS = 3  # one to fill the queue, one to settle, and one to measure


class Moment(NamedTuple):
    """When one action happened."""

    began: float
    issued: float  # its host time is over
    released: float  # the queue or the device has let the host go on
    clock: float  # where the main stream will be once it has caught up with the host
    work_start: float
    work_end: float


@dataclass(frozen=True, slots=True)
class Outcome:
    lap_us: float
    moments: list[Moment]  # for every action of every lap, if asked for


def simulate(
    graph: Graph,
    host_us: Sequence[float],
    kernel_scales: Sequence[float],
    removed: Container[int | None] = (),
    *,
    record: bool = False,
) -> Outcome:
    """Both sequences have a value for each action. A scale of 0 takes its work away, and no other changes a copy.

    `removed` stalls wait for nothing, and copy at pinned speed.
    """
    free = [0.0] * graph.streams
    ends = [0.0] * graph.works
    queue: deque[float] = deque(maxlen=QUEUE_DEPTH)
    moments: list[Moment] = []
    host = host_before = device_before = start = end = 0.0
    for _ in range(_LAPS if graph.looped else 1):
        host_before, device_before = host, max(free)
        for action, us, scale in zip(graph.actions, host_us, kernel_scales, strict=True):
            began = host
            issued = host = host + us
            gone = action.stall in removed
            if work := action.work:
                if len(queue) == QUEUE_DEPTH and queue[0] > host:
                    host = queue[0]
                start = free[work.stream]
                for other in work.after:
                    start = max(start, ends[other])
                start += work.gap_us * (scale > 0)
                if start < host + graph.latency_us:  # calls of `max` would take much of this loop's time
                    start = host + graph.latency_us
                end = start + (work.pinned_us if gone else work.us) * (scale > 0 if action.bytes else scale)
                if end > free[work.stream]:
                    free[work.stream] = end
                ends[work.index] = free[work.stream]
                queue.append(end)
            if action.wait and not gone:
                for stream in action.streams:
                    host = max(host, free[stream])
                for other in action.awaited:
                    host = max(host, ends[other])
                host += action.tail_us
            if record:
                moments.append(Moment(began, issued, host, max(host, free[graph.main_stream]), start, end))
    return Outcome(max(host - host_before, max(free) - device_before), moments)
