"""Whatever goes wrong, training behaves as it would without us, and what was measured is kept."""

import errno
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from jobs import Net, fit, global_state, loader, script, trainer, warned
from torch.profiler import profile, schedule

from lit_stallwatch import StallWatch, Watcher, analyze
from lit_stallwatch._record.driver import StepDriver
from lit_stallwatch._record.probes.profiler.window import ProfilerWindow
from lit_stallwatch._record.reporting.tensorboard_writer import TensorBoardWriter
from lit_stallwatch._record.timer import StepTimer
from lit_stallwatch._store.journal import Journal


def at_step(number, action):
    return Net(extra=lambda module, loss, step: step == number and action())


def raising(error):
    def action(*_, **__):
        raise error

    return action


@pytest.mark.parametrize("step", [1, 15, 19], ids=["followed step", "warm-up", "window"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_passes_through_and_everything_is_put_back(error, step):
    before, runner = global_state(), trainer(StallWatch())
    interrupt = signal.getsignal(signal.SIGINT)
    try:
        runner.fit(at_step(step, raising(error)), loader())
    except (ZeroDivisionError, SystemExit):
        signal.signal(signal.SIGINT, interrupt)  # Lightning ignores Ctrl-C from here on

    assert runner.interrupted
    assert global_state() == before
    assert "start" not in vars(runner.profiler)
    report = json.loads(Path("stallwatch/report.json").read_text())
    assert report["loops"]["train"]["steps"] == step
    assert [window["steps"] for window in report["windows"]] == [2] * (step == 19)


def test_sigterm_in_a_window():
    before = global_state()
    with pytest.raises(SystemExit):
        fit(at_step(19, lambda: os.kill(os.getpid(), signal.SIGTERM)), watch=StallWatch())

    assert global_state() == before
    assert analyze("stallwatch").to_dict()["loops"]["train"]["steps"] == 20


@pytest.mark.parametrize(("ending", "status"), [("os.kill(os.getpid(), 9)", -9), ("sys.exit(3)", 3)])
def test_a_process_that_dies_in_a_window_leaves_a_record(ending, status):
    done = script(f"""
from jobs import *
from lit_stallwatch import Watcher
batches = iter(Watcher(wait=40).steps(loader(100, fetch_ms=5)))
for step in range(45):
    next(batches)
{ending}
""")

    assert done.returncode == status
    report = analyze("stallwatch").to_dict()
    assert report["loops"]["train"]["steps"] >= 40
    assert "data_wait" in warned(report)


def test_a_job_with_no_file_descriptor_to_spare_as_a_window_ends():
    done = script("""
import contextlib, os, resource, torch
from lit_stallwatch import Watcher
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
held = []
with Watcher() as watch:
    for step in watch.steps(range(40)):
        with contextlib.suppress(OSError):
            while step == 21:
                held.append(os.open(os.devnull, os.O_RDONLY))
        while step == 22 and held:
            os.close(held.pop())
print(step, torch.autograd._profiler_enabled())
""")

    assert (done.returncode, done.stdout) == (0, "39 False\n")


def names(profiler):
    return {event.name for event in profiler.events()}


def test_it_steps_aside_for_a_profiler_around_the_fit():
    with profile() as theirs:
        report = fit(watch=StallWatch())

    assert "aten::addmm" in names(theirs)
    assert report["windows"] == []
    assert any("Another profiler" in caveat for caveat in report["caveats"])


def test_it_steps_aside_for_one_that_is_only_warming_up():
    with profile(schedule=schedule(wait=0, warmup=30, active=3, repeat=1)) as theirs:
        report = fit(Net(extra=lambda *_: theirs.step()), watch=StallWatch())

    assert "aten::addmm" in names(theirs)
    assert report["windows"] == []


@pytest.mark.parametrize("step", [15, 19], ids=["warm-up", "window"])
def test_it_gives_way_to_one_that_starts_inside_a_window(step):
    theirs = profile()

    def use_it():
        with theirs:
            torch.ones(3).cumsum(0)

    report = fit(at_step(step, use_it), watch=StallWatch())

    assert "aten::cumsum" in names(theirs)
    assert report["loops"]["train"]["steps"] == 40
    assert any("Another profiler" in caveat for caveat in report["caveats"])


def test_it_steps_aside_for_lightnings_profiler():
    report = fit(watch=StallWatch(wait=0), profiler="pytorch")

    assert (report["windows"], report["loops"]["train"]["steps"]) == ([], 40)


def test_an_unwritable_folder_is_replaced_by_a_temporary_one(caplog):
    Path("file").touch()

    assert fit(watch=StallWatch(dirpath="file/below", active=0))["loops"]["train"]["steps"] == 40
    assert "can't be written to" in caplog.text


BUGS = [
    (StepTimer, "drain"),
    (StepTimer, "switch"),
    (ProfilerWindow, "record"),
    (ProfilerWindow, "mark"),
    (TensorBoardWriter, "add"),
    (Journal, "add"),
]


@pytest.mark.fails_inside
@pytest.mark.usefixtures("fake_clock")  # the steps at which the journal is written depend on the time
@pytest.mark.parametrize(("owner", "method"), BUGS)
def test_a_bug_of_ours_or_a_full_disk_is_reported_once_and_training_goes_on(owner, method, monkeypatch, caplog):
    trainer().fit(bare := Net(), loader())
    before, error = global_state(), OSError(errno.ENOSPC, "No space left on device")
    model = at_step(12, lambda: monkeypatch.setattr(owner, method, raising(error)))

    report = fit(model, watch=StallWatch())

    assert all(map(torch.equal, bare.parameters(), model.parameters()))
    assert global_state() == before
    assert caplog.text.count("Training goes on") == 1
    assert report["loops"]["train"]["steps"] >= 7
    assert any("No space left" in caveat for caveat in report["caveats"])


@pytest.mark.fails_inside
def test_nothing_more_is_recorded_after_a_failure_before_the_first_step(monkeypatch):
    monkeypatch.setattr(StepDriver, "_probe", raising(OSError()))
    marks, switch = [], StepTimer.switch
    monkeypatch.setattr(StepTimer, "switch", lambda *args: (marks.append(1), switch(*args)))

    with Watcher() as watch:
        counts = [len(marks) for _ in watch.steps(loader(20, num_workers=1))]

    assert counts == [counts[0]] * 20


def test_nothing_is_lost_when_the_analysis_process_dies(monkeypatch):
    monkeypatch.setattr(subprocess, "run", raising(subprocess.CalledProcessError(-9, "analysis")))

    assert len(fit(watch=StallWatch())["windows"]) == 1
    assert Path("stallwatch/traces/train_1/rank0.pt.trace.json.gz").exists()


def test_a_signal_during_a_garbage_collection_is_not_swallowed():
    done = script("""
import gc, signal, sys
from lit_stallwatch import Watcher
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
objects = [[] for _ in range(2_000_000)]
with Watcher(active=0) as watch:
    for _ in watch.steps(range(2)):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        gc.collect()
""")

    assert done.returncode == 7
