"""A job's objects may refuse to be hashed, compared or tested for truth. They are watched all the same."""

import json
from pathlib import Path

import pytest
from jobs import FORKS, script

OBJECTS = """
import lightning.pytorch as pl, torch
from torch.utils.data import DataLoader, Dataset
from jobs import QUIET

class Odd:
    def __eq__(self, other):
        raise AssertionError("compared")

    def __bool__(self):
        raise AssertionError("tested for truth")

class Rows(Odd, Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.ones(4)

class Loader(Odd, DataLoader): pass

class Model(Odd, torch.nn.Linear):
    __hash__ = object.__hash__  # torch needs it

class Optimizer(Odd, torch.optim.SGD):
    __hash__ = object.__hash__

def train(batches):
    model = Model(4, 1)
    optimizer = Optimizer(model.parameters(), 0.1)
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()
"""
WATCHER = """
from lit_stallwatch import Watcher
with Watcher(simulate_gpu=not torch.cuda.is_available(), device="cpu") as watch:
    train(watch.steps(Loader(Rows(), 2, num_workers=1)))
"""
CALLBACK = """
from lit_stallwatch import StallWatch

class Empty:  # Lightning itself compares some of these, and tests them for truth
    def __eq__(self, other):
        return True

    def __bool__(self):
        return False

class Module(Empty, pl.LightningModule):
    __hash__ = object.__hash__

    def __init__(self):
        super().__init__()
        self.net = Model(4, 1)

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Callback(Empty, pl.Callback):
    def on_train_batch_end(self, *_):
        pass

class EmptyLoader(Empty, DataLoader): pass

trainer = pl.Trainer(callbacks=[Callback(), StallWatch()], max_epochs=1, logger=False, accelerator="cpu", **QUIET)
trainer.fit(Module(), EmptyLoader(Rows(), 2))
"""


@pytest.mark.parametrize(
    ("job", "launcher"),
    [("train(Loader(Rows(), 2, num_workers=1))", ["-m", "lit_stallwatch", "run"]), (WATCHER, []), (CALLBACK, [])],
    ids=["run", "watcher", "callback"],
)
def test_they_are_told_apart_by_identity(job, launcher):
    done = script(FORKS + OBJECTS + job, *launcher)

    assert (done.returncode, "stopped measuring" in done.stderr) == (0, False), done.stderr
    report = json.loads(Path("stallwatch/report.json").read_text())
    assert (report["loops"]["train"]["steps"], len(report["windows"])) == (30, 1)
