"""Where workers are not forked, they are advised only for a script that can start them."""

import json
import multiprocessing
import sys
import threading
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from jobs import ROOT, finding, python

from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._record.datasets.fresh_workers import obstacles_to_starting
from lit_stallwatch._source.variant import Variant

SCRIPT = """\
import json, multiprocessing, sys, time, torch
from lit_stallwatch import Watcher

multiprocessing.set_start_method("{method}", force=True)

class Rows:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.05)
        return index

def train(workers):
    with Watcher(active=0) as watch:
        for _ in watch.steps(torch.utils.data.DataLoader(Rows(), num_workers=workers)):
            pass
    print(json.dumps(watch.report().to_dict()))

if {condition}:
    train(int(sys.argv[1]))
"""
TRAINS = """\
import multiprocessing, slow_data, torch

if {condition}:
    multiprocessing.set_start_method("spawn")
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in torch.utils.data.DataLoader(slow_data.Rows(wait_ms=100)):
        net(torch.ones(1)).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("method", "condition", "can_start"),
    [("spawn", "True", False), ("spawn", "__name__ == '__main__'", True), ("fork", "True", True)],
)
def test_workers_are_advised_only_if_the_script_runs_with_them(method, condition, can_start):
    Path("train.py").write_text(SCRIPT.format(method=method, condition=condition))

    found = finding(json.loads(python("train.py", 0).stdout), "data_wait")

    assert ("num_workers" in found["advised"], python("train.py", 1).returncode == 0) == (can_start, can_start)
    assert ("run the script again at train.py:21" in found["fix"]) != can_start


@pytest.mark.parametrize(("condition", "can_start"), [("True", False), ("__name__ == '__main__'", True)])
def test_a_trial_sees_the_guard_of_the_script_that_it_runs(condition, can_start, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("train.py").write_text(TRAINS.format(condition=condition))

    Runner(trials := Trials(["train.py"]), 900).find_loop(Variant())  # from then on, it compiles the script itself
    findings = trials.run(Variant(), 20, 600).results.findings
    trials.discard()

    assert ["num_workers" in each.advised for each in findings if each.kind == "data_wait"] == [can_start]


class PicklesItself:
    def __getstate__(self):
        raise AssertionError("the user's code was run")


@pytest.fixture
def names_in(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "forkserver")
    return lambda dataset: [each.name for each in obstacles_to_starting({"dataset": dataset}, [])]


@pytest.mark.parametrize(
    ("held", "names"),
    [
        ([abs, lambda row: row], ["<lambda>"]),
        (partial(map, lambda row: row), ["<lambda>"]),
        (threading.Lock(), ["lock"]),
        ([abs, partial(torch.flip, dims=[0]), Path("data"), torch.ones(2)], []),
        ([multiprocessing.Lock(), PicklesItself()], []),
    ],
)
def test_what_a_worker_could_not_be_sent_is_named(names_in, held, names):
    assert names_in(SimpleNamespace(samples=list(range(100_000)), held=held)) == names


def test_a_worker_could_not_import_a_class_of_a_notebook(names_in, monkeypatch):
    notebook = ModuleType("__main__")
    exec("class Rows: pass", vars(notebook))
    monkeypatch.setitem(sys.modules, "__main__", notebook)

    assert names_in(notebook.Rows()) == ["Rows"]
    notebook.__file__ = "train.py"
    assert names_in(notebook.Rows()) == []
