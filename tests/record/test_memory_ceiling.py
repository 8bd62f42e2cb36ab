"""When a step is cut off, given the process's memory at each poll. The memory and the clock are scripted."""

import gc
import threading
from types import SimpleNamespace

import pytest

from lit_stallwatch._record.probes.profiler import memory_ceiling

POLL_S = 0.05


@pytest.fixture
def cut_off_at(monkeypatch):
    def run(grown_mb, share_in_use=1):
        """The growth, in MB, at which the step is cut off. None if it isn't."""
        polls, seen, cuts = list(grown_mb), [0], []
        recording, over = threading.Event(), threading.Event()

        def resident_bytes(process):
            if recording.is_set() and polls:
                seen.append(polls.pop(0))
            elif recording.is_set():
                over.set()
            return seen[-1] << 20

        def cut_off(action):
            cuts.append(seen[-1])
            over.set()

        monkeypatch.setattr(memory_ceiling, "resident_bytes", resident_bytes)
        monkeypatch.setattr(memory_ceiling, "time", SimpleNamespace(monotonic=lambda: len(seen) * POLL_S))
        monkeypatch.setattr(memory_ceiling, "allocated_bytes", lambda: int(share_in_use * (seen[-1] << 20)))
        monkeypatch.setattr(memory_ceiling, "call_on_main_thread", cut_off)
        ceiling = memory_ceiling.MemoryCeiling()
        ceiling.record()
        recording.set()
        assert over.wait(60)
        ceiling.stop()
        return cuts[0] if cuts else None

    return run


@pytest.mark.parametrize(("mb_per_poll", "expected_mb"), [(5, 65), (15, 75), (25, 75)])
def test_steady_growth_is_cut_off_at_the_first_poll_over_the_ceiling(cut_off_at, mb_per_poll, expected_mb):
    assert cut_off_at(range(mb_per_poll, 250, mb_per_poll)) == expected_mb


@pytest.mark.parametrize(("share_in_use", "expected_mb"), [(0.01, None), (0.5, 130), (0, 70)])
def test_freed_blocks_do_not_count_where_the_allocator_tells_of_them(cut_off_at, share_in_use, expected_mb):
    assert cut_off_at(range(10, 250, 10), share_in_use) == expected_mb


def test_growth_with_pauses_is_cut_off_once_it_has_lasted(cut_off_at):
    assert cut_off_at([20, 20, 40, 40, 60, 60, 70, 70, 80, 80, 90]) == 80


@pytest.mark.parametrize(
    "grown_mb",
    [[0, 200, 400, 400, 400, 400, 400], [0, 150, 300, 0] * 4, [20, 40, 60, 60, 60, 60]],
    ids=["a quick allocation", "brief peaks", "under the ceiling"],
)
def test_the_step_goes_on(cut_off_at, grown_mb):
    assert cut_off_at(grown_mb) is None


@pytest.mark.parametrize("heap", ["in use", "unknown", "freed"])
@pytest.mark.parametrize(
    ("mb_per_step", "asked", "cycle", "steps"),
    [(3, 5, 1, 5), (7, 5, 1, 3), (12, 5, 1, 2), (12, 5, 4, 4), (12, 20, 1, 5), (40, 5, 1, 1)],
)
def test_a_window_of_large_steps_has_fewer(monkeypatch, mb_per_step, asked, cycle, steps, heap):
    recorded, allocated_per_step = 0, {"in use": mb_per_step << 20, "unknown": 0, "freed": 100_000}[heap]
    monkeypatch.setattr(memory_ceiling, "allocated_bytes", lambda: recorded * allocated_per_step)
    monkeypatch.setattr(memory_ceiling, "resident_bytes", lambda process: recorded * mb_per_step << 20)
    monkeypatch.setattr(memory_ceiling, "time", SimpleNamespace(monotonic=lambda: recorded))
    monkeypatch.setattr(memory_ceiling, "_POLL_S", 600)
    (ceiling := memory_ceiling.MemoryCeiling()).record()

    while recorded < asked and ceiling.has_room_after(recorded, asked, cycle):
        recorded += 1
    ceiling.stop()

    assert recorded == (asked if heap == "freed" else steps)


@pytest.mark.skipif(not memory_ceiling.allocated_bytes(), reason="needs the allocator of glibc 2.33 or later")
@pytest.mark.parametrize("block_bytes", [1 << 14, 1 << 26], ids=["in the heap", "mapped"])
def test_allocated_bytes_count_a_block_until_it_is_freed(block_bytes):
    gc.collect()
    before = memory_ceiling.allocated_bytes()
    blocks = [bytes(block_bytes) for _ in range((64 << 20) // block_bytes)]
    held = memory_ceiling.allocated_bytes()
    blocks.clear()

    assert (held - before, held - memory_ceiling.allocated_bytes()) == pytest.approx((64 << 20, 64 << 20), rel=0.2)
