"""Loops of many shapes, watched as `stallwatch run` watches them. Training takes 10 ms a batch, and evaluation 4."""

import itertools
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from clocks import sleep
from jobs import Batches, global_state, loader, warned
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lit_stallwatch import Watcher, analyze
from lit_stallwatch._analysis.paths import find_runs
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.steps import step_finder
from lit_stallwatch._script.steps.hooks import ScriptHooks

pytestmark = pytest.mark.usefixtures("fake_clock")
BATCH = Batches(1).batch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 2)

    def forward(self, inputs):
        sleep(10 if self.training else 4)
        return self.linear(inputs)


def new_optimizer(model):
    class Optimizer(torch.optim.SGD):  # torch wraps each class's `step` once, so a class of its own
        def step(self):
            pass

    return Optimizer(model.parameters())


class Job:
    def __init__(self):
        self.model = Model()
        self.optimizer = new_optimizer(self.model)

    def train(self, batch=BATCH, *, update=True):
        self.model.train()
        self.model(batch[0]).sum().backward()
        if update:
            self.optimizer.step()

    def evaluate(self, batches):
        self.model.eval()
        for batch in batches:
            with torch.no_grad():
                self.model(batch[0])


@contextmanager
def watched(**options):
    hooks = ScriptHooks(Request({"active": 0, **options}, root=os.getpid()))
    try:
        yield hooks
    finally:
        hooks.close()


def read_ahead(batches):
    """As Accelerate's loader and timm's prefetcher."""
    iterator = iter(batches)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


def epochs(job):
    train, validation = loader(20), loader(6)
    for _ in range(3):
        for batch in train:
            job.train(batch)
        job.evaluate(validation)


def new_loaders_each_epoch(job):
    for _ in range(3):
        for batch in loader(20):
            job.train(batch)
        job.evaluate(loader(6))


def workers(job):
    train = loader(20, num_workers=1, persistent_workers=True)
    for _ in range(3):
        for index, batch in enumerate(train):
            job.train(batch)
            if index == 14:
                break
        sleep(500)


def evaluated_first(job):
    validation = loader(6)
    job.evaluate(validation)
    for batch in loader(20):
        job.train(batch)
    job.evaluate(validation)


def one_loader_for_both(job):
    data = loader(20)
    for _ in range(2):
        job.evaluate(data)
        for batch in data:
            job.train(batch)


def zipped(job):
    first, second = loader(30), loader(20)
    for _ in range(2):
        for batch, _ in zip(first, second, strict=False):
            job.train(batch)
        job.evaluate(batch for batch, _ in zip(loader(6), loader(6), strict=True))


def peeked_at(job):
    train, validation = loader(20), loader(6)
    next(iter(validation))
    job.model(next(iter(train))[0])
    for batch in train:
        job.train(batch)
    job.evaluate(validation)


def statistics_first(job):
    train = loader(20)
    sum(batch[0].mean() for batch in train)
    for batch in train:
        job.train(batch)


def wrapped_and_read_ahead(job):
    train, validation = loader(20), loader(6)
    for _ in range(3):
        for batch in read_ahead(train):
            job.train(batch)
        sleep(500)
        job.evaluate(read_ahead(validation))


def one_batch_read_ahead(job):
    train, validation = loader(1), loader(1)
    for _ in range(12):
        for batch in read_ahead(train):
            job.train(batch)
        job.evaluate(read_ahead(validation))


def validation_inside_the_epoch(job):
    validation = loader(6)
    for index, batch in enumerate(loader(40)):
        job.train(batch)
        if index % 10 == 5:
            job.evaluate(validation)


def validation_between_fetch_and_forward(job):
    validation = loader(6)
    for index, batch in enumerate(loader(40)):
        if index % 10 == 5:
            job.evaluate(validation)
        job.train(batch)


def loader_inside_a_dataset(job):
    class Outer(IterableDataset):
        def __iter__(self):
            yield from loader(20)

    for batch in DataLoader(Outer(), batch_size=None):
        job.train(batch)


def nested_loops(job):
    inner = loader(5)
    for _ in loader(4):
        for batch in inner:
            job.train(batch)


def accumulating(job):
    for index, batch in enumerate(loader(40)):
        job.train(batch, update=index % 4 == 3)


def two_optimizers(job):
    other = new_optimizer(job.model)
    for batch in loader(20):
        job.train(batch)
        job.model.linear(batch[0]).sum().backward()
        other.step()


def fetched_and_left(job):
    train = loader(40)
    for _ in range(2):
        for index, batch in enumerate(train):
            if index == 10:
                break
            job.train(batch)
        sleep(500)


def new_iterator_each_step(job):
    train = loader(20)
    for _ in range(30):
        job.train(next(iter(train)))


def restarted_when_empty(job):
    train = loader(8)
    iterator = iter(train)
    for _ in range(30):
        try:
            batch = next(iterator)
        except StopIteration:
            iterator = iter(train)
            batch = next(iterator)
        job.train(batch)


def warmed_up_without_data(job):
    for _ in range(2):
        job.train()
    for batch in loader(20):
        job.train(batch)


def no_loader(job):
    job.evaluate([BATCH] * 5)
    for _ in range(30):
        job.train()
    sleep(500)


def no_loader_but_for_validation(job):
    validation = loader(6)
    for step in range(30):
        job.train()
        if step % 10 == 9:
            job.evaluate(validation)


def one_batch_again_and_again(job):
    batch = next(iter(loader(1)))
    for _ in range(30):
        job.train(batch)


def cycled(job):
    for batch in itertools.islice(itertools.cycle(loader(10)), 40):
        job.train(batch)


def actor_and_critic(job):
    actor = new_optimizer(job.model)
    for _ in range(30):
        job.train()
        job.model.linear(BATCH[0]).sum().backward()
        actor.step()


@pytest.mark.parametrize(
    ("shape", "steps_from", "trained", "evaluated"),
    [
        (epochs, "loader", 60, 18),
        (new_loaders_each_epoch, "loader", 60, 18),
        (workers, "loader", 45, 0),
        (evaluated_first, "loader", 20, 12),
        (one_loader_for_both, "loader", 40, 40),
        (zipped, "loader", 40, 12),
        (peeked_at, "loader", 20, 6),
        (statistics_first, "loader", 20, 0),
        (wrapped_and_read_ahead, "loader", 60, 18),
        (one_batch_read_ahead, "loader", 12, 12),
        (validation_inside_the_epoch, "loader", 40, 24),
        (validation_between_fetch_and_forward, "loader", 40, 24),
        (loader_inside_a_dataset, "loader", 20, 0),
        (nested_loops, "loader", 20, 0),
        (accumulating, "loader", 40, 0),
        (two_optimizers, "loader", 20, 0),
        (fetched_and_left, "loader", 20, 0),
        (new_iterator_each_step, "loader", 30, 0),
        (restarted_when_empty, "loader", 30, 0),
        (warmed_up_without_data, "loader", 22, 0),
        (no_loader, "optimizer", 30, 0),
        (no_loader_but_for_validation, "optimizer", 30, 18),
        (one_batch_again_and_again, "optimizer", 30, 0),
        (cycled, "optimizer", 40, 0),
        (actor_and_critic, "optimizer", 30, 0),
    ],
)
def test_steps_are_counted_and_timed(shape, steps_from, trained, evaluated):
    with watched():
        shape(Job())

    loops = analyze("stallwatch").to_dict()["loops"]
    expected = {"train": (trained, 10)} | ({"validate": (evaluated, 4)} if evaluated else {})
    assert {name: (loop["steps"], round(loop["step_ms"])) for name, loop in loops.items()} == expected
    assert loops["train"]["steps_from"] == steps_from


def test_the_runs_time_is_counted_once_though_steps_are_added_late():
    with watched():
        new_loaders_each_epoch(Job())

    split = analyze("stallwatch").to_dict()["run_time_ms"]
    assert (split["training"], split["validation"]) == pytest.approx((600, 72), abs=6)


@pytest.mark.parametrize(("fetch_ms", "kinds"), [(0, []), (10, ["data_wait"])])
def test_a_slow_loader_is_found_and_a_quick_one_is_not(fetch_ms, kinds):
    with watched():
        job = Job()
        for batch in loader(40, fetch_ms):
            job.train(batch)

    assert warned(analyze("stallwatch").to_dict()) == kinds


@pytest.mark.parametrize("compiled", [None, "module", "in place"])
def test_inference_is_cut_at_the_outermost_modules_calls(compiled):
    inner = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)))
    model = torch.compile(inner, backend="eager") if compiled == "module" else inner
    if compiled == "in place":
        model.compile(backend="eager")
    with watched(), torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        torch.compiler.reset()
        nn.Linear(8, 8)(BATCH[0])
        for _ in range(20):
            model(BATCH[0])
            sleep(4)
        sleep(500)

    loop = analyze("stallwatch").to_dict()["loops"]["predict"]
    assert (loop["steps"], round(loop["step_ms"]), loop["steps_from"]) == (20, 4, "module")
    assert loop["breakdown_ms"]["data_wait"] is None


def test_a_script_with_no_optimizer_has_its_evaluation_told_from_its_training():
    with watched():
        model = Model()
        for _ in range(2):
            for _ in range(15):
                model.train()(BATCH[0]).sum().backward()
            with torch.no_grad():
                for _ in range(5):
                    model.eval()(BATCH[0])

    loops = analyze("stallwatch").to_dict()["loops"]
    assert {name: (loop["steps"], round(loop["step_ms"])) for name, loop in loops.items()} == {
        "train": (30, 10),
        "validate": (10, 4),
    }


def test_a_compiled_function_is_compiled_once_and_whole():
    with watched(), torch._dynamo.config.patch(error_on_recompile=True):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(8, 2))
        optimizer, data = new_optimizer(model), loader(10)
        loss_of = torch.compile(lambda inputs: model(inputs).sum(), backend="eager", fullgraph=True)
        for _ in range(3):
            for batch in data:
                loss_of(batch[0]).backward()
                optimizer.step()

    assert analyze("stallwatch").to_dict()["loops"]["train"]["steps"] == 30


def test_inference_over_a_loader_is_cut_at_its_batches():
    with watched(), torch.no_grad():
        model = Model().eval()
        for batch in loader(10):
            for _ in range(5):  # as in generating text
                model(batch[0])

    loop = analyze("stallwatch").to_dict()["loops"]["predict"]
    assert (loop["steps"], round(loop["step_ms"]), loop["steps_from"]) == (10, 20, "loader")


def test_an_iterator_behaves_as_its_own_and_all_is_put_back():
    before = global_state(), dict(vars(nn.Module))
    with watched():
        job, iterator = Job(), iter(loader(5))
        assert isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter) and len(iterator) == 5
        for batch in iterator:
            job.train(batch)

    assert (global_state(), dict(vars(nn.Module))) == before


def test_marked_steps_need_nothing_to_iterate_over():
    job = Job()
    with Watcher(active=0) as watch:
        for step in range(30):
            watch.step()
            job.train()
            if step % 10 == 4:
                job.evaluate(watch.steps(loader(6), "validate"))
        for _ in range(5):
            watch.step("test")
            job.evaluate([BATCH])
        sleep(500)

    loops = watch.report().to_dict()["loops"]
    figures = {name: (loop["steps"], round(loop["step_ms"])) for name, loop in loops.items()}
    assert figures == {"train": (30, 10), "validate": (18, 4), "test": (5, 4)}
    assert (loops["train"]["breakdown_ms"]["data_wait"], loops["train"]["hidden_data_wait_ms"]) == (None, None)


def test_a_marked_step_names_its_loop_or_is_refused():
    with pytest.raises(ValueError, match=r"^loop must be"):
        Watcher().step("training")


@pytest.mark.parametrize(
    ("sizes", "keeps_model", "runs"),
    [((8, 64), False, [(8, 20), (64, 20)]), ((8, 8), False, [(8, 40)]), ((8, 64), True, [(64, 40)])],
)
def test_the_jobs_of_a_sweep_are_a_run_each_unless_they_are_alike(sizes, keeps_model, runs):
    def run(size, job):
        for batch in DataLoader(TensorDataset(torch.ones(20 * size, 8)), size):
            job.train(batch)

    with watched():
        kept = Job() if keeps_model else None
        for size in sizes:
            run(size, kept or Job())

    reports = [analyze(each.path).to_dict() for each in find_runs(Path("stallwatch"))]
    assert [each["loops"]["train"]["steps"] for each in reports] == [steps for _, steps in runs]
    assert keeps_model or [each["run"]["batch_size"] for each in reports] == [size for size, _ in runs]


@pytest.mark.parametrize(("models", "collections"), [(1, 0), (30, 9)])
def test_many_small_tasks_of_changing_sizes_are_not_each_looked_into(models, collections, monkeypatch):
    monkeypatch.setattr(step_finder, "gc", Mock())
    monkeypatch.setattr(step_finder, "_S_FOR_A_JOB_CHANGE", 1e12)

    with watched():
        jobs = [Job() for _ in range(models)]
        for task in range(30):
            for batch in DataLoader(TensorDataset(torch.ones(12, 8)), 3 + task % 2):
                jobs[task % models].train(batch)

    assert step_finder.gc.collect.call_count == collections
