"""The configs of docs/watch-a-run.md set the callback."""

import re
import sys
from pathlib import Path

from hydra.utils import instantiate
from jobs import ROOT, Net, fit, loader
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from lit_stallwatch import StallWatch

FOR_CLI, FOR_HYDRA = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "watch-a-run.md").read_text(), re.S)


class Model(Net):
    def __init__(self):
        super().__init__()


def test_lightning_cli(monkeypatch):
    Path("config.yaml").write_text(FOR_CLI)
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", "config.yaml", "--trainer.max_epochs", "1"])

    cli = LightningCLI(Model, run=False)
    cli.trainer.fit(cli.model, loader(5))

    (watch,) = [each for each in cli.trainer.callbacks if isinstance(each, StallWatch)]
    assert (watch.report().to_dict()["loops"]["train"]["steps"], watch._session.options.min_saving) == (5, 0.02)


def test_hydra():
    watch = instantiate(OmegaConf.create(FOR_HYDRA).callbacks.stallwatch)

    assert [window["rank"] for window in fit(watch=watch, data=loader(30))["windows"]] == [0]
