"""When the sampler wakes, and what time it gives each sample. Its clocks here are fake."""

import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.sampling.stacks import StackSampler

# Of one sample, in milliseconds: the time that passes, and the processor time of the job, of both, and of the sampler.
CALM = (1.1, 1.0, 1.1, 0.1)
LOCK_KEPT = (9.0, 9.0, 17.0, 8.0)
CROWDED = (30.0, 1.0, 5.0, 4.0)
PAUSED = (30.0, 1.0, 1.1, 0.1)
COARSE_CLOCK = (1.1, 0.0, 10.0, 10.0)


def stays_prompt(samples):
    sampler, left, clocks = StackSampler(int, lambda _: (Part.FORWARD, None), None), list(samples), [0.0] * 4
    sampler._clocks = tuple(lambda at=at: clocks[at] for at in range(4))

    def nap(_):
        clocks[:] = [now + ms / 1e3 for now, ms in zip(clocks, left.pop(0), strict=True)]

    def sample():
        sampler.run(nap, lambda: not left)
        return int(Path(f"/proc/{threading.get_native_id()}/timerslack_ns").read_text()) == 10_000

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(sample).result()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lengthens short waits")
@pytest.mark.parametrize(
    ("samples", "prompt"),
    [
        pytest.param([CALM] * 20, True, id="calm"),
        pytest.param([PAUSED] * 20, True, id="late without spinning"),
        pytest.param([COARSE_CLOCK] * 20, True, id="a coarse processor clock"),
        pytest.param(([CALM] * 50 + [LOCK_KEPT]) * 6, True, id="a long call now and then"),
        pytest.param([LOCK_KEPT] * 2, False, id="long calls"),
        pytest.param([CROWDED] * 2, False, id="short of cores"),
        pytest.param([CALM] * 300 + [CROWDED] * 4, False, id="short of cores after a calm stretch"),
    ],
)
def test_the_sampler_stays_prompt_until_it_spins(samples, prompt):
    assert stays_prompt(samples) == prompt


@pytest.mark.parametrize(("call_ms", "line_ms"), [(2.4, 0.3), (2.4, 0.7), (1.0, 0.25), (0.2, 0.2), (2.0, 6.0)])
def test_a_line_after_a_call_that_keeps_the_lock_gets_its_share(call_ms, line_ms):
    """The two take turns. A sample that is due during the call has to wait for its end."""
    now_s, running, cycle_s = [0.0], [None], (call_ms + line_ms) / 1e3
    sampler = StackSampler(lambda: running[0], lambda name: (Part.FORWARD, name), None)
    sampler._clocks = (lambda: now_s[0],) * 3 + (lambda: 0.0,)

    def nap(seconds):
        now_s[0] += seconds
        left_s = call_ms / 1e3 - now_s[0] % cycle_s
        running[0] = "call" if left_s > 0 else "line"
        now_s[0] += max(left_s, 0) + 1e-9

    with ThreadPoolExecutor(1) as thread:
        thread.submit(sampler.run, nap, lambda: now_s[0] > 0.45).result()

    samples, ms = sampler.samples(), Counter()
    for tick in samples.ticks:
        ms[samples.stacks[tick.stack].region] += tick.ms
        assert tick.cpu_ms == pytest.approx(tick.ms)
    assert ms.total() == pytest.approx(now_s[0] * 1e3)
    assert ms["line"] / ms.total() == pytest.approx(line_ms / (call_ms + line_ms), abs=0.04)
