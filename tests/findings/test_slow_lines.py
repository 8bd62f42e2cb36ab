"""Lines in a step. Samples need real time, so each stall is far longer than the step around it."""

import gc
import io
import time
import weakref
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from jobs import Net, blamed, finding, fit, loader, multiply, sleep, warned
from slow_data import compute

from lit_stallwatch import StallWatch, Watcher
from lit_stallwatch._evidence.host_lines import _after_the_main_line, _InGap
from lit_stallwatch._evidence.spots import CallStack, Sample
from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.steps import COMPILE, GC, OWN
from lit_stallwatch._record.probes import spikes
from lit_stallwatch._record.probes.profiler.window import open_window

SOON = {"wait": 6, "warmup": 2, "active": 4}
STEPS = 50  # enough outside the window to tell a single pause of the machine from a loader's bursts


def with_extra(extra, steps=STEPS, **options):
    return fit(Net(products=4, extra=extra), loader(steps), watch=StallWatch(**SOON), **options)


def draws(*_):
    np.random.beta(1.5, 1.5, 600_000)  # slow


def counts(*_):
    sum(number * number for number in range(1_000_000))  # slow


def requests(*_):
    time.sleep(0.06)  # slow


@pytest.mark.parametrize(("extra", "fix"), [(draws, "with torch"), (counts, "cheaper"), (requests, "background")])
def test_host_work_in_a_step_is_named(extra, fix):
    took_ms = []

    def timed(*_):
        began = time.perf_counter()
        extra()
        took_ms.append((time.perf_counter() - began) * 1e3)

    report = with_extra(timed)

    found = finding(report, "slow_line")
    assert (blamed(report), report["loops"]["train"]["verdict"]) == (["slow_line"], "host_bound")
    assert found["sites"][0]["text"].endswith("# slow") and fix in found["fix"]
    assert 0.7 * min(took_ms) < found["saved_ms"] < 1.5 * max(took_ms)


def frees_on_lines_of_their_own(*_):
    first, second = torch.ones(2, 3000, 3000).unbind()[0], torch.ones(4000, 4000)
    del first
    second = None
    return second


def test_a_hook_of_a_module_is_named():
    model = Net(products=4)
    model.net.register_forward_hook(requests)

    assert finding(fit(model, loader(26), watch=StallWatch(**SOON)), "slow_line")["subject"] == "requests"


@pytest.mark.parametrize(
    "extra",
    [
        lambda *_: multiply(100),
        lambda *_: torch.ones(2000, 2000).exp().sum(),
        frees_on_lines_of_their_own,
        lambda module, *_: [module.net(torch.ones(1, 8)).shape for _ in range(150)],
    ],
    ids=["products", "large tensors", "freeing", "many small calls"],
)
def test_on_a_cpu_tensor_work_is_no_slow_line(extra):
    assert "slow_line" not in warned(with_extra(extra))


def test_a_line_that_is_slow_too_seldom_for_the_window_is_named():
    def now_and_then(module, loss, step):
        if step % 20 == 5:
            time.sleep(0.4)  # rare

    found = finding(with_extra(now_and_then, steps=130), "slow_line")

    assert found["sites"][0]["text"].endswith("# rare") and found["severity"] == "warning"
    assert found["saved_ms"] == pytest.approx(20, rel=0.5)


@pytest.fixture
def threads(fake_clock, monkeypatch):
    """Those that have been started to sample slow steps."""
    started, start = [], spikes.SamplingThread
    monkeypatch.setattr(spikes, "SamplingThread", lambda *args: started.append(start(*args)) or started[-1])
    monkeypatch.setattr(spikes, "time", SimpleNamespace(monotonic=time.perf_counter, perf_counter=time.perf_counter))
    return started


@pytest.mark.parametrize(
    ("pauses_ms", "every_s"), [([], None), ([50], 0.01), ([800], 0.05), ([9000], 0.1), ([9000, 320], 0.02)]
)
def test_a_loop_is_sampled_no_more_often_than_its_slow_steps_need(threads, pauses_ms, every_s):
    pause_ms = dict(zip((60, 90), pauses_ms, strict=False))

    with Watcher() as watch:
        for step in watch.steps(range(300)):
            sleep(10 + pause_ms.get(step, 0))

    assert [thread.sampler.every_s for thread in threads] == pytest.approx([every_s] * bool(every_s), rel=0.01)


@pytest.mark.parametrize(("late_ms", "intervals_s"), [(100, [0.01]), (800, [0.01, 0.05])])
def test_after_enough_hiccups_only_a_far_slower_step_is_sampled(threads, late_ms, intervals_s):
    with Watcher() as watch:
        for step in watch.steps(range(900)):
            sleep(10 + 50 * (step % 20 == 0) + (late_ms - 50) * (step in (700, 800)))

    assert [thread.sampler.every_s for thread in threads] == pytest.approx(intervals_s, rel=0.01)


@pytest.mark.parametrize(
    ("hiccups", "ms", "stretches"),
    [([700, 1400, 2100], 40, 0), ([700, 800], 40, 1), ([700, 800, 1900, 2000], 40, 2), ([50], 500, 1)],
    ids=["far apart", "two together", "two together, twice", "a long one at the start"],
)
def test_hiccups_get_a_loop_sampled_only_for_a_while(threads, hiccups, ms, stretches):
    sampled = 0
    with Watcher() as watch:
        for step in watch.steps(range(3000)):
            sleep(10 + ms * (step in hiccups))
            sampled += any(not thread._stopped for thread in threads)

    assert len(threads) == stretches
    assert 300 * stretches <= sampled <= 500 * stretches, "40 ms is a hundredth of 400 steps"


@pytest.mark.parametrize(("pause", "stretches"), [(GC, 0), (COMPILE, 0), (OWN, 0), (None, 1)])
def test_a_pause_that_has_no_line_gets_no_loop_sampled(threads, pause, stretches):
    with Watcher() as watch:
        for step in watch.steps(range(300)):
            began = time.perf_counter()
            sleep(10 + 200 * (step == 60))
            if pause and step == 60:
                watch._driver.stage.timer.add_pause(pause, began, began + 0.2)

    assert len(threads) == stretches


def test_a_rare_line_is_named_after_many_smaller_hiccups():
    with Watcher(**SOON) as watch:
        for step in watch.steps(range(260)):
            multiply(4)
            time.sleep(0.1 * (step % 5 == 0))
            if step in (180, 210, 240):
                time.sleep(2.5)  # rare

    findings = watch.report().to_dict()["findings"]
    lines = [site["text"] for each in findings if each["kind"] == "slow_line" for site in each["sites"]]
    assert any(line.endswith("# rare") for line in lines)


def test_two_rare_lines_of_different_lengths_are_both_named():
    def often():
        time.sleep(0.25)

    def now_and_then(module, loss, step):
        if step % 3 == 0:
            often()
        if step % 21 == 19:
            time.sleep(1.5)

    report = with_extra(now_and_then, steps=150)

    saved_ms = {each["subject"]: each["saved_ms"] for each in report["findings"] if each["kind"] == "slow_line"}
    assert saved_ms == pytest.approx({"often": 250 / 3, "now_and_then": 1500 / 21}, rel=0.5)


def test_a_rare_line_stays_rare_when_one_falls_in_the_window_among_other_slow_steps():
    with Watcher(wait=16, warmup=1, active=4) as watch:
        for step in watch.steps(range(80)):
            with watch.part("logging"):
                time.sleep(0.1 * (step % 5 < 2))
            multiply(4)
            if step in (17, 18, 19, 24, 50, 60, 70):
                time.sleep(0.5)  # rare

    found = finding(watch.report().to_dict(), "slow_line")
    assert found["sites"][0]["text"].endswith("# rare") and "once in" in found["message"]


def test_a_line_of_every_step_that_is_slower_in_some_is_not_taken_for_a_rare_one():
    def uneven(module, loss, step):
        time.sleep(0.25 if step % 10 == 5 else 0.08)

    found = finding(with_extra(uneven, steps=70), "slow_line")

    assert found["saved_ms"] > 60, "the slower steps alone lose 17 ms a step"


def test_tensor_work_that_comes_now_and_then_is_no_slow_line():
    report = with_extra(lambda module, loss, step: multiply(400 * (step % 20 == 5)), steps=130)

    assert "slow_line" not in warned(report)


@pytest.mark.parametrize("every", [1, 20])
def test_a_slow_callback_has_its_line_and_is_blamed_once(every):
    class Plots(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, step):
            if step % every == 5 % every:
                compute(15 * every + 30)  # plots

    report = with_extra(None, steps=STEPS if every == 1 else 130, callbacks=[Plots()])

    assert blamed(report) == ["callback"] and finding(report, "callback")["sites"][0]["text"].endswith("# plots")


class SlowToSave:
    def __reduce__(self):
        sleep(100)
        return int, ()


def test_a_save_in_a_step_is_a_checkpoint_at_its_line(fake_clock):
    with Watcher(active=0) as watch:
        for step in watch.steps(range(40)):
            sleep(10)
            if step % 10 == 5:
                torch.save(SlowToSave(), "state.pt")  # saves

    found = finding(report := watch.report().to_dict(), "checkpoint")
    assert warned(report) == ["checkpoint"] and found["saving"] == pytest.approx(0.5, abs=0.01)
    assert found["sites"][0]["text"].endswith("# saves") and torch.load("state.pt", weights_only=False) == 0


@pytest.mark.parametrize(("batches", "noted"), [(30, True), (1, False)])
def test_the_whole_run_is_split_and_long_validation_is_noted(fake_clock, batches, noted):
    class SetsUp(Net):
        def setup(self, stage):
            sleep(500)

        def on_train_epoch_end(self):
            sleep(50)

    watch = StallWatch(active=0)

    report = fit(SetsUp(forward_ms=10), loader(10), loader(batches), watch=watch, max_epochs=3)

    expected = {"start_up": 500, "training": 300, "validation": 30 * batches, "checkpoints": 0, "epoch_boundaries": 100}
    assert report["run_time_ms"] == pytest.approx(expected | {"other": 50}, abs=5)
    assert "The run took" in str(watch.report())
    assert [each["severity"] for each in report["findings"] if each["kind"] == "validation"] == ["note"] * noted


def test_long_validation_comes_before_a_small_note(fake_clock):
    report = fit(Net(forward_ms=30), loader(40, fetch_ms=3), loader(100), watch=StallWatch(active=0))

    assert [each["kind"] for each in report["findings"]][:2] == ["validation", "data_wait"] and not warned(report)


def test_sampling_keeps_none_of_the_jobs_tensors_alive():
    def step():
        held = torch.ones(1)
        time.sleep(0.01)
        torch.save(held, io.BytesIO())
        return weakref.ref(held)

    gc.disable()
    try:
        with Watcher(**SOON) as watch:
            references = [step() for _ in watch.steps(range(20))]
        assert [each() for each in references] == [None] * 20
    finally:
        gc.enable()


def test_a_second_line_whose_time_varies_keeps_it():
    """The first line takes 3 ms. The second keeps the interpreter lock for 2 or 15, so it is sampled as it ends."""
    first, second = (CallStack((Line("train.py", number, "step", "__main__", True),), 0) for number in (1, 2))
    found = []
    for ms in (2, 15):
        found += [_InGap(Sample(first, 1, 1), gone * 1e3, (3 + ms - gone) * 1e3) for gone in (1, 2, 3)]
        found.append(_InGap(Sample(second, ms, ms), (3 + ms) * 1e3, 0))

    assert [each.ms for each in _after_the_main_line(found) if each.stack is second] == [2, 15]


def test_opening_and_closing_a_window_is_shown_as_our_own_time(fake_clock, monkeypatch):
    def slow_to_open(*arguments):
        sleep(700)
        return open_window(*arguments)

    monkeypatch.setattr("lit_stallwatch._record.probes.profiler.probe.open_window", slow_to_open)

    split = fit(Net(forward_ms=10), loader(60), watch=(watch := StallWatch()))["run_time_ms"]

    assert (split["stallwatch"], split["training"], split["other"]) == pytest.approx((700, 600, 0), abs=15)
    assert "StallWatch 5" in str(watch.report())
