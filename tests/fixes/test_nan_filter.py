"""The Hugging Face Trainer's look at each loss is switched off in a running job, and written into its arguments."""

from pathlib import Path

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._judge.live_trial import LiveTrial
from lit_stallwatch._judge.reference import Reference
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.trial.record import Block
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.candidates import Diagnosed, on_the_chance

SLOW_MS = 200
TRAINS = f"""
import time, torch, transformers

is_nan = torch.isnan
torch.isnan = lambda loss: time.sleep({SLOW_MS / 1e3}) or is_nan(loss)  # as if it waited for a GPU

class Model(torch.nn.Linear):
    def forward(self, x, labels=None):
        return {{"loss": super().forward(x).square().mean()}}

rows = [{{"x": torch.full((4,), row / 1000), "labels": 0}} for row in range(1000)]
arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
transformers.Trainer(Model(4, 1), arguments, train_dataset=rows).train()
"""


def test_it_is_switched_and_written_and_the_training_stays_exactly_the_same():
    Path("train.py").write_text(TRAINS)
    runner, original = Runner(Trials(["train.py"]), 900), Variant()
    runner.find_loop(original)
    diagnosed = Diagnosed(original, runner.run(original, steps=16), ["train.py"])
    with LiveTrial(runner, original) as trial:
        steps_ms = [trial.step_ms(Block(on, True, 2, 3), cold_steps=2) for on in ({}, {"nan_filter": {}}, {})]
    fix = fix_named("nan_filter")
    patched = fix.write(diagnosed.project(), fix.worth_a_trial("", None)).applied_to(original)

    assert [ms >= SLOW_MS for ms in steps_ms] == [True, False, True]
    assert "use_cpu=True, logging_nan_inf_filter=False)" in patched.text(str(Path("train.py").resolve()))
    assert Reference(runner, original).compare(patched, exact=True).same
    assert not any(each.has("nan_filter") for each in on_the_chance(diagnosed))  # a CPU has nothing to wait for
    runner.trials.discard()
