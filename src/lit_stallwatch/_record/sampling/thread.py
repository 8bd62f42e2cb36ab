"""A thread that samples the loop's own."""

import threading
from functools import partial

from lit_stallwatch._record.sampling.pipelines import Pipelines
from lit_stallwatch._record.sampling.stacks import StackSampler
from lit_stallwatch._record.timer import StepTimer

_JOIN_S = 1.0  # a limit. The thread is woken, so it ends at once unless the machine is starved


class SamplingThread:
    """Made on the loop's thread. It raises RuntimeError if no thread can be started."""

    def __init__(self, timer: StepTimer, pipelines: Pipelines, *, coarse: bool = False) -> None:
        self.sampler = StackSampler(
            timer.slot_reader(), lambda slot: None if timer.in_gap else timer.key_of(slot), pipelines
        )
        self.error: Exception | None = None
        self._stopped = False
        self._running = threading.Lock()  # waiting for a plain lock runs no Python, which an Event's wait does
        self._running.acquire()
        self._thread = threading.Thread(target=self._sample, args=(coarse,), name="stallwatch-sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._running.release()
        if threading.current_thread() is not self._thread:  # a finaliser can run on any thread
            self._thread.join(_JOIN_S)

    def _sample(self, coarse: bool) -> None:
        try:
            self.sampler.run(partial(self._running.acquire, True), lambda: self._stopped, coarse=coarse)
        except Exception as error:
            self.error = error
