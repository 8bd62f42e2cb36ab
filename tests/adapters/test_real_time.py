"""Whole jobs on real clocks. They assert only what a busy machine can't change."""

import gc
import time

import pytest
from jobs import Net, blamed, finding, fit, loader, warned

from lit_stallwatch import StallWatch


@pytest.mark.parametrize("stalled", [True, False], ids=["stalled", "healthy"])
def test_a_slow_loader_is_found_beside_real_work(stalled):
    # Load stretches each part by the processor time that it takes, so the healthy fetch keeps its tiny share.
    report = fit(Net(products=60), loader(30, fetch_ms=100 * stalled), watch=StallWatch())

    assert ("data_wait" in warned(report)) == stalled
    assert not stalled or finding(report, "data_wait")["saved_ms"] > 90


def test_a_tiny_job_with_lightnings_defaults_raises_no_warning(monkeypatch):
    # The subject is what Lightning's own bookkeeping costs, which the fake clock would hide. Processor time shows
    # it, and leaves out the turns of other processes.
    monkeypatch.setattr(time, "perf_counter", time.thread_time)
    gc.collect()  # so that no full collection is due for what earlier tests left
    options = {"enable_progress_bar": True, "enable_checkpointing": True, "logger": True, "max_epochs": 3}

    assert set(blamed(fit(data=loader(100), validation=loader(10), watch=StallWatch(), **options))) <= {"callback"}
