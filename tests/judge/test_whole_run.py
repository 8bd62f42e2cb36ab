from dataclasses import replace
from pathlib import Path

import pytest

from lit_stallwatch._judge.new_shapes import NewShapes
from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._judge.trials import Measured, Trials
from lit_stallwatch._judge.whole_run import added_once_ms, makes_whole_run_slower, no_surer_than_its_step, whole_run
from lit_stallwatch._model.report import Loop, Results
from lit_stallwatch._model.script_layout import Layout
from lit_stallwatch._report.whole_run import whole_run_text
from lit_stallwatch._script.trial.record import Behaviour, Length, Shapes, Stage, TrialRecord
from lit_stallwatch._source.variant import Variant

LENGTH = Length(1000, epoch_steps=100)
VARYING = """
import multiprocessing, time, torch
multiprocessing.set_start_method("fork")
class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 500

    def __getitem__(self, index):
        return torch.ones({length}, 8)

model, seen = torch.nn.Linear(8, 1), set()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Texts(), shuffle=True, num_workers=1)
for epoch in range(3):
    for batch in loader:
        time.sleep(0.01 if batch.shape in seen else {new_s})
        seen.add(batch.shape)
        model(batch).sum().backward()
        optimizer.step()
"""
VALIDATING = """
import torch

def validate():
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(torch.ones(5, 8)):
            model(batch)

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(10):
    for batch in torch.utils.data.DataLoader(torch.ones(6, 8)):
        model(batch).sum().backward()
        optimizer.step()
    if epoch % 2 == 0:
        validate()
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
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

loaders = [torch.utils.data.DataLoader(torch.ones(size, 8)) for size in (6, 5)]
pl.Trainer(max_epochs=10, check_val_every_n_epoch=2, accelerator="cpu", logger=False).fit(Net(), *loaders)
"""
TRANSFORMERS = """
import torch, transformers

class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

arguments = transformers.TrainingArguments(
    "out", num_train_epochs=10, eval_strategy="steps", eval_steps=12, use_cpu=True, report_to=[]
)
rows = [{"x": torch.ones(8)}] * 48
transformers.Trainer(Net(8, 1), arguments, train_dataset=rows, eval_dataset=rows[:36]).train()
"""


def loop(step_ms):
    return Loop(
        steps=50, step_ms=step_ms, step_error_ms=0.1, verdict="unknown", hidden_data_wait_ms=None, breakdown_ms={}
    )


def run(step_ms, *, start_up_ms=5000, length=LENGTH, epoch_start_ms=0.0, new_shapes=None, **loops):
    results = Results(loops={"train": loop(step_ms), **loops}, run_time_ms={"start_up": start_up_ms})
    facts = {"length": length, "epoch_start_ms": epoch_start_ms, "shapes": new_shapes and Shapes({}, 0)}
    return Measured(results, TrialRecord("", None, True, Behaviour(), Layout(), **facts), 1, new_shapes=new_shapes)


def test_the_whole_run_is_the_sum_of_its_parts():
    before = run(60, new_shapes=NewShapes(40, 0.1, each_ms=200, measured=10, measured_ms=2000, count=100))
    rehearsal = run(99, length=Length(validation_steps=500), validate=loop(10))

    whole = whole_run(Timing([before], [run(20, epoch_start_ms=1000)]), rehearsal, compiling_ms=1000)

    assert whole.parts_ms == {
        "start_up": (5000, 6000),
        "steps": (40_000, 20_000),
        "new_shapes": (20_000, 0),
        "epoch_starts": (0, 9000),
        "validation": (5000, 5000),
    }
    assert (whole.speed_up, whole.speed, whole.unknown) == (1.75, "faster", [])
    assert whole_run_text(whole).startswith("The whole run of 1,000 steps, estimated: 70.0 s -> 40.0 s, 1.75x faster.")


@pytest.mark.parametrize(
    ("after", "compiling_ms", "speed"),
    [
        (run(20), 0, "faster"),
        (run(40.1), 0, "alike"),
        (run(20), 30_000, "slower"),
        (run(20, start_up_ms=30_000), 0, "slower"),
        (run(20, epoch_start_ms=3000), 0, "slower"),
        (run(90, new_shapes=NewShapes(20, 0.1, each_ms=240, count=400)), 0, "slower"),
    ],
)
def test_a_faster_step_may_make_the_whole_run_slower(after, compiling_ms, speed):
    timing = Timing([run(40)], [after])

    assert whole_run(timing, compiling_ms=compiling_ms).speed == speed
    assert makes_whole_run_slower(timing, compiling_ms) is (speed == "slower")


@pytest.mark.parametrize(
    ("after_ms", "compiling_ms", "of_step", "of_whole"),
    [
        ((12, 20, 28), 0, "alike", "alike"),
        ((39.2,) * 3, 0, "alike", "alike"),
        ((19, 20, 21), 0, "faster", "faster"),
        ((19, 20, 21), 18_000, "faster", "alike"),
        ((12, 20, 28), 90_000, "alike", "slower"),
    ],
)
def test_the_whole_runs_verdict_is_no_surer_than_the_steps(after_ms, compiling_ms, of_step, of_whole):
    timing = Timing([run(40)] * 3, list(map(run, after_ms)))

    whole = whole_run(timing, compiling_ms=compiling_ms)

    assert whole.speed != "alike"
    assert (timing.speed, no_surer_than_its_step(whole, timing).speed) == (of_step, of_whole)


def test_an_upper_bound_is_no_length_but_can_show_that_a_patch_never_pays():
    timing = Timing(*([run(ms, length=Length(1000, may_end_sooner=True))] for ms in (40, 20)))

    assert whole_run(timing) is None and added_once_ms(timing, 30_000) == 30_000
    assert makes_whole_run_slower(timing, 30_000) and not makes_whole_run_slower(timing, 10_000)


@pytest.mark.parametrize(
    ("passed", "unknown"), [({Stage.EPOCH_END}, []), (set(), ["validation"]), (set(Stage), ["validation"])]
)
def test_a_validation_that_was_not_timed_is_not_counted_as_none(passed, unknown):
    whole = whole_run(Timing([run(40)], [run(20)]), replace(run(40), passed=frozenset(passed)))

    assert whole.unknown == unknown and ("left out: any validation." in whole_run_text(whole)) is bool(unknown)


def timed(script, steps, **plan):
    Path("train.py").write_text(script)
    trials = Trials(["train.py"])
    try:
        return trials.run(Variant(), steps, 600, diagnoses=False, checks=False, is_timed=True, **plan)
    finally:
        trials.discard()


@pytest.mark.parametrize(("steps", "plan"), [(30, {}), (2000, {"enough_s": 0.1})], ids=["counted", "by the clock"])
def test_a_cost_for_each_new_shape_is_told_from_the_step(steps, plan):
    found = timed(VARYING.format(length="1 + index", new_s=0.31), steps, **plan)

    assert found.step_ms < found.loop.step_ms / 2 and found.new_shapes.each_ms == pytest.approx(300, rel=0.3)
    assert found.new_shapes.count > 50 and found.record.length.steps == 1500 and found.record.epoch_start_ms > 0


def test_a_cost_that_only_some_shapes_have_stays_out_of_the_step_too():
    found = timed(VARYING.format(length="1 + index", new_s="0.01 + 0.3 * (len(seen) % 2)"), 40)

    assert found.step_ms < found.loop.step_ms / 2 and found.new_shapes.measured_ms > 1000


def test_graphs_that_are_made_late_count_once_and_not_in_the_step():
    prepares = "    if len(seen) % 7 == 6:\n            module._prepared.set(), time.sleep(0.3)\n        model(batch)"
    script = VARYING.format(length="1 + index", new_s=0.01).replace("    model(batch)", prepares)
    script = script.replace("seen.add(batch.shape)", "seen.add(len(seen))")

    found = timed(f"from lit_stallwatch._fixes.graphs import module{script}", 2000, enough_s=0.1)

    assert found.step_ms < 35 and found.new_shapes.measured_ms > 500 and not found.new_shapes.each_ms


def test_a_run_does_not_wait_for_shapes_that_never_come_again():
    found = timed(VARYING.format(length="1 + torch.randint(9999, ()).item()", new_s=0.01), 2000, enough_s=0.1)

    assert found.loop.steps < 60


def test_batches_of_one_shape_are_left_as_they_are():
    found = timed(VARYING.format(length=4, new_s=0.31), 30)

    assert (found.record.shapes, found.new_shapes) == (None, None)


@pytest.mark.parametrize("script", [VALIDATING, LIGHTNING, TRANSFORMERS], ids=["plain", "lightning", "transformers"])
def test_a_short_run_knows_the_length_of_the_whole(script):
    length = timed(script, 9).record.length

    assert (length.steps, length.epoch_steps, length.validation_steps) == (60, 6, 25)
