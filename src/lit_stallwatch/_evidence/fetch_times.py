"""What fetching batches costs a loop."""

from dataclasses import dataclass

import numpy as np

from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._replay.changes import READY_FETCH_MS
from lit_stallwatch._statistics import MIN_STEPS_FOR_ONE_OFF, SPIKE_FLOOR_MS, without_one_off

# On taking a batch from a worker: for each tensor, and for mapping a large batch's shared memory.
_MAX_HAND_OVER_MS, _MAX_MAPPING_MS = 1.0, 5.0


@dataclass(frozen=True, slots=True)
class FetchTimes:
    """Means per step, in milliseconds."""

    step_ms: float
    host_ms: float
    exposed_ms: float
    burst_ms: float = 0.0  # the part of `exposed_ms` that comes in bursts
    burst_share: float = 0.0  # of steps
    has_workers: bool = False
    ready_ms: float = READY_FETCH_MS  # what the fetch of a batch that is waiting takes
    hand_over_ms: float = 0.0  # what taking a finished batch from a worker costs the loop

    @property
    def starved(self) -> bool:
        """Whether workers set the pace. Time that is saved elsewhere in the step then only makes the wait longer."""
        waiting_ms = min(self.exposed_ms, self.host_ms - self.hand_over_ms)
        return self.has_workers and waiting_ms > max(MIN_SAVING * self.step_ms, SPIKE_FLOOR_MS)

    def come_in_bursts(self, workers: int) -> bool:
        # Workers that are too slow deliver together, so one step in every few waits: that is no burst.
        return self.burst_ms > self.exposed_ms / 2 and self.burst_share < 0.7 / max(workers, 2)


def measure_fetches(loop: LoopTimes, ready_fetches_ms: Array, *, has_workers: bool) -> FetchTimes:
    """`ready_fetches_ms` are fetches that probably found their batch waiting. With very slow workers, none has."""
    entry, steady = loop.entry, loop.steady
    wait_ms = (loop.base[:, Part.DATA_WAIT] - loop.first_fetch_excess)[steady]
    host_ms = loop.host[steady, Part.DATA_WAIT]
    bursts = (loop.bursts & ~loop.first)[steady]
    if bursts.any() and len(bursts) >= 2 * MIN_STEPS_FOR_ONE_OFF:
        wait_ms, host_ms = without_one_off(wait_ms), without_one_off(host_ms)
    exposed_ms = float(wait_ms.mean(dtype=np.float64))
    burst_ms = max(exposed_ms - float(wait_ms[~bursts].mean()), 0.0) if bursts.any() and not bursts.all() else 0.0
    ready_ms = READY_FETCH_MS
    if entry.workers and entry.device == "cpu":
        # With no thread to pin them, the loop itself takes each tensor over from a worker, however many there are.
        ready_ms = min(float(np.median(host_ms)), _MAX_HAND_OVER_MS * (1 + (entry.batch_tensors or 1)))
    typical_ms = float(np.median(ready_fetches_ms)) if len(ready_fetches_ms) else 0.0
    hand_over_ms = typical_ms if typical_ms <= _MAX_MAPPING_MS + _MAX_HAND_OVER_MS * (entry.batch_tensors or 0) else 0.0
    fetch_ms, share = float(host_ms.mean(dtype=np.float64)), float(bursts.mean())
    return FetchTimes(loop.step_ms, fetch_ms, exposed_ms, burst_ms, share, has_workers, ready_ms, hand_over_ms)
