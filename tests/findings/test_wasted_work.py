"""Each job that wastes work is told so at its line, and its twin is not. They run for real, so no saving is checked."""

import random
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
import wasted_jobs
from jobs import Net, fit, loader
from torch import nn
from wasted_jobs import JOBS, Job

from lit_stallwatch import StallWatch, Watcher, analyze
from lit_stallwatch._evidence import compute, sampled
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.probes import memory
from lit_stallwatch._record.probes.profiler import memory_ceiling

pytestmark = [pytest.mark.no_gpu, pytest.mark.usefixtures("other_tests_hidden")]


def wasted(job, steps=26):
    with Watcher() as watch:
        for batch in watch.steps(job.batches[:steps]):
            job.step(batch)
    return [each for each in watch.report().to_dict()["findings"] if each["kind"] == "wasted_work"]


@pytest.mark.parametrize(
    "name",
    [
        "pad_to_limit",
        "second_forward",
        "constant_input",
        "no_cache",
        "needless_recompute",
        "per_token_loss",
        "group_per_parameter",
    ],
)
def test_waste_is_named_at_its_line_and_its_fix_is_silent(name):
    (found,) = wasted(JOBS[name]())

    assert found["subject"] == JOBS[name].subject
    assert found["sites"][0]["text"].endswith(f"# stall: {name}")
    assert wasted(JOBS[name](fixed=True)) == []


def test_padding_from_mixed_lengths_has_another_fix_than_that_from_a_limit():
    (found,) = wasted(wasted_jobs.MixedLengths())

    assert "from mixing long and short samples" in found["title"] and found["changes"] == "training"
    assert wasted(wasted_jobs.MixedLengths(fixed=True)) == []


class Sound(Job):
    """With no mask, and with a convolution that shortens it. If it is `fixed`, the step cuts the padding off."""

    def make_model(self):
        return nn.Sequential(nn.Conv1d(1, 32, 10, 5), nn.GELU(), nn.Conv1d(32, 32, 8, 4), nn.GELU())

    def make_batch(self):
        clips = [torch.randn(random.randint(1500, 2000)) for _ in range(8)]
        return torch.stack([F.pad(clip, (0, 16000 - len(clip))) for clip in clips])

    def loss(self, batch):
        return self.model(batch[:, None, : 2000 if self.fixed else None]).square().mean()


def test_padded_sound_counts_only_if_the_model_computes_on_the_padding():
    (found,) = wasted(Sound())

    assert "fixed limit of 16,000" in found["title"] and "16000 - len(clip)" in found["sites"][0]["text"]
    assert found["changes"] == "training"
    assert wasted(Sound(fixed=True)) == []


@pytest.mark.parametrize(
    ("name", "fixed"), [("consistency", False), ("consistency", True), ("gan", False), ("recurrence", False)]
)
def test_work_that_is_needed_is_silent(name, fixed):
    assert wasted(JOBS[name](fixed)) == []


class AccuracyWithDropout(wasted_jobs.Consistency):
    def loss(self, batch):
        loss = self.model.forward(batch).square().mean()
        self.accuracy = self.model.forward(batch).argmax(1)  # again
        return loss


def test_another_draw_of_dropout_is_wasted_if_the_loss_is_complete():
    (found,) = wasted(AccuracyWithDropout())

    assert found["sites"][0]["text"].endswith("# again") and found["changes"] == "numerics"


class FrozenAtFirst(wasted_jobs.Consistency):
    def make_model(self):
        return wasted_jobs.mlp(self.width, 4)

    def loss(self, batch):
        self.sample = self.model.requires_grad_(False)(batch)  # needless
        return self.model.requires_grad_(True)(batch).square().mean()


def test_of_two_calls_the_one_with_no_gradients_is_the_needless_one():
    (found,) = wasted(FrozenAtFirst())

    assert found["sites"][0]["text"].endswith("# needless") and found["changes"] == "nothing"


def test_a_job_that_gets_one_batch_over_and_over_repeats_nothing():
    job = wasted_jobs.ConstantInput()
    job.batches = job.batches[:1] * 26

    assert wasted(job) == []


def test_recomputing_is_silent_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 4 << 20)

    assert wasted(wasted_jobs.NeedlessRecompute()) == []


@pytest.mark.parametrize(("size", "subjects"), [(8, ["python_loop"]), (256, [])])
def test_a_slow_cpu_does_not_make_large_products_tiny(size, subjects, monkeypatch):
    monkeypatch.setattr(compute, "_CPU_FLOPS_PER_US", 50 * compute._CPU_FLOPS_PER_US)
    matrix = torch.ones(size, size)

    def step(_):
        for _ in range(20_000 // size):
            torch.mm(matrix, matrix)

    wasted(Mock(batches=[matrix] * 26, step=step))
    findings = analyze(next(Path().glob("**/records")).parent).to_dict()["findings"]  # in this process

    assert [each["subject"] for each in findings if each["kind"] == "wasted_work"] == subjects


def test_a_loop_is_named_in_a_step_that_is_too_large_to_trace(monkeypatch):
    monkeypatch.setattr(memory_ceiling.MemoryCeiling, "record", memory_ceiling.MemoryCeiling._cut_off)
    job = wasted_jobs.PerTokenLoss()
    job.batches = [torch.randint(100, (16, 33))] * 26

    (found,) = wasted(job)

    assert not list(Path().glob("**/raw/*/*"))
    assert found["sites"][0]["text"].endswith("# stall: per_token_loss") and "512 passes" in found["message"]

    # Calls that take long are still tiny if they only waited for a core.
    monkeypatch.setattr(sampled, "find_untraced_loops", find := Mock(wraps=sampled.find_untraced_loops))
    analyze(next(Path().glob("**/records")).parent)
    journal, times, samples, crowding = find.call_args.args
    times.base = 100 * times.base
    assert [len(find(journal, times, samples, crowding * by)) for by in (100, 1)] == [1, 0]

    # A backward pass that is far too long for the rest of the model is that of the loop's slices.
    times.base[:, Part.BACKWARD] = 1000 * times.base[:, [Part.FORWARD, Part.OTHER]].sum(axis=1)
    (loop,) = find(journal, times, samples, crowding * 100)
    assert loop.ms == pytest.approx(times.mean(times.base).sum(), rel=0.01)


def test_graph_breaks_are_named_and_watching_compiles_nothing_more(monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr(wasted_jobs.GraphBreaks, "backend", "aot_eager")
    found = {}
    for fixed in (False, True):
        torch.compiler.reset()
        (job := wasted_jobs.GraphBreaks(fixed)).step(job.batches[0])
        graphs = counters["stats"]["unique_graphs"]
        found[fixed] = wasted(job)
        assert counters["stats"]["unique_graphs"] == graphs
    torch.compiler.reset()

    assert [each["sites"][0]["text"] for each in found[False]] == ["if peak > 100:  # stall: graph_breaks"]
    assert found[True] == []


def test_lightning_is_told_of_a_second_pass():
    class Twice(Net):
        def training_step(self, batch, batch_idx):
            rows = torch.full((256, 256), float(batch_idx))
            loss = self.net(rows).square().mean()
            self.log("peak", self.net(rows).max())  # again
            return loss

    model = Twice()
    model.net = wasted_jobs.mlp(256, 6)

    found = [each for each in fit(model, loader(26), watch=StallWatch())["findings"] if each["kind"] == "wasted_work"]

    assert [each["sites"][0]["text"].endswith("# again") for each in found] == [True]


def test_looking_at_batches_and_modules_changes_no_result():
    watched = wasted_jobs.PadToLimit(fixed=True)
    wasted(watched)
    plain = wasted_jobs.PadToLimit(fixed=True)
    for batch in plain.batches[:26]:
        plain.step(batch)

    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
