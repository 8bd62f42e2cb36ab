from types import SimpleNamespace

import pytest

from lit_stallwatch._model.steps import GAP, Part
from lit_stallwatch._record.probes.sampler import LoopSampler
from lit_stallwatch._record.sampling.stacks import FINE_S, SPARSE_S
from lit_stallwatch._record.timer import StepTimer


@pytest.mark.parametrize(
    ("on_gpu", "workers", "fetch_s", "interval_s"),
    [(True, 0, 1, SPARSE_S), (True, 0, 9, FINE_S), (True, 2, 9, SPARSE_S), (False, 0, 1, FINE_S)],
)
def test_a_loop_on_a_gpu_is_sampled_finely_only_where_it_makes_slow_batches(on_gpu, workers, fetch_s, interval_s):
    now_s = [0.0]
    timer, sampler = StepTimer(clock=lambda: now_s[0]), LoopSampler(SimpleNamespace(events=on_gpu))
    for loop, flags, wait_s in [(1, 0, fetch_s), (1, GAP, 50), (0, 0, 50), (1, GAP, 50)] * 3:
        timer.begin(loop, flags, slot=Part.DATA_WAIT)
        now_s[0] += wait_s
        timer.switch(Part.FORWARD)
        now_s[0] += 10

    sampler.drain(timer.drain())

    assert sampler._interval_s(SimpleNamespace(number=1, entry=SimpleNamespace(workers=workers))) == interval_s
