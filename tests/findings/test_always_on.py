"""Stalls that the always-on record finds by itself, each beside a healthy twin."""

import gc
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import Batches, Net, finding, fit, loader, sleep, warned
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lit_stallwatch import StallWatch, analyze
from lit_stallwatch._model.journal import Header, Loader, LoopEntry
from lit_stallwatch._model.steps import DEVICE, HOST, WIDTH, Part
from lit_stallwatch._store.journal import Journal

pytestmark = pytest.mark.usefixtures("fake_clock", "other_tests_hidden")
twins = pytest.mark.parametrize("stalled", [True, False], ids=["stalled", "healthy"])


@twins
def test_a_slow_callback_is_named(stalled):
    class Histograms(Callback):
        def on_train_batch_end(self, *_):
            sleep(10 * stalled)

    report = fit(Net(10), loader(25), callbacks=[Histograms()])

    assert warned(report) == ["callback"] * stalled
    assert not stalled or "Histograms" in finding(report, "callback")["message"]


@twins
def test_a_slow_logger_is_logging_and_not_data_wait(stalled):
    class Remote(CSVLogger):
        def log_metrics(self, *_, **__):
            sleep(20 * stalled)

    model = Net(10, extra=lambda module, loss, _: module.log("loss", loss))
    report = fit(model, loader(25), logger=Remote("logs"), log_every_n_steps=2)

    assert warned(report) == ["logging"] * stalled
    assert not stalled or finding(report, "logging")["subject"] == "Remote"


@twins
def test_frequent_checkpoints(stalled):
    class Large(Net):
        def on_save_checkpoint(self, checkpoint):
            sleep(60)

    saver = ModelCheckpoint("saved", every_n_train_steps=10 if stalled else 1000)
    report = fit(Large(10), loader(45), callbacks=[saver], enable_checkpointing=True)

    assert warned(report) == ["checkpoint"] * stalled
    if stalled:
        assert "in the background" in finding(report, "checkpoint")["fix"]
        assert report["loops"]["train"]["slowest_steps"][0]["cause"] == "checkpoint"


class Garbage:
    """Only the collector can free it, and that takes 150 ms."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        sleep(150)


def collect_garbage():
    Garbage()
    gc.collect()


@twins
def test_a_collection_inside_a_fetch_is_blamed_on_the_collector_alone(stalled):
    def fetch(index):
        if stalled and index % 8 == 7:
            collect_garbage()

    report = fit(Net(10), loader(40, fetch_ms=fetch))

    assert warned(report) == ["gc"] * stalled
    assert not stalled or report["loops"]["train"]["slowest_steps"][0]["cause"] == "garbage collection"


def test_one_collection_is_no_warning():
    report = fit(Net(5, extra=lambda module, loss, step: step == 20 and collect_garbage()))

    assert (warned(report), finding(report, "gc")["severity"]) == ([], "note")


@twins
def test_recompiles_are_counted_and_timed(stalled):
    def backend(graph, _):
        sleep(100)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin() * 2, backend=backend, dynamic=False)

    report = fit(Net(3, extra=lambda module, loss, step: compiled(torch.ones(2 + stalled * min(step, 5)))), loader(20))

    assert warned(report) == ["recompile"] * stalled
    assert not stalled or "5 recompiles after start-up, which took 500 ms" in finding(report, "recompile")["message"]


def arrive_after(ms, batch):
    sleep(ms)
    return batch


class LateBatch:
    """A worker can't move the loop's clock, so the time passes as the loop unpickles the batch."""

    def __init__(self, ms, batch):
        self.arguments = ms, batch

    def __reduce__(self):
        return arrive_after, self.arguments


class SlowToStart(Batches):
    started = False  # each new worker gets a fresh copy

    def __getitem__(self, index):
        late_ms, self.started = 0 if self.started else 150, True
        return LateBatch(late_ms, self.batch)


@twins
def test_workers_that_start_again_at_each_epoch(stalled):
    data = DataLoader(SlowToStart(6), batch_size=None, num_workers=1, persistent_workers=not stalled)

    report = fit(Net(25), data, max_epochs=4)

    assert warned(report) == ["epoch_start"] * stalled
    assert report["loops"]["train"]["breakdown_ms"]["data_wait"] < 150 / 6
    assert report["loops"]["train"]["fixed_step_ms"] == pytest.approx(report["loops"]["train"]["step_ms"], rel=0.02)
    assert not stalled or "persistent_workers=True" in finding(report, "epoch_start")["fix"]


def test_a_loader_that_stalls_in_bursts():
    report = fit(Net(5), loader(60, fetch_ms=lambda index: 80 * (index % 15 == 14)))

    assert warned(report) == ["data_wait"]
    assert "bursts" in finding(report, "data_wait")["message"]
    assert {step["step"] for step in report["loops"]["train"]["slowest_steps"]} >= {14, 29, 44, 59}


@twins
def test_a_lasting_slowdown_is_dated_and_opens_a_window(stalled):
    model = Net(12, extra=lambda module, loss, step: sleep(20 * (stalled and step >= 90)))

    report = fit(model, loader(230), watch=StallWatch())

    assert warned(report) == ["slowdown"] * stalled
    assert len(report["windows"]) == 1 + stalled
    if stalled:
        assert finding(report, "slowdown")["subject"] == "forward"
        assert int(finding(report, "slowdown")["title"].split()[-1]) == pytest.approx(90, abs=3)


def test_a_running_job_can_be_asked_for_a_window():
    def ask():
        Path("stallwatch/request-window").touch()
        time.sleep(0.3)  # the file is looked for at most four times in a real second

    model = Net(20, extra=lambda module, loss, step: step == 12 and ask())

    report = fit(model, loader(85), watch=StallWatch(wait=1, warmup=1, active=2))

    assert [window["steps"] for window in report["windows"]] == [2, 2]


def write_journal(extra_ms, part=Part.DATA_WAIT, rank=0, ranks=1, steps=50):
    """Of steps that compute for 15 ms, with a loader that has workers."""
    journal = Journal(Path(f"run/records/rank{rank}.journal"), Header(rank, ranks, "2", 0.05, 8))
    journal.add(LoopEntry("train", "0", "cpu", False, loader=Loader(2, False, True, 4), batch_tensors=2))
    values = np.zeros((steps, WIDTH), np.float32)
    for clock in (DEVICE, HOST):
        values[:, clock + Part.FORWARD] = 15
        values[:, clock + part] += extra_ms
    journal.add_rows(values, [])


def report_of_waits(wait_ms):
    write_journal(wait_ms)
    return analyze("run").to_dict()


@pytest.mark.parametrize(("wait_ms", "kinds"), [(1.8, []), (9, ["data_wait"])])
def test_taking_batches_over_from_workers_is_not_a_slow_loader(wait_ms, kinds):
    assert warned(report_of_waits(wait_ms)) == kinds


@pytest.mark.parametrize(("slow_steps", "step_ms"), [([1, 3], 15), ([3, 13, 23, 33, 43], 15 + 50 / 49)])
def test_early_slow_fetches_are_start_up_unless_they_come_again(slow_steps, step_ms):
    report = report_of_waits(10 * np.isin(np.arange(50), slow_steps))

    assert report["loops"]["train"]["step_ms"] == pytest.approx(step_ms)


def test_an_early_burst_is_not_start_up_if_a_smaller_one_follows():
    steps = np.arange(50)

    assert warned(report_of_waits(600 * (steps == 3) + 400 * (steps == 43))) == ["data_wait"]


@pytest.mark.parametrize(("other_ms", "kinds"), [(4, []), (200, ["data_wait"])])
def test_one_long_fetch_counts_only_beside_another_of_its_size(other_ms, kinds):
    steps = np.arange(50)

    assert warned(report_of_waits(300 * (steps == 30) + other_ms * (steps == 19))) == kinds


def test_a_start_up_that_went_on_fetches_says_so():
    message = finding(report_of_waits(900 * (np.arange(50) == 3)), "warm_up")["message"]

    assert "900 ms waiting for data" in message
    assert "kernels" not in message


def test_one_hiccup_in_a_callback_or_a_loader_is_no_warning():
    class Once(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            sleep(300 if batch_idx == 20 else 0.3)

    assert warned(fit(Net(50), loader(40, fetch_ms=lambda index: 300 * (index == 30)), callbacks=[Once()])) == []


@pytest.mark.parametrize("part", [Part.TRANSFER, Part.FORWARD, Part.OPTIMIZER, Part.OTHER], ids=lambda part: part.key)
@pytest.mark.parametrize(("slow_steps", "kinds"), [([20], []), ([20, 30, 40], ["straggler"])], ids=["once", "again"])
def test_one_hiccup_on_a_rank_makes_no_straggler(part, slow_steps, kinds):
    extra_ms = 500 * np.isin(np.arange(50), slow_steps)
    write_journal(extra_ms, Part.BACKWARD, rank=0, ranks=2)
    write_journal(extra_ms, part, rank=1, ranks=2)

    report = analyze("run").to_dict()

    assert warned(report) == kinds
    assert not kinds or finding(report, "straggler")["saved_ms"] == pytest.approx(1500 / 49)


@pytest.mark.parametrize(
    ("steps", "slower_share", "kinds"), [(200, 0.8, []), (200, 1, ["slowdown"]), (700, 0.8, ["slowdown"])]
)
def test_a_slowdown_that_spares_some_steps_counts_only_once_it_has_lasted(steps, slower_share, kinds):
    step = np.arange(steps)
    write_journal(12 * ((step >= 100) & (step % 5 < 5 * slower_share)), Part.FORWARD, steps=steps)

    assert warned(analyze("run").to_dict()) == kinds


@pytest.mark.parametrize("part", [Part.DATA_WAIT, Part.FORWARD, Part.OTHER], ids=lambda part: part.key)
def test_one_pause_changes_neither_the_step_time_nor_the_verdict(part):
    write_journal(2000 * (np.arange(50) == 30), part)

    report = analyze("run").to_dict()

    loop = report["loops"]["train"]
    assert (loop["step_ms"], loop["verdict"], warned(report)) == (15, "compute_bound", [])
    assert (loop["latency_ms"]["max"], loop["slowest_steps"][0]["step"]) == (2015, 30)
    assert "Step 30 of the train loop took 2.0 s" in report["caveats"][0]


def test_a_job_that_computes_is_not_told_that_there_is_nothing_to_gain():
    write_journal(0)

    assert "what could be gained inside compute is not known" in analyze("run").to_dict()["loops"]["train"]["summary"]


@pytest.mark.parametrize(("each_ms", "kinds"), [(1.5, []), (3.5, ["callback"])])
def test_small_stalls_of_different_kinds_get_one_warning_together(each_ms, kinds):
    journal = Journal(Path("run/records/rank0.journal"), Header(0, 1, "2", 0.05, 8))
    journal.add(LoopEntry("train", "0", "cpu", False))
    values = np.zeros((50, WIDTH), np.float32)
    for clock in (DEVICE, HOST):
        values[:, [clock + Part.FORWARD, clock + Part.CALLBACKS, clock + Part.DATA_WAIT]] = (
            100 - 2 * each_ms,
            each_ms,
            each_ms,
        )
    journal.add_rows(values, [(step, "Averaging", int(Part.CALLBACKS), each_ms) for step in range(50)])

    report = analyze("run").to_dict()

    assert warned(report) == kinds
    if kinds:
        assert report["findings"][0]["saving"] == pytest.approx(0.07, abs=0.002)
        assert all(words in report["findings"][0]["fix"] for words in ("Make it cheaper", "num_workers"))


@pytest.mark.parametrize(
    ("versions", "offered"), [({"lightning": "2.5.3"}, False), ({}, False), ({"lightning": "2.5.4"}, True)]
)
def test_saving_in_the_background_is_offered_only_where_it_is_safe(versions, offered):
    journal = Journal(Path("run/records/rank0.journal"), Header(0, 1, "2", 0.05, 8, versions))
    journal.add(LoopEntry("train", "0", "cpu", False, framework="lightning"))
    values = np.zeros((50, WIDTH), np.float32)
    values[:, DEVICE + Part.FORWARD], values[9::10, DEVICE + Part.CHECKPOINT] = 10, 60
    journal.add_rows(values, [])

    assert ("AsyncCheckpointIO" in finding(analyze("run").to_dict(), "checkpoint")["fix"]) == offered


def test_a_slow_progress_bar_is_given_one_that_counts_batches():
    class RichProgressBar(Callback):
        def on_train_batch_end(self, *_):
            sleep(10)

    fix = finding(fit(Net(10), loader(25), callbacks=[RichProgressBar()]), "callback")["fix"]

    assert eval(fix.partition(": ")[2].rstrip("."), vars(callbacks)).refresh_rate == 50
