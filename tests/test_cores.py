import os
import sys
import time

import pytest
import torch
from jobs import Batches
from torch.utils.data import DataLoader

from lit_stallwatch._record import cores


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
