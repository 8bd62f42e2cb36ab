"""A fix is rehearsed through what a timed trial doesn't reach. Each edit that breaks there has a twin that doesn't."""

from pathlib import Path

import pytest
from jobs import FORKS

from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.reference import Reference
from lit_stallwatch._judge.rehearsals import Rehearsals, not_rehearsed
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.trial.record import Stage
from lit_stallwatch._source.variant import Variant

LIMIT_S = 600  # only there to end a trial that hangs
PLAIN = """
import argparse, torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
model = torch.nn.Conv2d(3, 4, 2)  # model
optimizer = torch.optim.Adam(model.parameters())
if args.resume:
    optimizer.load_state_dict(torch.load(args.resume))
images = DataLoader(torch.ones(1, 3, 2, 2).expand(100_000, 3, 2, 2))
for epoch in range(100):
    model.train()
    for batch in images:
        model(batch).sum().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for batch in images:
            model(batch).numpy()
    if epoch % 10 == 9:
        torch.save(optimizer.state_dict(), "last.pt")
save_file(model.state_dict(), "model.safetensors")
"""
NO_STAGES = """
import sys, torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
if "--go-on" in sys.argv:
    optimizer.load_state_dict(torch.load("last.pt"))
for step in range(100_000):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
LIGHTNING = """
import lightning.pytorch as pl, torch

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, x):
        return self.layer(x).sum()

    def validation_step(self, x):
        self.layer(x).numpy()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

rows = torch.utils.data.DataLoader(torch.ones(50_000, 8))
saves = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=5000, save_last=True)
trainer = pl.Trainer(accelerator="cpu", max_epochs=9, val_check_interval=5000, num_sanity_val_steps=0, callbacks=saves)
trainer.fit(Net(), rows, rows, ckpt_path="last")
"""
TRANSFORMERS = """
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x, labels=None):
        loss = super().forward(x).mean()
        return {"loss": loss}

rows = [{"x": torch.ones(4), "labels": 0}] * 100_000
arguments = transformers.TrainingArguments("out", eval_strategy="steps", report_to=[], use_cpu=True)
transformers.Trainer(Model(4, 1), arguments, train_dataset=rows, eval_dataset=rows).train()
"""
ACCUMULATES = """
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for step, batch in enumerate(torch.utils.data.DataLoader(torch.rand(10_000, 2)), 1):
    model(batch).sum().backward()
    if step % {batches} == 0:
        optimizer.step()
"""
EVALUATES_EACH_STEP = """
import sys, torch
from torch.utils.data import DataLoader

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
if "--go-on" in sys.argv:
    optimizer.load_state_dict(torch.load("last.pt"))
for batch in DataLoader(torch.ones(10_000, 2)):
    model(batch).sum().backward()
    optimizer.step()
    with torch.inference_mode():
        for batch in DataLoader(torch.ones(2, 2)):
            model(batch)
"""
FUSED = ".parameters())", ".parameters(), fused=True)"


class Script:
    def __init__(self, code):
        Path("train.py").write_text(code)
        self.code, self.trials = code, Trials(["train.py"])
        first = self.run(Variant(), steps=5, diagnoses=False)
        self.trials.loop = first.record.layout.loop
        self.rehearsals = Rehearsals(Runner(self.trials, 10 * LIMIT_S), Variant(), first)

    def run(self, variant, *, steps, may_be_slow=False, **options):
        return self.trials.run(variant, steps, LIMIT_S, **options)

    def rehearse(self, old, new):
        """The stages that it passes with that edit, or why it fails."""
        assert old in self.code
        variant = Variant(edited={str(Path("train.py").resolve()): self.code.replace(old, new)})
        trial = self.run(variant, steps=5, diagnoses=False)
        try:
            return self.rehearsals.rehearse(variant, trial)
        except TrialFailed as failure:
            return str(failure)


def test_a_plain_loop_is_rehearsed_through_its_own_stages():
    script = Script(PLAIN)

    assert not_rehearsed(script.rehearse("# model", "")) == []
    assert "unsupported ScalarType BFloat16" in script.rehearse("(batch).numpy", "(batch).bfloat16().numpy")
    assert "safetensors" in script.rehearse("  # model", ".to(memory_format=torch.channels_last)")
    assert "undone by resuming" in script.rehearse(*FUSED)
    assert sorted(map(str, Path().iterdir())) == ["train.py"]


@pytest.mark.parametrize("may_resume", [True, False])
def test_with_no_such_stage_the_state_dicts_are_saved_and_loaded(may_resume):
    code = NO_STAGES if may_resume else NO_STAGES.replace('optimizer.load_state_dict(torch.load("last.pt"))', "pass")

    passed = Script(code).rehearse(*FUSED)

    assert "undone by resuming" in passed if may_resume else passed == {Stage.SAVING_STATE, Stage.LOADING_STATE}


def test_an_evaluation_in_inference_mode_gets_no_state_loaded_into_it():
    assert Stage.LOADING_STATE in Script(EVALUATES_EACH_STEP).rehearse("import", "import")


def test_an_edit_that_trains_otherwise_only_after_loading_is_noticed():
    spoils = (
        "model.register_load_state_dict_post_hook(lambda module, _: setattr(module.bias, 'data', torch.ones(1) * 9))"
    )

    assert "other losses after resuming" in Script(NO_STAGES).rehearse("\noptimizer =", f"\n{spoils}\noptimizer =")


def test_a_datasets_own_remainders_are_left_as_they_are():
    rows = "type('Rows', (), {'__len__': lambda _: 99, '__getitem__': lambda _, i: torch.ones(2) * 9 * (i % 7 == 0)})()"
    script = Script(FORKS + ACCUMULATES.format(batches=1).replace("torch.rand(10_000, 2)", rows))

    assert Stage.LOADING_STATE in script.rehearse("})()", "})(), num_workers=1")


def test_a_loader_that_a_step_samples_from_now_and_then_is_not_the_trainings():
    loop = """
import torch
from torch.utils.data import DataLoader

model, samples = torch.nn.Linear(2, 1), DataLoader(torch.ones(9, 2), batch_size=5)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(DataLoader(torch.ones(999, 2))):
    model(batch).sum().backward()
    optimizer.step()
    if step % 100 == 0:
        next(iter(samples))
"""
    assert Stage.LOADING_STATE in Script(FORKS + loop).rehearse("999, 2)", "999, 2), num_workers=1")


def test_the_end_of_a_scripts_only_epoch_counts():
    passed = Script(ACCUMULATES.format(batches=1)).rehearse("import", "import")

    assert not_rehearsed(passed) == [Stage.VALIDATION.value, Stage.CHECKPOINT.value, Stage.RESUMING.value]


def test_lightning_is_hurried_to_a_validation_a_checkpoint_and_resuming():
    script = Script(LIGHTNING)

    assert not_rehearsed(script.rehearse("import", "import")) == []
    assert "unsupported ScalarType BFloat16" in script.rehearse("max_epochs", "precision='bf16-mixed', max_epochs")


def test_the_hugging_face_trainer_is_hurried_too():
    script = Script(TRANSFORMERS)

    assert not_rehearsed(script.rehearse("import", "import")) == [Stage.RESUMING.value]
    assert "ZeroDivisionError" in script.rehearse("loss}", "loss / 1 ** (1 // self.training)}")


@pytest.mark.parametrize("batches", [64])
def test_an_update_is_checked_however_many_batches_it_takes(batches):
    Path("train.py").write_text(ACCUMULATES.format(batches=batches))
    runner = Runner(Trials(["train.py"]), LIMIT_S)

    first, found = runner.first_run(Variant()), Reference(runner, Variant()).compare(Variant(), exact=True)

    assert first.record.has_updated and found.same
