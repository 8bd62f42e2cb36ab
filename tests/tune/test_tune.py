"""`stallwatch tune` and its trials, on scripts in processes of their own."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from jobs import FORKS, python
from projects import project_in, write

from lit_stallwatch._cli import main
from lit_stallwatch._judge.failures import TimedOut, TrialFailed
from lit_stallwatch._judge.reference import Reference
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.trial.randomness import randomness
from lit_stallwatch._source.model_call import for_each_model
from lit_stallwatch._source.variant import Variant

LIMIT_S = 600  # only there to end a trial that hangs
PLAIN = """\
import os
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    served = 0

    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep({sleep_s})
        self.served += 1
        return torch.rand(3, 4, 4) + {value}


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range({epochs}):
        for batch in loader:
            optimizer.zero_grad()
            outputs = model(batch)
            loss = outputs.square().mean()
            loss.backward()
            optimizer.step()
            torch.save(model.state_dict(), "best.pt")
    open("{here}/after", "w")


if __name__ == "__main__":
    torch.set_num_threads(1)
    {before}
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.Dropout())
    train(net, DataLoader(Rows(), batch_size={batch_size}, shuffle=True{options}))
"""
LIGHTNING = """\
import lightning.pytorch as pl
import torch
from data import loader


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        pass

    def on_train_end(self):
        raise RuntimeError("it would publish the model")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


pl.Trainer(max_epochs=2, accelerator="cpu").fit(Net(), loader(), torch.utils.data.DataLoader(torch.ones(2, 8)))
"""
# Its inputs are near `offset`, which it takes off only after a layer. Fewer digits then lose them.
FAR_FROM_ZERO = """\
import torch

first = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
torch.nn.init.eye_(first.weight)
rest = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(3)))
optimizer = torch.optim.SGD(rest.parameters(), lr=1e-3)
readings = torch.randn(8192, 4096, device="cuda") + {offset}
for _ in range(20):
    loss = rest(first(readings) - {offset}).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
DATA = """\
import torch


def loader():
    return torch.utils.data.DataLoader(torch.rand(24, 8), batch_size=4, shuffle=True)
"""


def write_plain(**fields):
    usual = {"sleep_s": 0, "value": "index / 400", "epochs": 1, "before": "", "batch_size": 4, "options": ""}
    Path("train.py").write_text(PLAIN.format(**usual | fields, here=Path.cwd()))


def files():
    return sorted(str(path) for path in Path().rglob("*") if "__pycache__" not in path.parts)


def sameness(trials, form, *, exact=False):
    return Reference(Runner(trials, LIMIT_S), Variant()).compare(form, exact=exact)


def test_a_slow_loader_is_tuned_and_the_checkpoint_beside_it_survives():
    write_plain(sleep_s=0.03)
    source = Path("train.py").read_text()
    Path("best.pt").write_text("good")

    result = python("-m", "lit_stallwatch", "tune", "--json", "train.py")

    tuning = json.loads(result.stdout)
    assert (result.returncode, tuning["schema"], tuning["patch"]) == (0, 1, "stallwatch.patch"), result.stderr
    first = tuning["trials"][0]
    assert (first["title"].partition("=")[0], first["kept"], first["changes"]) == ("num_workers", True, "numerics")
    assert tuning["saving"] == pytest.approx(1 - tuning["after_ms"] / tuning["before_ms"]) and tuning["saving"] > 0.2
    assert "the samples and their order" in tuning["checked"] and "kept aside" in " ".join(tuning["notes"])
    assert (Path("train.py").read_text(), Path("best.pt").read_text()) == (source, "good")
    assert files() == ["best.pt", "stallwatch.patch", "train.py"]
    subprocess.run(["git", "apply", "stallwatch.patch"], check=True)
    assert "shuffle=True, num_workers=" in Path("train.py").read_text()


def test_edits_of_a_plain_loop_run_under_its_own_name_and_end_with_its_loop(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # only the edit is under test
    write_plain(batch_size=40, options=', num_workers=1, multiprocessing_context="spawn"')
    trials, original = Trials(["train.py"]), Variant()
    first = trials.run(original, 5, LIMIT_S, diagnoses=False)
    trials.loop, project = first.record.layout.loop, project_in(first)
    change = for_each_model(project, project.layout.models, "", lambda _, name: f"{name.text}.compile()")
    change += write(project, "channels_last")
    edited = (change + write(project, "mixed_precision") + write(project, "persistent_workers", True)).applied_to(
        original
    )
    (path,) = edited.edited
    # The spawned worker must import the edited class too.
    edited.edited[path] = edited.edited[path].replace("index / 400", "index / 399")

    second = trials.run(edited, 100, LIMIT_S, diagnoses=False)

    assert "    model.compile()\n    model.to(memory_format=torch.channels_last)\n    for epoch" in edited.text(path)
    assert "bfloat16):\n                outputs = model(batch).float()\n            loss =" in edited.text(path)
    assert (first.loop.steps, second.loop.steps, files()) == (5, 10, ["train.py"])
    assert "from step 1, the loss is" in sameness(trials, edited).why


@pytest.mark.parametrize(("value", "changed"), [("index / 400", False), ("self.served / 10", True)])
def test_workers_pass_the_checks_unless_the_dataset_has_a_state_that_they_would_copy(value, changed):
    write_plain(value=value)
    trials, original = Trials(["train.py"]), Variant()
    first = trials.run(original, 10, LIMIT_S, diagnoses=False)
    edited = write(project_in(first), "num_workers", 2).applied_to(original)

    found = sameness(trials, edited, exact=True)

    assert (found.same, found.why.startswith("from step 2, the loss is")) == (not changed, changed)


def test_of_two_loaders_on_one_line_the_trainings_is_edited():
    write_plain()
    code = Path("train.py").read_text().replace("train(model, loader)", "train(model, unused, loader)")
    Path("train.py").write_text(code.replace("train(net, ", "train(net, DataLoader(Rows()), "))
    first = Trials(["train.py"]).run(Variant(), 5, LIMIT_S, diagnoses=False)

    (text,) = write(project_in(first), "num_workers", 2).applied_to(Variant()).edited.values()

    assert "DataLoader(Rows()), DataLoader(Rows(), batch_size=4, shuffle=True, num_workers=2))" in text


def test_workers_that_a_dictionary_sets_are_changed_there():
    write_plain(options=", **options", before='options = {"num_workers": 1}')
    trials, original = Trials(["train.py"]), Variant()
    first = trials.run(original, 5, LIMIT_S, diagnoses=False)

    edited = write(project_in(first), "num_workers", 2).applied_to(original)

    layout = trials.run(edited, 5, LIMIT_S, diagnoses=False).record.layout
    assert (layout.loader_settings["num_workers"], layout.prefetched, first.record.layout.prefetched) == (2, 4, 2)


@pytest.mark.observes
def test_a_run_that_is_only_timed_notes_nothing_else():
    write_plain()
    Path("train.py").write_text(Path("train.py").read_text().replace("loss.backward()", "loss.backward(), loss.item()"))
    trials = Trials(["train.py"])

    full, timed = trials.run(Variant(), 30, LIMIT_S), trials.run(Variant(), 30, LIMIT_S, diagnoses=False, checks=False)

    assert (full.loop.steps, timed.loop.steps) == (30, 30)
    assert full.record.first_losses and not timed.record.first_losses
    assert [any(each.kind == "sync" for each in run.results.findings) for run in (full, timed)] == [True, False]


def test_a_dataset_that_seeds_torch_leaves_the_gpus_random_numbers_alone(monkeypatch):
    gpu = {"state": "the model's"}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: gpu["state"])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state: gpu.update(state=state))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: gpu.update(state=seed))

    with randomness.apart("a batch"):
        torch.manual_seed(7)
        assert gpu["state"] == 7

    assert gpu["state"] == "the model's"


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [8192, 0], ids=["planted", "healthy"])
def test_fewer_digits_are_dropped_where_they_change_the_results(offset):
    (path := Path("train.py").resolve()).write_text(text := FAR_FROM_ZERO.format(offset=offset))
    in_tf32 = text.replace("import torch", "import torch; torch.set_float32_matmul_precision('high')")

    found = sameness(Trials(["train.py"]), Variant(edited={str(path): in_tf32}))

    assert (found.same, found.why.startswith("with TF32, its losses differ")) == (not offset, bool(offset))


@pytest.mark.gpu
def test_a_trial_finds_no_sync_of_its_own():
    Path("train.py").write_text(
        "import torch\nnet = torch.nn.Linear(8, 8, device='cuda')\nupdate = torch.optim.SGD(net.parameters(), 0.1)\n"
        "while True:\n    net(torch.ones(8, device='cuda')).sum().backward()\n    update.step()\n"
    )

    run = Trials(["train.py"]).run(Variant(), 30, LIMIT_S)

    assert len(run.record.first_losses) == 6
    assert [each.title for each in run.results.findings if each.kind in ("sync", "blocking_copy")] == []


def test_a_trainers_loader_is_edited_in_its_own_file_and_its_last_hooks_never_run():
    Path("train.py").write_text(FORKS + LIGHTNING)
    Path("data.py").write_text(DATA)
    trials, original = Trials(["train.py"]), Variant()
    first = trials.run(original, 100, LIMIT_S, diagnoses=False)
    project = project_in(first)
    change = write(project, "num_workers", 1) + write(project, "persistent_workers", True)

    second = trials.run(change.applied_to(original), 100, LIMIT_S, diagnoses=False)

    assert (second.loop.steps, files()) == (12, ["data.py", "train.py"])
    assert sameness(trials, change.applied_to(original), exact=True).same
    assert [Path(path).name for path, _ in change.edits] == ["data.py"]
    assert write(project, "graphed").edits[-1][1].text == "\n        lit_stallwatch.graphed(self.net)"


@pytest.mark.parametrize(
    ("code", "limit_s", "kind", "reason"),
    [
        ("import time; time.sleep(600)", 1, TimedOut, "had not ended after 1 s"),
        ("import os; os.kill(os.getpid(), 9)", LIMIT_S, TrialFailed, "memory runs out"),
        ("raise MemoryError('no room')", LIMIT_S, TrialFailed, "failed: MemoryError: no room"),
    ],
)
def test_a_trial_that_goes_wrong_gives_its_reason(code, limit_s, kind, reason):
    Path("train.py").write_text(code)

    with pytest.raises(kind, match=reason):
        Trials(["train.py"]).run(Variant(), 3, limit_s)


@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        ("1 / 0", [], "The script failed: ZeroDivisionError: division by zero (train.py:1)."),
        ("pass", [], "The script made no training step."),
        ("pass", ["--patch", "train.py"], "train.py is there already, and is no patch."),
        ("pass", ["--minutes", "0"], "--minutes must be"),
    ],
)
def test_what_cannot_be_tuned_ends_in_one_clear_line(code, arguments, message, capsys):
    Path("train.py").write_text(code)

    assert main(["tune", *arguments, "train.py"]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert files() == ["train.py"]
