"""A clock that only the job moves, so that step times are exact whatever else the machine is doing.

It stands in for `time.perf_counter`, which times the steps. Time limits use `time.monotonic` and a trace has the
profiler's own clock, so both stay real.

Samples of Python stacks are left empty. They are in real time, where a stall that is planted on this clock takes none,
and any pause of the machine would pass for it. Test them in real time, or from written samples.
"""

import time
from unittest.mock import patch

from lit_stallwatch._model.samples import Samples
from lit_stallwatch._record.sampling.stacks import StackSampler

_REAL = time.perf_counter
_TICK_S = 1e-6  # for each reading: no part of a step takes no time at all


class FakeClock:
    def __init__(self):
        self.began = self.now = _REAL()
        self.running = False
        self._no_samples = patch.object(StackSampler, "samples", lambda _: Samples([], [], []))

    def __call__(self):
        if not self.running:  # a module that was imported during a test may have kept it
            return _REAL()
        self.now += _TICK_S
        return self.now

    def start(self):
        time.perf_counter, self.running = self, True
        self._no_samples.start()
        return self

    def stop(self):
        time.perf_counter, self.running = _REAL, False
        self._no_samples.stop()


def sleep(ms):
    """Lets time pass: on the fake clock, if one is running."""
    if not ms:
        return
    if isinstance(clock := time.perf_counter, FakeClock):
        clock.now += ms / 1e3
    else:
        time.sleep(ms / 1e3)


def wait_for_slowest_rank(*_):
    """What a collective does to real clocks: each rank's moves on to that of the last to arrive."""
    import torch

    clock = time.perf_counter
    elapsed = torch.tensor(clock.now - clock.began, dtype=torch.float64)
    torch.distributed.all_reduce(elapsed, torch.distributed.ReduceOp.MAX)
    clock.now = max(clock.now, clock.began + elapsed.item())


def eventually(action, limit_s=300):
    """Its first result that is true. The limit is only there to end a test that has failed."""
    deadline = time.monotonic() + limit_s
    while not (result := action()):
        assert time.monotonic() < deadline, f"still false after {limit_s} s"
        time.sleep(0.1)
    return result
