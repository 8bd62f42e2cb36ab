"""The callback through a real Trainer: the breakdown, scalars, windows and files."""

import gzip
import json
import logging
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from jobs import QUIET, Net, events, finding, fit, loader, script, sleep, trainer, warned
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lit_stallwatch import StallWatch

pytestmark = pytest.mark.usefixtures("fake_clock")


def traced_steps(window):
    trace = json.loads(gzip.decompress((Path("stallwatch") / window["path"]).read_bytes()))
    names = [event["name"] for event in trace["traceEvents"] if event.get("cat") == "user_annotation"]
    return sorted(int(name.partition("#")[2]) for name in names if name.startswith("ProfilerStep#"))


class Slow(Callback):
    def on_train_batch_end(self, *_):
        sleep(9)


class EveryPart(Net):
    def on_after_batch_transfer(self, batch, _):
        sleep(3)
        return batch

    def backward(self, loss):
        sleep(15)
        loss.backward()

    def optimizer_zero_grad(self, *arguments):
        sleep(6)
        super().optimizer_zero_grad(*arguments)


def test_each_part_gets_its_own_time_and_they_sum_to_the_step():
    loop = fit(EveryPart(forward_ms=12), loader(15, fetch_ms=20), callbacks=[Slow()])["loops"]["train"]

    planted = {"data_wait": 20, "transfer": 3, "forward": 12, "backward": 15, "optimizer": 6, "callbacks": 9}
    assert loop["breakdown_ms"] == pytest.approx({**planted, "logging": 0, "checkpoint": 0, "other": 0}, abs=0.1)
    assert sum(loop["breakdown_ms"].values()) == pytest.approx(loop["step_ms"])
    assert loop["steps"] == 15


def test_validation_is_a_loop_of_its_own_and_never_training_data_wait():
    report = fit(Net(5), loader(12), loader(4, fetch_ms=30), max_epochs=2, val_check_interval=6, num_sanity_val_steps=2)

    train, validate = report["loops"]["train"], report["loops"]["validate"]
    assert (train["steps"], validate["steps"]) == (24, 16)
    assert (train["step_ms"], validate["breakdown_ms"]["data_wait"]) == pytest.approx((5, 30), abs=0.1)
    assert finding(report, "data_wait")["loop"] == "validate"
    share = 16 * 30 / (16 * validate["step_ms"] + 24 * train["step_ms"])
    assert finding(report, "data_wait")["saving"] == pytest.approx(share, abs=0.01)


def test_fit_test_and_predict_share_one_report_with_a_window_each():
    runner = trainer(watch := StallWatch())
    runner.fit(Net(), loader(30))
    runner.test(Net(), loader(9), verbose=False)
    runner.predict(Net(), loader(3))

    report = watch.report().to_dict()
    assert {name: loop["steps"] for name, loop in report["loops"].items()} == {"train": 30, "test": 9, "predict": 3}
    assert [(each["loop"], each["steps"]) for each in report["windows"]] == [("train", 5), ("test", 3), ("predict", 1)]
    assert json.loads(Path("stallwatch/report.json").read_text()) == report


@pytest.mark.parametrize(("every", "steps"), [(1, list(range(12))), (5, [4, 9, 11])])
def test_scalars_follow_the_logging_interval(every, steps):
    logger = TensorBoardLogger("logs")
    fit(data=loader(12, fetch_ms=4), logger=logger, log_every_n_steps=every, watch=StallWatch())

    logged = events(logger.log_dir)
    waits = logged.Scalars("stallwatch/train/data_wait_ms")
    assert [point.step for point in waits] == steps
    assert all(point.value >= 4 for point in waits)
    tags = {f"stallwatch/train/{name}_ms" for name in ("step", "compute", "hidden_data_wait", "checkpoint")}
    assert tags <= set(logged.Tags()["scalars"])
    assert (
        b"waits for the data loader"
        in logged.Tensors("stallwatch/findings/text_summary")[-1].tensor_proto.string_val[0]
    )
    assert (Path(logger.log_dir) / "stallwatch" / "report.html").exists()


@pytest.mark.parametrize("all_loggers", [False, True])
def test_other_loggers_get_scalars_only_when_asked(all_loggers):
    logger = CSVLogger("logs")
    fit(logger=logger, log_every_n_steps=10, watch=StallWatch(active=0, all_loggers=all_loggers))

    assert len(events(Path(logger.log_dir) / "stallwatch").Scalars("stallwatch/train/step_ms")) == 4
    metrics = Path(logger.log_dir) / "metrics.csv"
    assert (metrics.exists() and "stallwatch/train/step_ms" in metrics.read_text()) == all_loggers


def test_windows_follow_the_profilers_schedule():
    report = fit(data=loader(30), watch=StallWatch(wait=3, warmup=1, active=2, repeat=2))

    assert [traced_steps(window) for window in report["windows"]] == [[4, 5], [10, 11]]
    assert report["windows"][0]["device_busy_ms"] is None


def test_a_window_crosses_short_epochs():
    report = fit(data=loader(4), max_epochs=5, watch=StallWatch(wait=5, warmup=1, active=5))

    assert traced_steps(report["windows"][0]) == [6, 7, 8, 9, 10]


def test_a_window_grows_to_whole_accumulation_cycles():
    report = fit(accumulate_grad_batches=4, watch=StallWatch())

    assert report["windows"][0]["steps"] == 8


def test_a_second_fit_leaves_the_first_runs_files_alone():
    runner = trainer(watch := StallWatch(active=0))
    runner.fit(Net(), loader(5))
    first = Path("stallwatch/report.json").read_bytes()
    runner.fit_loop.max_epochs = 2
    runner.fit(Net(), loader(5))

    assert Path("stallwatch/report.json").read_bytes() == first
    assert json.loads(Path("stallwatch/run_2/report.json").read_text()) == watch.report().to_dict()


def test_a_report_can_be_had_before_and_during_the_run():
    watch, seen = StallWatch(), []
    assert watch.report().to_dict()["loops"] == {}

    fit(Net(extra=lambda module, loss, step: step in (10, 19) and seen.append(watch.report().to_dict())), watch=watch)

    assert [report["loops"]["train"]["steps"] for report in seen] == [10, 19]


def test_a_slow_loader_is_warned_of_once_and_its_healthy_twin_is_not(caplog):
    assert warned(fit(Net(10), loader(30))) == []
    assert not [record for record in caplog.records if record.levelno == logging.WARNING]

    report = fit(Net(10), loader(30, fetch_ms=25), watch=StallWatch())

    assert warned(report) == ["data_wait"]
    assert report["loops"]["train"]["verdict"] == "data_bound"
    assert "worker" in finding(report, "data_wait")["fix"]
    assert len([record for record in caplog.records if record.levelno == logging.WARNING]) == 1
    assert "tensorboard --logdir" in caplog.text


def test_a_script_with_no_logging_set_up_sees_warning_and_summary():
    done = script("from jobs import *\nfit(data=loader(15, fetch_ms=10), watch=StallWatch())")

    assert done.returncode == 0
    assert done.stderr.count("StallWatch: The loop waits for the data loader") == 1
    assert "StallWatch summary" in done.stderr
    assert "USDT" not in done.stderr


def test_it_serves_the_pytorch_lightning_namespace():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 2)

        def training_step(self, batch):
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    watch = StallWatch(active=0)
    options = {"accelerator": "cpu", "max_epochs": 1, "logger": False, **QUIET}
    pytorch_lightning.Trainer(callbacks=watch, **options).fit(Old(), loader(10, fetch_ms=10))

    assert warned(watch.report().to_dict()) == ["data_wait"]


@pytest.mark.parametrize(
    "option",
    [
        {"wait": -1},
        {"warmup": 1.5},
        {"active": "5"},
        {"repeat": True},
        {"min_saving": 5},
        {"min_saving": float("nan")},
        {"dirpath": 3},
        {"trace_ranks": "some"},
        {"trace_ranks": [-1]},
        {"simulate_gpu": "yes"},
        {"all_loggers": 1},
    ],
)
def test_a_bad_option_fails_at_once_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        StallWatch(**option)


def test_an_environment_variable_turns_it_all_off(monkeypatch):
    monkeypatch.setenv("STALLWATCH_DISABLE", "1")

    assert fit(watch=StallWatch())["loops"] == {}
    assert list(Path().iterdir()) == []
