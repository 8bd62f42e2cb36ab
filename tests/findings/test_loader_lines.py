"""Where a batch's time goes. Samples need real time, so each stall is far longer than the step around it."""

import gc
import signal
import sys
import threading
import time
from itertools import islice

import pytest
import torch
from jobs import Net, blamed, finding, fit, global_state, loader, multiply, script, warned
from slow_data import PIPELINE, RandomRows, Rows, Stream, note_worker, slow_collate, slow_sampler
from torch.utils.data import DataLoader, TensorDataset

from lit_stallwatch import StallWatch, Watcher
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.sampling.own_time import OwnTime
from lit_stallwatch._record.sampling.stacks import COARSE_S, StackSampler

SOON = {"wait": 6, "warmup": 2, "active": 4}


def watched(data, steps=26, step=lambda: multiply(4), **options):
    with Watcher(**SOON | options) as watch:
        for _ in islice(watch.steps(data), steps):
            step()
    return watch.report().to_dict()


def first_site(data, **options):
    return finding(watched(data, **options), "data_wait")["sites"][0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn"},
        {"num_workers": 1, "multiprocessing_context": "forkserver"},
    ],
    ids=str,
)
def test_the_slow_line_is_found_wherever_the_batch_is_made(options):
    site = first_site(DataLoader(Rows(wait_ms=200), **options))

    assert site["text"].endswith("# waits") and site["file"].endswith("slow_data.py")
    assert site["share"] > 0.6 and site["waiting_ms"] > site["cpu_ms"]


@pytest.mark.parametrize("workers", [0, 1])
def test_computing_is_told_from_waiting(workers):
    site = first_site(DataLoader(Rows(wait_ms=5, compute_ms=60), num_workers=workers))

    assert site["text"].endswith("# computes") and site["cpu_ms"] > site["waiting_ms"]
    assert site["library_frame"].startswith("imaging.py")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("mark", "make"),
    [
        ("# streams", lambda **options: DataLoader(Stream(), **options)),
        ("# collates", lambda **options: DataLoader(Rows(), collate_fn=slow_collate, **options)),
        ("# samples", lambda **options: DataLoader(Rows(), batch_sampler=slow_sampler(), **options)),
    ],
    ids=["stream", "collate", "sampler"],
)
def test_each_stage_of_a_loader_has_its_line(mark, make, workers):
    found = finding(watched(make(num_workers=workers)), "data_wait")

    assert found["sites"][0]["text"].endswith(mark)
    assert mark != "# samples" or ("num_workers" not in found["fix"] and found["basis"] == "bound")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_is_named_at_the_line_that_builds_it(workers):
    found = finding(watched(DataLoader(Rows(transform=PIPELINE), num_workers=workers)), "data_wait")

    assert (found["sites"][0]["op"], found["sites"][0]["text"]) == ("Jitter", "Jitter(),  # built")
    assert "on 64x48 images before Crop" in found["message"] and "put it after Crop" in found["fix"]


def test_a_librarys_transform_is_named_with_no_pipeline_around_it():
    blur = torch.nn.AvgPool2d(41, stride=1)  # slow

    class Images(Rows):
        def __getitem__(self, index):
            return self.transform(torch.ones(1, 200, 200))

    site = first_site(DataLoader(Images(transform=blur)))

    assert site["op"] == "AvgPool2d"


def test_a_lone_transform_of_ones_own_has_its_slow_line():
    site = first_site(DataLoader(Rows(transform=PIPELINE.transforms[0])))

    assert (site["op"], site["function"]) in [(None, "__call__"), (None, "compute")]


def test_under_lightning_workers_are_reached_though_they_start_before_training_does():
    report = fit(Net(products=4), loader(26, fetch_ms=300, num_workers=1), watch=StallWatch(**SOON))

    assert finding(report, "data_wait")["sites"][0]["function"] == "sleep"


def test_an_iterator_made_at_each_step_is_named_and_gets_no_more_workers():
    data = DataLoader(Rows(), num_workers=1)

    def stream():
        while True:
            yield next(iter(data))  # starts

    found = finding(watched(stream()), "data_wait")

    assert found["sites"][0]["text"].endswith("# starts")
    assert found["fix"].startswith("Keep one iterator") and "num_workers" not in found["fix"]


def test_a_table_in_memory_is_told_to_fetch_whole_batches():
    found = finding(watched(DataLoader(TensorDataset(torch.ones(200_000, 2)), batch_size=4096)), "data_wait")

    assert "BatchSampler" in found["sites"][0]["example"] and "num_workers" not in found["fix"]


def test_a_fetch_inside_a_step_is_data_wait():
    second = iter(DataLoader(Rows(wait_ms=60)))

    report = watched(range(100), step=lambda: next(second))

    assert blamed(report) == ["data_wait"] and finding(report, "data_wait")["sites"][0]["text"].endswith("# waits")


def test_workers_that_started_too_early_are_said_to_be_out_of_reach():
    early = iter(DataLoader(Rows(wait_ms=200), num_workers=1))

    report = watched(early)

    assert "data_wait" in warned(report) and any("could not be sampled" in each for each in report["caveats"])


def test_a_loader_that_keeps_up_raises_nothing():
    assert blamed(watched(DataLoader(Rows(wait_ms=2), num_workers=1), step=lambda: multiply(600))) == []


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_batches_and_random_numbers_are_the_same_with_and_without_us(options):
    def batches(wrap):
        import lightning

        lightning.seed_everything(0)
        data = DataLoader(RandomRows(wait_ms=1), 2, shuffle=True, worker_init_fn=note_worker, **options)
        seen = torch.cat([batch for _ in range(2) for batch in wrap(data)])
        assert data.worker_init_fn is note_worker
        return seen, torch.rand(1)

    with Watcher(**SOON, repeat=0) as watch:
        ours = batches(watch.steps)

    assert all(map(torch.equal, ours, batches(iter)))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_sampling_takes_no_signal_timer_or_tracer_and_puts_everything_back():
    def state():
        timers = [signal.getitimer(each) for each in (signal.ITIMER_REAL, signal.ITIMER_PROF)]
        return timers, signal.getsignal(signal.SIGALRM), signal.getsignal(signal.SIGPROF), sys.gettrace()

    before, everything, during = state(), global_state(), []

    watched(DataLoader(Rows(), num_workers=1), step=lambda: during.append(state()))

    assert during == [before] * 26 and global_state() == everything


def test_sampling_survives_transforms_that_let_go_of_the_interpreter_as_they_free_their_tensors():
    done = script("""
import gc, torch
from itertools import islice
from slow_data import Compose, Rows
from lit_stallwatch import Watcher

class Copy:
    def __call__(self, image):
        for _ in range(5):
            image = torch.ones(3, 64, 64)
            cycle = [image]
            cycle.append(cycle)
        return image

gc.set_threshold(20)
with Watcher(wait=0, active=20, repeat=0) as watch:
    for _ in islice(watch.steps(torch.utils.data.DataLoader(Rows(transform=Compose([Copy()] * 20)), 20)), 150):
        pass
print(gc.isenabled())
""")

    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_the_time_in_which_the_sampler_is_held_up_goes_to_the_line_that_it_saw_last(monkeypatch):
    monkeypatch.setattr(OwnTime, "_state", lambda _: b"S")  # or the time could be a pause of the machine
    may_go_on, has_gone_on = threading.Semaphore(0), threading.Semaphore(0)
    sampler, rounds = StackSampler(int, lambda _: (Part.FORWARD, None), None), iter([False, True])

    def held_up():
        is_over = next(rounds)
        may_go_on.release()
        time.sleep(0.5 * (not is_over))
        return is_over

    def seen_first():
        thread.start()
        has_gone_on.release()
        may_go_on.acquire()

    sampler.every_s = COARSE_S
    thread = threading.Thread(target=sampler.run, args=(lambda _: has_gone_on.acquire(), held_up))
    seen_first()
    has_gone_on.release()
    thread.join()

    samples = sampler.samples()
    first, held, _ = samples.ticks
    assert held.stack == first.stack and held.ms >= 500
    assert "seen_first" in [samples.lines[line].function for line in samples.stacks[held.stack].lines]


@pytest.mark.parametrize(("generation", "counted"), [(2, False), (0, True)], ids=["full", "young"])
def test_a_full_collection_is_no_lines_time_though_a_finaliser_lets_the_sampler_in(generation, counted):
    is_waiting, may_sample = threading.Semaphore(0), threading.Semaphore(0)
    sampler = StackSampler(int, lambda _: (Part.FORWARD, None), None)
    sampler.every_s = COARSE_S
    thread = threading.Thread(
        target=sampler.run, args=(lambda _: (is_waiting.release(), may_sample.acquire()), lambda: True)
    )

    class Garbage:
        def __del__(self):
            may_sample.release()
            thread.join()

    gc.disable()
    try:
        gc.collect(1)  # as there always is before a full one that starts by itself
        thread.start()
        is_waiting.acquire()
        cycle = [Garbage()]
        cycle.append(cycle)
        del cycle
        gc.collect(generation)
    finally:
        gc.enable()

    assert bool(sampler.samples().ticks) == counted
