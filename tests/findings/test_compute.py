"""Where compute goes, mistakes, slow operators and memory, in live runs on the CPU."""

import ctypes
import gc
import itertools
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import DATA, Net, blamed, finding, fit, loader, warned
from torch import nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from lit_stallwatch import StallWatch, Watcher, analyze
from lit_stallwatch._evidence import from_journal
from lit_stallwatch._evidence.operators import find_operators
from lit_stallwatch._record.probes import settings
from lit_stallwatch._replay.layout import lay_out
from lit_stallwatch._statistics import steady_growth
from lit_stallwatch._traces.reader import read_trace

SOON = {"wait": 12, "warmup": 2, "active": 4, "device": "cpu"}


def train(model, loss_of, steps=26, after=lambda loss: None):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with Watcher(**SOON) as watch:
        for _ in watch.steps(range(steps)):
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
            after(loss)
    return watch.report()


def subjects(report, kind="setting"):
    return [each["subject"] for each in report["findings"] if each["kind"] == kind]


def perceptron(width=512, depth=2):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())))


def test_compute_is_split_by_module_and_operator_at_the_users_line():
    model, inputs = perceptron(), torch.randn(512, 512)

    def loss_of():
        outputs = model(inputs)  # the model
        return outputs.mean()

    report = train(model, loss_of)

    loop = report.to_dict()["loops"]["train"]
    for row, name in ((loop["modules"][0], "Linear"), (loop["operators"][0], "linear")):
        assert (row["name"], row["text"]) == (name, "outputs = model(inputs)  # the model")
        assert row["share"] > 0.6 and 0 < row["backward_ms"] < row["ms"] <= loop["step_ms"] and row["flops_per_s"] > 1e8
    assert "Compute by module: Linear" in str(report) and not subjects(report.to_dict(), "slow_op")


@pytest.mark.parametrize(
    ("module", "size"),
    [
        (nn.Linear(8, 24), (5, 3, 8)),
        (nn.Conv2d(4, 6, 3, stride=2, padding=1), (2, 4, 9, 9)),
        (nn.Conv1d(4, 4, 5, dilation=2, groups=2), (2, 4, 30)),
        (nn.ConvTranspose2d(4, 6, 2, stride=2), (2, 4, 5, 5)),
    ],
    ids=str,
)
def test_work_is_counted_as_torch_counts_it(module, size):
    inputs = torch.randn(size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        module(inputs)
    with profile(record_shapes=True) as profiler:
        module(inputs).sum().backward()
    profiler.export_chrome_trace("trace.json")

    trace = read_trace(Path("trace.json"))
    operators = find_operators(trace, lay_out(trace), [0])

    flops = [
        sum(piece.counted.flops for each in operators if each.is_node == node for piece in each.pieces if piece.counted)
        for node in (False, True)
    ]
    assert flops == [counter.get_total_flops(), 2 * counter.get_total_flops()]


def test_a_trace_file_gives_operators_and_with_stacks_modules():
    model = perceptron()
    with profile(with_stack=True) as profiler:
        model(torch.randn(512, 512)).sum().backward()
    profiler.export_chrome_trace("trace.json")

    loop = analyze("trace.json").to_dict()["loops"]["trace"]

    assert (loop["operators"][0]["name"], loop["modules"][0]["name"], loop["operators"][0]["flops_per_s"]) == (
        "linear",
        "Linear",
        None,
    )


def as_recorded_and_with_cores(name, monkeypatch):
    """The second report is of the same times, had the loop never waited for a core."""
    recorded, read_sampled = analyze(DATA / "runs" / name).to_dict(), from_journal.read_sampled
    monkeypatch.setattr(from_journal, "read_sampled", lambda *args: replace(read_sampled(*args), crowding=1.0))
    return recorded, analyze(DATA / "runs" / name).to_dict()


def test_no_operator_is_blamed_while_its_threads_lack_cores(monkeypatch):
    """The demo, with two threads on two cores, beside eight busy processes."""
    crowded, with_cores = as_recorded_and_with_cores("crowded_cpu", monkeypatch)

    assert warned(crowded) == ["data_wait"] and "loop had a core for only" in str(crowded["caveats"])
    assert subjects(with_cores, "slow_op") and "had a core" not in str(with_cores["caveats"])


def test_an_operator_is_not_blamed_for_the_time_in_which_its_one_thread_had_no_core(monkeypatch):
    """A healthy perceptron, which had a core for 4% of its window."""
    crowded, with_cores = as_recorded_and_with_cores("crowded_thread", monkeypatch)

    assert warned(crowded) == [] and subjects(with_cores, "slow_op") == ["linear in Linear"]


@pytest.mark.parametrize("slow", [True, False])
def test_a_cheap_forward_with_a_costly_backward_is_named(slow):
    """Each pass needs the one before. Otherwise the slices would go with a finding about the loop."""
    model, inputs = perceptron(64), torch.randn(12, 150, 256)
    model.weights = nn.Parameter(torch.ones(()))

    def loss_of():
        states, hidden = inputs * model.weights, 0
        rows = states.unbind(1)
        for at in range(0, 150, 5):
            row = states[:, at] if slow else rows[at]  # sliced
            hidden = torch.tanh(hidden + row)
        return hidden.sum()

    report = train(model, loss_of).to_dict()

    assert bool(subjects(report, "slow_op")) == slow
    assert not slow or ("slow_op" in warned(report) and "unbind()" in finding(report, "slow_op")["fix"])
    assert not slow or finding(report, "slow_op")["sites"][0]["text"].endswith("# sliced")


@pytest.mark.parametrize("on", [True, False])
def test_anomaly_detection_is_a_warning_at_its_line(on):
    model, inputs, ended_s = perceptron(16, depth=30), torch.randn(8, 16), []

    with torch.autograd.set_detect_anomaly(on):  # switched on
        report = train(model, lambda: model(inputs).mean(), after=lambda _: ended_s.append(time.monotonic())).to_dict()

    assert ("anomaly_mode" in subjects(report)) == on
    if on:
        fastest_ms = np.diff(ended_s).min() * 1e3  # not the mean: the machine may slow down after the window
        assert blamed(report) == ["setting"] and finding(report, "setting")["saved_ms"] > 0.4 * fastest_ms
        assert finding(report, "setting")["sites"][0]["text"].endswith("# switched on")


@pytest.mark.parametrize(("loop", "autocasts"), [("validate", False), ("train", False), ("validate", True)])
@pytest.mark.parametrize("recording", [True, False])
def test_gradients_in_evaluation_are_a_mistake_at_the_models_line(recording, loop, autocasts):
    model, inputs = perceptron(16, depth=30).eval(), torch.randn(8, 16)

    with Watcher(**SOON) as watch, torch.set_grad_enabled(recording):
        for _ in watch.steps(range(26), loop=loop):
            with torch.autocast("cpu", enabled=autocasts):
                model(inputs)  # evaluates

    report = watch.report().to_dict()
    assert subjects(report) == ["grad_in_eval"] * recording
    assert not recording or finding(report, "setting")["sites"][0]["text"].endswith("# evaluates")


@pytest.mark.parametrize(("threads", "cores", "advised"), [(8, 2, 2), (1, 16, 16), (2, 2, None), (1, 2, None)])
def test_too_many_or_too_few_threads(monkeypatch, threads, cores, advised):
    monkeypatch.setattr(settings, "cores_per_rank", lambda *_: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model, inputs = perceptron(), torch.randn(1024, 512)

    report = train(model, lambda: model(inputs).mean()).to_dict()

    fixes = [each["fix"] for each in report["findings"] if each["subject"] == "threads"]
    assert fixes == [f"Call torch.set_num_threads({advised}) before training."] * bool(advised)


@pytest.mark.parametrize("gpu", ["NVIDIA A10", None])
def test_a_gpu_that_stands_idle(monkeypatch, gpu):
    monkeypatch.setattr(settings, "idle_gpu", lambda: gpu)
    model, inputs = perceptron(), torch.randn(1024, 512)

    assert ("unused_gpu" in subjects(train(model, lambda: model(inputs).mean()).to_dict())) == bool(gpu)


@pytest.mark.parametrize("fused", [False, True])
def test_a_fused_optimizer_is_offered_in_a_note_unless_it_is_in_use(fused, caplog):
    class Wide(Net):
        def configure_optimizers(self):
            self.net = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 2))
            return torch.optim.AdamW(self.parameters(), fused=True) if fused else torch.optim.AdamW(self.parameters())

    report = fit(Wide(), loader(26), watch=StallWatch())

    offered = [each for each in report["findings"] if each["subject"] == "fused_optimizer"]
    assert [each["severity"] for each in offered] == ["note"] * (not fused)
    assert fused or (report["saving_if_all_fixed"] or 0) < offered[0]["saving"], "an opportunity is not counted in it"
    assert ("Already in use: a fused optimizer." in caplog.text, "Opportunities" in caplog.text) == (fused, not fused)
    assert fused or report["loops"]["train"]["summary"].startswith("Compute sets the pace. A fused optimizer would")


@pytest.fixture
def no_spare_heap():
    """A leak that fills what earlier tests have freed would not make the process grow."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def test_a_loss_that_is_kept_with_its_graph_is_named(no_spare_heap):
    model, inputs = perceptron(), torch.randn(1024, 512)
    totals = {"penalty": 0}

    def add_up(_):
        totals["penalty"] += model(inputs).mean()  # kept

    found = finding(train(model, lambda: model(inputs[:8]).mean(), steps=90, after=add_up).to_dict(), "memory")

    assert (found["severity"], found["subject"]) == ("warning", "host") and "runs out in about" in found["message"]
    assert [site["text"].endswith("# kept") for site in found["sites"]] == [True]


@pytest.mark.parametrize(("room", "grows"), [(1000, True), (45, False)])
def test_a_cache_that_levels_off_is_no_finding(room, grows, no_spare_heap):
    model, cache, keys = perceptron(16), {}, itertools.count()

    def remember(_):
        if (key := next(keys) % room) not in cache:
            cache[key] = torch.ones(1 << 20)

    report = train(model, lambda: model(torch.ones(16)).mean(), steps=100, after=remember).to_dict()

    assert subjects(report, "memory") == ["host"] * grows


@pytest.mark.parametrize(
    ("value_at", "growth"),
    [
        (lambda step: 2 * step, 2),
        (lambda step: 5, None),
        (lambda step: min(step, 70), None),
        (lambda step: 99 * (step > 50), None),
    ],
    ids=["steady", "flat", "levels off", "one jump"],
)
def test_growth(value_at, growth):
    steps = torch.arange(0, 100, 3).numpy()

    assert steady_growth(steps, [value_at(step) for step in steps]) == growth


def test_growth_is_seen_through_the_memory_that_a_window_gives_back():
    steps = torch.arange(0, 100, 3).numpy()
    values = 2 * steps - 90 * (steps > 80)

    assert (steady_growth(steps, values), steady_growth(steps, values, unknown_at=[79])) == (None, 2)


def test_the_backward_pass_of_an_autograd_function_is_not_put_down_to_the_operator_before_it():
    class Costly(torch.autograd.Function):
        forward = staticmethod(lambda context, values: values.clone())
        backward = staticmethod(lambda context, gradient: gradient + torch.ones(1 << 22).exp().sum())

    weights = torch.ones(4, requires_grad=True)
    with profile(record_shapes=True) as profiler:
        Costly.apply(weights.to(torch.float32)).sum().backward()
    profiler.export_chrome_trace("trace.json")

    report = analyze("trace.json").to_dict()

    assert report["loops"]["trace"]["operators"][0]["name"] == "CostlyBackward" and not subjects(report, "slow_op")
