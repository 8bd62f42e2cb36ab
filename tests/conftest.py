import logging
import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
from clocks import FakeClock
from jobs import ROOT

from lit_stallwatch._torch.versions import PROFILE_HOOK_IS_HARMLESS

pytest_plugins = ["pytester"]
torch.set_num_threads(1)
if sys.platform == "linux":  # as before Python 3.14. The tests of other ways to start workers name them
    multiprocessing.set_start_method("fork", force=True)


def pytest_collection_modifyitems(items):
    gpu = torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("gpu") and not gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("observes") and not PROFILE_HOOK_IS_HARMLESS:
            item.add_marker(pytest.mark.skip(reason="needs Python 3.11"))
        if item.get_closest_marker("no_gpu") and gpu:
            item.add_marker(pytest.mark.skip(reason="tests the simulation: run it with CUDA_VISIBLE_DEVICES="))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fake_clock(request):
    """Time passes only in `sleep`, which returns at once."""
    clock = FakeClock()
    if not request.node.get_closest_marker("real_time"):
        clock.start()
    yield
    clock.stop()


@pytest.fixture
def other_tests_hidden(request, monkeypatch):
    """Advice goes by all the source that a job has imported, which would include every test and benchmark."""
    used = {
        getattr(each, "__module__", None) or getattr(each, "__name__", "") for each in vars(request.module).values()
    }
    for name, module in list(sys.modules.items()):
        file = Path(vars(module).get("__file__") or "") if type(module) is type(sys) else Path()
        is_ours = file.is_relative_to(ROOT / "tests") or file.is_relative_to(ROOT / "benchmarks")
        if is_ours and name not in used and module is not request.module:
            monkeypatch.delitem(sys.modules, name)


@pytest.fixture(autouse=True)
def time_to_read_all_source(monkeypatch):
    """With every test imported, a slow host would use up what a job allows."""
    monkeypatch.setattr("lit_stallwatch._record.datasets.syntax._BUDGET_S", 60)


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """They do by default, until something is compiled."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def no_hidden_failure(request, caplog):
    """StallWatch swallows its own failures, so every test looks for them."""
    caplog.set_level(logging.DEBUG, "lit_stallwatch")
    yield
    records = [record for record in caplog.get_records("call") if record.name == "lit_stallwatch"]
    failures = [record.exc_info[1] for record in records if record.exc_info]
    unfinished = [record.getMessage() for record in records if "could not finish" in record.getMessage()]
    if not request.node.get_closest_marker("fails_inside"):
        if failures:
            raise failures[0]
        assert not unfinished
