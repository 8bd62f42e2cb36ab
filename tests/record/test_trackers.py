"""`all_loggers`, with the real clients: W&B offline, and MLflow on a local store."""

import json
import threading
from pathlib import Path

import mlflow
import pytest
import torch
import wandb
from clocks import sleep
from jobs import Net, fit, loader, python
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from wandb.proto.wandb_internal_pb2 import Record

from lit_stallwatch import StallWatch, Watcher
from lit_stallwatch._record.reporting import trackers

pytestmark = pytest.mark.usefixtures("fake_clock")


@pytest.fixture(autouse=True)
def local_trackers(monkeypatch, tmp_path):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    # So that a busy machine isn't taken for a tracker that hangs.
    monkeypatch.setattr(trackers, "_CALL_LIMIT_S", 300)
    monkeypatch.setattr(trackers, "_LAST_WAIT_S", 300)
    yield
    wandb.teardown()


def slow_loop(watch, after_step=lambda step: None):
    for step, _ in enumerate(watch.steps(loader(40, fetch_ms=10))):
        sleep(10)
        after_step(step)


def wandb_history():
    """The rows of the offline run. Its file is a LevelDB log: blocks of 32 KiB that hold pieces of records."""
    data, at, pieces, rows = next(Path().glob("wandb/offline-*/*.wandb")).read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            items, pieces = Record.FromString(pieces).history.item, b""
            rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] * bool(items)
    return rows


def assert_wandb_has_the_report():
    files = next(Path().glob("wandb/offline-*/files/media"))
    tables = [json.loads(path.read_text()) for path in files.rglob("*.table.json")]
    assert any(row[:2] == ["warning", "data_wait"] for table in tables for row in table["data"])
    assert "<!doctype html>" in next(files.rglob("*.html")).read_text().lower()


def assert_mlflow_has_it_all(run_id):
    client = mlflow.MlflowClient()
    points = client.get_metric_history(run_id, "stallwatch/train/data_wait_ms")
    assert [(point.step, round(point.value)) for point in points] == [(9, 10), (19, 10), (29, 10), (39, 10)]
    assert "data_wait" in list(client.load_table("0", "stallwatch/findings.json", [run_id])["kind"])
    assert "<!doctype html>" in Path(client.download_artifacts(run_id, "stallwatch/report.html")).read_text().lower()


def test_wandb_gets_it_all_though_its_run_finishes_first_and_its_step_stays_the_users():
    with Watcher(active=0, all_loggers=True, log_every_n_steps=10) as watch, wandb.init() as run:
        slow_loop(watch, lambda step: run.log({"mine": step}))

    rows = wandb_history()
    assert [(row["_step"], row["mine"]) for row in rows if "mine" in row] == [(step, step) for step in range(40)]
    assert (rows[-1]["stallwatch/step"], round(rows[-1]["stallwatch/train/data_wait_ms"])) == (39, 10)
    assert_wandb_has_the_report()


def test_lightnings_loggers_get_it_all():
    loggers = [WandbLogger(), MLFlowLogger("Default", tracking_uri=mlflow.get_tracking_uri())]

    fit(Net(10), loader(40, 10), watch=StallWatch(active=0, all_loggers=True), logger=loggers, log_every_n_steps=10)
    wandb.finish()

    assert_mlflow_has_it_all(loggers[1].run_id)
    assert_wandb_has_the_report()


@pytest.mark.parametrize("asked", [False, True])
def test_an_open_mlflow_run_gets_it_only_when_asked(asked):
    with Watcher(active=0, all_loggers=asked, log_every_n_steps=10) as watch, mlflow.start_run() as run:
        slow_loop(watch)

    if asked:
        assert_mlflow_has_it_all(run.info.run_id)
    else:
        assert mlflow.get_run(run.info.run_id).data.metrics == {}


def test_the_hugging_face_trainers_tracker_gets_it():
    import transformers

    from lit_stallwatch import HFStallWatch

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    arguments = transformers.TrainingArguments("out", max_steps=6, report_to=["mlflow"], use_cpu=True)
    callbacks = [HFStallWatch(active=0, all_loggers=True)]
    transformers.Trainer(Model(4, 1), arguments, train_dataset=[{"x": torch.ones(4)}] * 48, callbacks=callbacks).train()
    mlflow.end_run()

    run = mlflow.last_active_run()
    assert "stallwatch/train/step_ms" in run.data.metrics
    assert len(mlflow.MlflowClient().list_artifacts(run.info.run_id, "stallwatch")) == 2


@pytest.mark.parametrize(("hangs", "problem"), [(False, "OSError: refused"), (True, "it did not answer in time")])
def test_a_tracker_that_fails_or_hangs_costs_the_job_nothing(monkeypatch, caplog, hangs, problem):
    released = threading.Event()

    def broken(*_, **__):
        if hangs:
            released.wait()
        raise OSError("refused")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", broken)
    monkeypatch.setattr(mlflow.MlflowClient, "log_text", broken)
    monkeypatch.setattr(trackers, "_CALL_LIMIT_S", 0.1 if hangs else 300)
    with mlflow.start_run(), Watcher(active=0, all_loggers=True, log_every_n_steps=10) as watch:
        slow_loop(watch)
    released.set()

    assert watch.report().to_dict()["loops"]["train"]["steps"] == 40
    assert f"MLflow did not get all of the results: {problem}" in caplog.text


def test_neither_is_imported_for_a_job_that_has_not():
    code = """
import sys, lit_stallwatch
with lit_stallwatch.Watcher(active=0, all_loggers=True) as watch:
    list(watch.steps(range(5)))
print({"wandb", "mlflow"} & set(sys.modules))
"""
    assert python("-c", code).stdout == "set()\n"
