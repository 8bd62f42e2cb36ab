"""Plain loops, and Fabric."""

import contextlib
import gzip
import html
import json
from pathlib import Path

import pytest
import torch
from jobs import Net, events, finding, global_state, loader, sites, sleep, warned
from lightning.fabric import Fabric
from tqdm import tqdm

from lit_stallwatch import Watcher
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.layout import lay_out
from lit_stallwatch._replay.traced_times import observe
from lit_stallwatch._traces.reader import read_trace

pytestmark = pytest.mark.usefixtures("fake_clock")


def train_step(model, optimizer, batch):
    loss = model.loss(batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@pytest.fixture
def job():
    """Fused, since operators take real time even on the fake clock: a busy machine would make fusing look worth it."""
    model = Net(forward_ms=5)
    return model, torch.optim.Adam(model.parameters(), fused=True)


@pytest.mark.observes
def test_two_lines_give_breakdown_window_lines_and_files(job):
    before, (model, optimizer) = global_state(), job
    model.net[0].weight.register_hook(lambda _: sleep(8))
    optimizer.register_step_pre_hook(lambda *_: sleep(3))

    with Watcher(dirpath="runs/a") as watch:
        for _ in range(2):
            for batch in tqdm(watch.steps(loader(25, fetch_ms=12))):
                train_step(model, optimizer, batch).item()
            with torch.no_grad():
                for batch in watch.steps(loader(5), loop="validate"):
                    model.loss(batch)

    report = watch.report().to_dict()
    parts = report["loops"]["train"]["breakdown_ms"]
    planted = {"data_wait": 12, "forward": 5, "backward": 8, "optimizer": 3}
    assert {part: parts[part] for part in planted} == pytest.approx(planted, abs=0.1)
    assert parts["logging"] is None
    assert [loop["steps"] for loop in report["loops"].values()] == [50, 10]
    assert [window["loop"] for window in report["windows"]] == ["train", "validate"]
    assert warned(report) == ["data_wait"]
    assert [site["text"] for site in sites(report)] == ["train_step(model, optimizer, batch).item()"]
    assert events("runs/a").Scalars("stallwatch/train/compute_ms")[0].value >= 16
    assert json.loads(Path("runs/a/report.json").read_text()) == report
    assert global_state() == before


def test_the_loader_keeps_its_length_and_attributes_and_can_be_used_again():
    with Watcher(active=0) as watch:
        steps = watch.steps(data := loader(3))
        assert (len(steps), steps.dataset, len(list(steps)), len(list(steps))) == (3, data.dataset, 3, 3)
        assert not hasattr(watch.steps(iter(range(3))), "__len__")
        assert list(watch.steps(number for number in range(4))) == [0, 1, 2, 3]

    assert watch.report().to_dict()["loops"]["train"]["steps"] == 10


@pytest.mark.parametrize("last", [1, 18])
def test_break_and_exceptions(job, last):
    before = global_state()
    with pytest.raises(ZeroDivisionError), Watcher() as watch:
        for index, batch in enumerate(watch.steps(loader())):
            train_step(*job, batch)
            if index == last:
                break
        assert not torch.autograd._profiler_enabled()
        for _ in watch.steps(loader(), loop="test"):
            raise ZeroDivisionError

    assert watch.report().to_dict()["loops"]["train"]["steps"] == last + 1
    assert global_state() == before


def test_validation_inside_a_training_step_is_not_training_time(job):
    with Watcher(active=0) as watch:
        for index, batch in enumerate(watch.steps(loader(12))):
            train_step(*job, batch)
            for _ in watch.steps(range(2 * (index % 4 == 3)), loop="validate"):
                sleep(100)

    loops = watch.report().to_dict()["loops"]
    assert (loops["train"]["steps"], loops["validate"]["steps"]) == (12, 6)
    assert loops["train"]["step_ms"] == pytest.approx(5, abs=0.1)


def test_parts_can_be_marked_by_name(job):
    with Watcher(active=0) as watch:
        for batch in watch.steps(loader(15)):
            train_step(*job, batch)
            with watch.part("logging"):
                sleep(4)
            with watch.part("moving average"):
                sleep(12)

    report = watch.report().to_dict()
    assert warned(report) == ["callback", "logging"]
    assert finding(report, "callback")["subject"] == "moving average"


@pytest.mark.real_time  # the compiler would treat a clock that is written in Python differently
def test_a_compiled_step_with_its_optimizer_gets_no_new_graph():
    def graphs(steps):
        torch.compiler.reset()
        made, model = [], Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = torch.compile(train_step, backend=lambda graph, _: made.append(1) or graph.forward)
        for batch in steps(loader(12)):
            step(model, optimizer, batch)
        return len(made)

    with Watcher(wait=3) as watch:
        watched = graphs(watch.steps)

    assert watched == graphs(iter) > 0


@pytest.mark.real_time
def test_a_trace_has_the_same_parts_as_the_timer_where_a_step_has_two_backward_passes(job):
    with Watcher(wait=1, warmup=0, active=2) as watch:
        for batch in watch.steps(loader(4)):
            for _ in range(2):
                job[0].loss(batch).backward()
                sleep(20)
                job[1].step()

    trace = read_trace(Path("stallwatch", watch.report().to_dict()["windows"][0]["path"]))
    traced = observe(trace, lay_out(trace)).host_ms.mean(axis=0)
    assert (traced[Part.OTHER] >= 40, traced[Part.FORWARD] >= 10) == (True, True)


def test_fabric(job):
    fabric = Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(job[0].net, job[1])

    with Watcher() as watch:
        for batch in watch.steps(fabric.setup_dataloaders(loader(25, fetch_ms=10))):
            fabric.backward(model(batch[0]).sum())
            optimizer.step()

    report = watch.report().to_dict()
    assert "worker" in finding(report, "data_wait")["fix"]
    assert report["loops"]["train"]["breakdown_ms"]["backward"] > 0
    assert sites(report) == []


@pytest.mark.observes
def test_in_a_notebook_a_site_is_its_cell_and_the_report_is_html():
    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    cell = """import torch, lit_stallwatch
layer = torch.nn.Linear(2, 2)
with lit_stallwatch.Watcher(active=0, device="cpu") as watch:
    for batch in watch.steps(torch.ones(5, 2)):
        layer(batch).tolist()
"""
    try:
        shell.run_cell(cell, store_history=True).raise_error()
        report = shell.user_ns["watch"].report()
        page = shell.display_formatter.formatters["text/html"]
        page.enabled = True
        assert "layer(batch).tolist()" in html.unescape(page(report))
    finally:
        type(shell).clear_instance()

    (site,) = sites(report.to_dict())
    assert (site["file"].startswith("Cell In["), site["line"]) == (True, 5)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"^device must"):
        Watcher(device="gpu")
    with pytest.raises(ValueError, match=r"^loop must"):
        Watcher().steps([], loop="")
    with pytest.raises(ValueError, match=r"^loader must"):
        Watcher().steps(5)


def test_work_between_epochs_and_a_report_are_not_the_loaders(job):
    with Watcher(active=0) as watch:
        for _ in range(3):
            for batch in watch.steps(loader(10)):
                train_step(*job, batch)
            sleep(100)
            watch.report()

    assert warned(watch.report().to_dict()) == []


def test_two_loaders_zipped_are_one_step():
    with Watcher(active=0) as watch:
        assert len(list(zip(watch.steps(loader(9, 3)), watch.steps(loader(9, 4)), strict=False))) == 9

    loop = watch.report().to_dict()["loops"]["train"]
    assert (loop["steps"], loop["breakdown_ms"]["data_wait"]) == (9, pytest.approx(7, abs=0.1))


def test_unmarked_work_is_not_called_compute(job):
    with Watcher(active=0) as watch:
        for batch in watch.steps(loader(10)):
            train_step(*job, batch)
            sleep(6)

    assert "watch.part() can name it" in watch.report().to_dict()["loops"]["train"]["summary"]


@pytest.mark.parametrize("keep", [False, True], ids=["dropped at once", "kept for the step"])
def test_a_new_iterator_at_each_step(keep):
    with Watcher(active=0) as watch:
        batches = watch.steps(range(100))
        for _ in range(12):
            next(iterator := iter(batches)) if keep else next(iter(batches))
            sleep(20)
        iterator = None  # noqa: F841

    report = watch.report().to_dict()
    assert (report["loops"]["train"]["steps"], report["loops"]["train"]["step_ms"] >= 20) == (12, True)


@pytest.mark.parametrize("same_loader", [True, False])
def test_a_half_used_iterator_does_not_end_the_measuring(same_loader):
    with Watcher(active=0) as watch:
        batches = watch.steps(range(10))
        next(peeked := iter(batches if same_loader else watch.steps(range(3))))
        for _ in batches:
            sleep(5)
        assert next(peeked) == 1

    loop = watch.report().to_dict()["loops"]["train"]
    assert (loop["steps"] >= 10, loop["step_ms"] >= 5) == (True, True)


@pytest.mark.parametrize(("cycle", "steps"), [(1, [5]), (8, [8]), (30, [5, 30])])
def test_a_window_holds_whole_cycles_of_accumulation(cycle, steps):
    model = Net()
    optimizer = model.configure_optimizers()
    with Watcher() as watch:
        for index, batch in enumerate(watch.steps(loader(80))):
            model.loss(batch).backward()
            if index % cycle == cycle - 1:
                optimizer.step()

    windows = watch.report().to_dict()["windows"]
    assert [window["steps"] for window in windows] == steps
    assert b"Optimizer.step" in gzip.decompress(Path("stallwatch", windows[-1]["path"]).read_bytes())


@pytest.mark.parametrize("name", ["torch.compile", "garbage collection", "StallWatch"])
def test_a_part_may_have_any_name(name):
    with Watcher(active=0) as watch:
        for _ in watch.steps(range(15)):
            with watch.part(name):
                sleep(15)

    warnings = [each for each in watch.report().to_dict()["findings"] if each["severity"] == "warning"]
    assert [(each["kind"], each["subject"]) for each in warnings] == [("callback", name)]


def shuffled():
    return torch.utils.data.DataLoader(range(40), batch_size=4, shuffle=True)


def test_a_seeded_job_gets_the_same_batches():
    def job(wrap):
        torch.manual_seed(0)
        early = iter(wrap(shuffled()))
        drawn = [torch.rand(1), next(early)]
        return drawn + [torch.cat(pair) for pair in zip(wrap(shuffled()), wrap(shuffled()), strict=True)]

    with Watcher(active=0) as watch:
        torch.testing.assert_close(job(watch.steps), job(lambda batches: batches))


def test_a_bad_sample_does_not_end_the_epoch():
    data = torch.utils.data.DataLoader(range(12), batch_size=None, collate_fn=lambda index: 1 / (index - 5))
    seen = 0
    with Watcher(active=0) as watch:
        batches = iter(watch.steps(data))
        for _ in range(len(batches)):
            with contextlib.suppress(ZeroDivisionError):
                next(batches)
                seen += 1
        assert next(batches, None) is None

    assert seen == watch.report().to_dict()["loops"]["train"]["steps"] == 11


def test_a_setting_reaches_the_loader():
    data = shuffled()

    Watcher().steps(data).collate_fn = len

    assert next(iter(data)) == 4


def test_two_new_iterators_at_each_step_make_one_step():
    with Watcher(active=0) as watch:
        for _ in range(20):
            next(iter(watch.steps(range(3)))), next(iter(watch.steps("abc")))
            sleep(20)

    assert watch.report().to_dict()["loops"]["train"]["steps"] == 20


def test_a_batch_of_another_loop_does_not_take_the_rest_of_the_step():
    with Watcher(active=0) as watch:
        for _ in watch.steps(range(12)):
            next(iter(watch.steps(range(3), loop="validate")))
            sleep(30)

    report = watch.report().to_dict()
    assert report["loops"]["validate"]["step_ms"] < 15
    assert "missing from the step time" in " ".join(report["caveats"])


def test_a_loader_that_starts_again_at_each_step_is_not_given_more_workers():
    data = loader(4, fetch_ms=15)
    with Watcher(active=0) as watch:
        for _ in range(20):
            next(iter(watch.steps(data)))
            sleep(5)

    assert finding(watch.report().to_dict(), "data_wait")["fix"].startswith("Keep one iterator")


def test_a_job_that_crashes_says_so():
    with pytest.raises(MemoryError), Watcher(active=0) as watch:
        for _ in watch.steps(range(9)):
            raise MemoryError

    assert "The job ended in MemoryError." in watch.report().to_dict()["caveats"]
