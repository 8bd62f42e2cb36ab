"""A step that doesn't end. The minute that it must last is shortened here."""

import threading
import time
from itertools import islice
from pathlib import Path

import pytest
import torch
from clocks import eventually, sleep
from jobs import finding, warned
from torch.utils.data import DataLoader, Dataset

from lit_stallwatch import Watcher, analyze
from lit_stallwatch._findings.hang import describe
from lit_stallwatch._model.samples import Hang, Line
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.probes import hang


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(hang, "_STUCK_S", 1.0)
    monkeypatch.setattr(hang, "_POLL_S", 0.05)


def said(caplog, words="has been"):
    return [record for record in caplog.records if words in record.getMessage()]


@pytest.mark.parametrize("stuck_at", [0, 12])
def test_a_stuck_step_is_reported_once_while_it_is_stuck(caplog, stuck_at):
    with Watcher(active=0, dirpath="run") as watch:
        for step in watch.steps(range(20)):
            if step == stuck_at:
                eventually(lambda: said(caplog))
                meanwhile = analyze("run").to_dict()
                time.sleep(1.5)

    (record,) = said(caplog)
    assert record.levelname == "WARNING" and f"Step {stuck_at} of the train loop has been stuck" in record.getMessage()
    assert meanwhile["findings"][0]["kind"] == "hang" and meanwhile["findings"][0]["severity"] == "warning"
    assert meanwhile["findings"][0]["sites"][0]["function"] == "eventually"
    report = watch.report().to_dict()
    assert report["loops"]["train"]["steps"] == 20 and finding(report, "hang")["severity"] == "note"


def test_a_hang_that_has_ended_has_the_length_of_its_step(fake_clock, monkeypatch):
    monkeypatch.setattr(hang, "_STUCK_S", 1e6)
    with Watcher(active=0) as watch:
        for step in watch.steps(range(20)):
            sleep(90_000 if step == 12 else 10)
        watch._session.output.add(Hang(0, "train", 12, 88_000, 10, Part.FORWARD, [], [], ended=True))

    report = watch.report().to_dict()
    assert finding(report, "hang")["title"] == "Step 12 of the train loop took 90.0 s"
    assert "Step 12 of the train loop took 90.0 s" in report["caveats"][0]


class Stuck(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        while index == 12 and not Path("go on").exists():
            time.sleep(0.05)  # in the worker
        return index


def test_the_workers_line_is_given_too(caplog):
    release = threading.Thread(target=lambda: eventually(lambda: said(caplog, "Step 12")) and Path("go on").touch())
    release.start()

    with Watcher(active=0) as watch:
        batches = list(islice(watch.steps(DataLoader(Stuck(), num_workers=2)), 20))
    release.join()

    text = said(caplog, "Step 12")[0].getMessage()
    assert "# in the worker" in text and "waiting for the loader's workers" in " ".join(text.split())
    assert torch.cat(batches).tolist() == list(range(20))


def test_steps_that_are_always_long_and_time_outside_the_loop_are_no_hang(caplog, monkeypatch):
    with Watcher(active=0) as watch:
        monkeypatch.setattr(hang, "_STUCK_S", 1e6)
        for step in watch.steps(range(9)):
            time.sleep(0.4)
            if step == 6:
                monkeypatch.setattr(hang, "_STUCK_S", 0.1)
        time.sleep(5)

    assert not said(caplog) and "hang" not in warned(watch.report().to_dict())


@pytest.mark.parametrize(
    ("module", "part", "severity", "words"),
    [
        ("torch._inductor.compile_fx", Part.FORWARD, "note", "has been compiling for 60.0 s"),
        ("torch.serialization", Part.CHECKPOINT, "note", "has been writing a checkpoint"),
        ("pdb", Part.FORWARD, "note", "has been in a debugger"),
        ("torch.distributed.distributed_c10d", Part.CHECKPOINT, "warning", "on rank 3 has been stuck"),
        ("socket", Part.FORWARD, "warning", "on rank 3 has been stuck"),
    ],
)
def test_what_is_known_to_take_long_is_a_note(module, part, severity, words):
    stack = [Line("library.py", 1, "call", module), Line("train.py", 7, "step", "__main__", True, "model(x)")]

    found = describe(Hang(0, "train", 0, 60_000, None, part, stack, []), rank=3)

    assert found.severity == severity and words in found.title and found.sites[0].place == "train.py:7"
