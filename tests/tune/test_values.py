"""Values that come from flags and configs, in scripts that really run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import python
from projects import advising, project_in, write

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.variant import Variant

LIMIT_S = 600  # only there to end a trial that hangs
PLAIN = """\
import argparse, multiprocessing, time
import torch, yaml
from torch.utils.data import DataLoader
multiprocessing.set_start_method("fork")
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep({sleep_s})
        return torch.full((4,), index / 400)

{making}
torch.set_num_threads(1)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for batch in loader:
    optimizer.zero_grad()
    net(batch).square().mean().backward()
    optimizer.step()
"""
FROM_FLAG = """\
parser = argparse.ArgumentParser()
parser.add_argument("--workers", default=2)
parser.add_argument("--name")
loader = DataLoader(Rows(), 4, num_workers=int(parser.parse_args().workers))"""
FROM_YAML = """\
config = yaml.safe_load(open("job.yaml", encoding="utf-8-sig"))
loader = DataLoader(Rows(), 4, num_workers=config["data"]["workers"])"""
SUBCLASS = """\
class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

kind = Endless
held = Endless([1])
loader = kind(Rows(), batch_size=min(4, len(Rows())))"""
LIGHTNING = """\
import lightning.pytorch as pl
import multiprocessing, torch
from torch.utils.data import DataLoader
multiprocessing.set_start_method("fork")
class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        fused, is_edited = self.optimizers().defaults["fused"], self.trainer.train_dataloader.prefetch_factor == 3
        assert (self.trainer.precision == "bf16-mixed") == bool(fused) == is_edited
        return self.net(batch).square().mean()

class Data(pl.LightningDataModule):
    def __init__(self, num_workers: int = 0):
        super().__init__()
        self.save_hyperparameters()
        self.rows, self.held = torch.utils.data.random_split(torch.rand(90, 4), [80, 10])

    def train_dataloader(self):
        return DataLoader(self.rows, 4, num_workers=self.hparams.num_workers)

    def test_dataloader(self):
        return DataLoader(self.held, 4, num_workers=self.hparams.num_workers)
"""
CLI = "from lightning.pytorch.cli import LightningCLI\nLightningCLI(Net, Data, save_config_callback=None)\n"
HYDRA = """\
import hydra

@hydra.main("conf", "job", version_base=None)
def main(config):
    net = Net()
    net.configure_optimizers = lambda: hydra.utils.instantiate(config.optimizer)(net.parameters())
    hydra.utils.instantiate(config.trainer).fit(net, hydra.utils.instantiate(config.data))

main()
"""
HYDRA_CONFIGS = {
    "conf/job.yaml": "defaults: [{data: rows}, _self_]\ntrainer:\n  _target_: lightning.Trainer\n  accelerator: cpu\n"
    "optimizer:\n  _target_: torch.optim.AdamW\n  _partial_: true\n",
    "conf/data/rows.yaml": "_target_: __main__.Data\nnum_workers: 0\n",
}
CLI_CONFIG = "trainer:\n  accelerator: cpu\ndata:\n  num_workers: 0\noptimizer:\n  class_path: torch.optim.AdamW\n"
HUGGING_FACE = """\
import multiprocessing, sys, torch, transformers
multiprocessing.set_start_method("fork")
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
(given,) = parser.parse_json_file(sys.argv[1]) if len(sys.argv) == 2 else parser.parse_args_into_dataclasses()
rows = [{"x": torch.ones(4)}] * 400
trainer = transformers.Trainer(Model(4, 1), given, train_dataset=rows)
trainer.get_eval_dataloader(tuple(rows))
trainer.train()
"""


def tune(*arguments):
    result = python("-m", "lit_stallwatch", "tune", "--json", "train.py", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_workers_from_a_flag_are_tuned_in_the_command():
    Path("train.py").write_text(PLAIN.format(sleep_s=0.03, making=FROM_FLAG))

    tuning = tune("--workers", "0", "--name", "a b")

    flag, workers, *rest = tuning["arguments"]
    assert (flag, int(workers) > 1, rest) == ("--workers", True, ["--name", "a b"])
    assert tuning["run_with"].endswith(f"train.py --workers {workers} --name 'a b'") and tuning["saving"] > 0.2
    assert Path("stallwatch.patch").exists() == bool(tuning["patch"])


def test_workers_from_a_yaml_file_are_tuned_in_that_file():
    Path("train.py").write_text(PLAIN.format(sleep_s=0.03, making=FROM_YAML))
    Path("job.yaml").write_bytes(before := "\ufeffdata:  # café\r\n  workers: 0  # few\r\n".encode())

    tuning = tune()

    assert (Path("job.yaml").read_bytes(), tuning["arguments"], tuning["saving"] > 0.2) == (before, [], True)
    assert "job.yaml" not in " ".join(tuning["notes"])
    subprocess.run(tuning["apply_with"], shell=True, check=True)
    start, end = before.split(b"0")
    assert int(Path("job.yaml").read_bytes().removeprefix(start).removesuffix(end)) > 1


ON_A_THREAD = """\
import queue, threading

def prefetched(batches):
    def fill():
        for batch in batches:
            ready.put(batch)
        ready.put(None)

    ready = queue.Queue(2)
    threading.Thread(target=fill, daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch

loader = prefetched(DataLoader(Rows(), 4))"""


def test_a_loader_that_is_read_on_a_thread_gets_workers():
    Path("train.py").write_text(PLAIN.format(sleep_s=0.02, making=ON_A_THREAD))

    tuning = tune()

    assert "DataLoader(Rows(), 4, num_workers=" in Path(tuning["patch"]).read_text()


def test_a_flag_in_a_shell_script_is_changed_there_or_else_in_the_call():
    Path("train.py").write_text(PLAIN.format(sleep_s=0, making=FROM_FLAG))
    Path("train.sh").write_text(f"#!/bin/sh\nN=0\n{sys.executable} train.py \\\n  --workers $N --name a\n")
    Path("train.sh").chmod(0o755)
    trials = Trials(["./train.sh"])
    project = project_in(trials.run(Variant(), 5, LIMIT_S, diagnoses=False), trials.script)
    variant = write(project, "num_workers", 1).applied_to(Variant())

    seen = trials.run(variant, 5, LIMIT_S, diagnoses=False).record.layout

    is_laid = trials.is_overlaid(str(Path.cwd()))  # otherwise the shell reads the file on the disk
    trials.discard()
    assert ["--workers 1 --name" in text for text in variant.edited.values()] == [True]
    assert (variant.has_missed(seen, project.layout), seen.loader_settings["num_workers"]) == (not is_laid, is_laid)
    (again := Project(Variant(), project.layout, trials.script, None)).follows_values = False
    assert [Path(path).name for path, _ in write(again, "num_workers", 1).edits] == ["train.py"]


def tried(source, configs, command, more=lambda _: []):
    """Gives the names of the files that change, once a trial has shown that the loader gets its settings."""
    for name, text in {"train.py": source, **configs}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    trials, finding = Trials(["train.py", *command.split()]), advising("num_workers", 1)
    finding.advised.update(prefetch_factor=3)
    project = project_in(trials.run(Variant(), 5, LIMIT_S, diagnoses=False), trials.script)
    first, *others = [fix_named(name).write(project, finding) for name in finding.advised] + more(project)
    variant = sum(others, first).applied_to(Variant())

    run = trials.run(variant, 5, LIMIT_S, diagnoses=False)

    trials.discard()
    assert run.loop.steps == 5 and run.record.layout.loader_settings.items() >= finding.advised.items()
    assert not variant.has_missed(run.record.layout, project.layout)
    return sorted(Path(path).name for path in variant.edited)


def test_a_subclass_gets_its_settings_where_the_trainings_loader_is_made():
    assert tried(PLAIN.format(sleep_s=0, making=SUBCLASS), {}, "") == ["train.py"]


@pytest.mark.parametrize(
    ("library", "start", "configs", "command", "files"),
    [
        ("hydra", HYDRA, HYDRA_CONFIGS, "", ["job.yaml", "rows.yaml"]),
        ("jsonargparse", CLI, {"job.yaml": CLI_CONFIG}, "fit --config job.yaml", ["job.yaml"]),
        ("jsonargparse", CLI, {}, "fit --trainer.accelerator cpu --optimizer AdamW", []),
    ],
    ids=["Hydra", "LightningCLI with a config", "LightningCLI with flags"],
)
def test_what_a_config_builds_is_changed_there(library, start, configs, command, files):
    pytest.importorskip(library)

    def more(project):
        return [project.set_on_trainer("precision", "bf16-mixed"), project.set_on_configured("AdamW", "fused", True)]

    assert tried(LIGHTNING + start, configs, command, more) == [*files, "train.py"]  # which has `prefetch_factor`


@pytest.mark.parametrize(
    ("command", "files"), [("job.json", ["job.json"]), ("--output_dir out --use_cpu --dataloader_num_workers 0", [])]
)
def test_the_hugging_face_trainer_gets_its_settings_where_it_gets_the_rest(command, files):
    pytest.importorskip("transformers")

    assert tried(HUGGING_FACE, {"job.json": '{"output_dir": "out", "use_cpu": true}'}, command) == files
