"""A thread that samples the loop's own."""

import threading
from functools import partial

from lit_stallwatch._record.sampling.pipelines import Pipelines
from lit_stallwatch._record.sampling.stacks import StackSampler
from lit_stallwatch._record.timer import StepTimer

_JOIN_LIMIT_S = 1.0  # the thread is woken, so it ends at once unless the machine is starved


class SamplingThread:
    """Made on the loop's thread. It raises RuntimeError if no thread can be started."""

    def __init__(self, timer: StepTimer, pipelines: Pipelines, every_s: float) -> None:
        self._timer, self._gaps = timer, timer.gaps
        self.sampler = StackSampler(timer.slot_reader(), self._where, pipelines)
        self.sampler.every_s = every_s
        self.error: Exception | None = None
        self._stopped = False
        self._running = threading.Lock()  # waiting for a plain lock runs no Python, which an Event's wait does
        self._running.acquire()
        self._thread = threading.Thread(target=self._sample, name="stallwatch-sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._running.release()
        if threading.current_thread() is not self._thread:  # a finaliser can run on any thread
            self._thread.join(_JOIN_LIMIT_S)

    def _where(self, slot: int) -> tuple[int, str | None] | None:
        """A sample stands for all the time since the last, so it is left out if any of that was between steps."""
        before, self._gaps = self._gaps, self._timer.gaps
        return None if self._timer.in_gap or before != self._gaps else self._timer.key_of(slot)

    def _sample(self) -> None:
        try:
            self.sampler.run(partial(self._running.acquire, True), lambda: self._stopped)
        except Exception as error:
            self.error = error
