import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from jobs import Batches, sleep
from torch.utils.data import DataLoader

from lit_stallwatch import Watcher
from lit_stallwatch._record import cores
from lit_stallwatch._record.reporting.reporter import Reporter


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(allowed, groups="0::/", **files):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
        monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        for name, text in {"own": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("allowed", "ranks_on_them", "expected"),
    [(64, 8, 8), (64, 1, 8), (8, 1, 8), (16, 8, 2), (32, 4, 8)],
    ids=["all", "before the others have joined", "its own", "shared with all", "a socket"],
)
def test_only_cores_that_ranks_share_are_divided(machine, allowed, ranks_on_them, expected):
    machine(allowed)

    assert cores.cores_per_rank(8, ranks_on_them) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/pod/job", {"pod/cpu.max": "800000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 4),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "600000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 32),
    ],
)
def test_a_control_groups_quota_counts(machine, groups, files, expected):
    machine(64, groups, **files)

    assert cores.cores_per_rank(2, 2) == expected


class Computed(Batches):
    def __getitem__(self, index):
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass
        return index


@pytest.mark.skipif(sys.platform != "linux" or torch.__version__ < "2.5", reason="needs workers that torch has named")
@pytest.mark.parametrize(("dataset", "least_ms", "most_ms"), [(Computed(40), 10, 25), (Batches(40, 30), 0, 8)])
def test_the_workers_pace_is_their_processor_time_for_a_batch(dataset, least_ms, most_ms):
    batches = iter(DataLoader(dataset, batch_size=None, num_workers=2))
    next(batches), next(batches)
    clock = cores.WorkerClock()
    for _ in range(30):
        next(batches)

    assert least_ms <= clock.batch_interval_ms(workers=2, batches=30) <= most_ms


@pytest.mark.parametrize(
    ("allowed", "threads", "loop_s", "others_s", "expected"),
    [
        (2, 2, 1.0, 0.25, True),  # most of a step loads data on one thread, and its operators then take both cores
        (2, 2, 1.0, 0.02, False),  # its operators are too small to use their threads
        (8, 4, 1.0, 3.0, False),
        (4, 1, 1.0, 2.5, True),  # another library's threads
        (1, 1, 0.7, 0.3, False),
    ],
)
def test_a_job_fills_the_cores_if_its_operators_do(machine, monkeypatch, allowed, threads, loop_s, others_s, expected):
    machine(allowed)
    readings = {"monotonic": 1.0, "process_time": loop_s + others_s, "thread_time": loop_s}
    clocks = SimpleNamespace(**{name: iter([0.0, value]).__next__ for name, value in readings.items()})
    monkeypatch.setattr(cores, "time", clocks)

    assert cores.BusyCores().fill_all(threads) == expected


@pytest.mark.parametrize("fills_the_cores", [True, False])
def test_steps_that_our_analysis_slows_are_not_held_against_the_job(fake_clock, monkeypatch, fills_the_cores):
    slowed, step = range(60, 80), 0
    monkeypatch.setattr(cores.BusyCores, "fill_all", lambda *_: fills_the_cores)
    monkeypatch.setattr(Reporter, "is_analysing", property(lambda _: slowed.start - 10 <= step < slowed.stop))

    with Watcher(wait=2, warmup=1, active=1) as watch:
        for step in watch.steps(range(150)):
            sleep(400 if step in slowed else 100)

    assert (watch.report().to_dict()["loops"]["train"]["step_ms"] < 101) == fills_the_cores
