"""A leak on the host, told from an allocator that is still filling its heap."""

import numpy as np
import pytest

from lit_stallwatch._findings.memory import leak_per_step

# MiB in 60 steps of examples/train.py with a fused optimizer and two workers. It levels off at about 420.
STEPS, WINDOWS = np.r_[3:15:3, 24:60:3], [17]
HEALTHY = [
    [282.8, 273.3, 283.4, 283.4, 297.6, 297.9, 317.4, 317.4, 317.5, 337, 327.3, 327.3, 337, 337, 337.1, 346.8],
    [282.8, 273.2, 274.4, 293.9, 307.3, 317.2, 307.5, 307.5, 327, 336.8, 336.8, 336.8, 336.8, 336.8, 346.6, 366.1],
    [283.1, 273.5, 283.6, 293.4, 285.8, 295.6, 305.3, 305.6, 315.3, 334.8, 344.6, 364.1, 373.9, 393.4, 403.2, 413],
]


def on_the_host(steps, used_mib):
    return leak_per_step(steps, np.asarray(used_mib), WINDOWS, counts_freed_blocks=True)


@pytest.mark.parametrize("used_mib", HEALTHY)
def test_a_heap_that_fills_in_lumps_is_no_leak_and_hides_no_large_one(used_mib):
    assert on_the_host(STEPS, used_mib) is None
    assert on_the_host(STEPS, used_mib + 20 * STEPS) == pytest.approx(20, abs=5)


@pytest.mark.parametrize("lump_mib", [2, 10, 30])
def test_no_order_of_lumps_is_a_leak(lump_mib):
    lumps = np.random.default_rng(0).choice([-1, 0, 1, 2], (500, len(STEPS)), p=[0.15, 0.35, 0.3, 0.2])

    assert not any(on_the_host(STEPS, 300 + lump_mib * each.cumsum()) for each in lumps)


def test_a_small_even_leak_is_found_in_a_short_run():
    assert on_the_host(STEPS, 300 + 0.5 * STEPS) == 0.5


@pytest.mark.parametrize("leak_mib", [0, 0.2])
def test_a_long_run_shows_a_leak_through_wide_swings(leak_mib):
    steps = np.arange(0, 10_000, 10)
    swings = np.random.default_rng(0).uniform(0, 130, len(steps))

    assert (on_the_host(steps, 300 + swings + leak_mib * steps) or 0) == pytest.approx(leak_mib, rel=0.2)


def test_the_gpu_counts_only_live_tensors_so_uneven_growth_there_is_a_leak():
    assert leak_per_step(STEPS, np.array(HEALTHY[0]), WINDOWS, counts_freed_blocks=False)
