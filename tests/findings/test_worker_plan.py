"""The advised number of workers and its saving, from written samples. A step with its batch waiting takes 20 ms."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from lit_stallwatch._evidence.batch_profile import BatchProfile, profile_batches
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.spots import CallStack, Spot, read_samples
from lit_stallwatch._findings.data_wait.remedy import choose_remedy
from lit_stallwatch._fixes.loader.worker_model import WorkerModel
from lit_stallwatch._model.journal import Loader, LoopEntry
from lit_stallwatch._model.samples import Line, LoaderProfile, LoopSamples, Machine, Samples, Stack, Tick, WorkerSamples
from lit_stallwatch._model.steps import Part

LINE = Line("data.py", 7, "__getitem__", "data", True, "load(index)")
GB = 1 << 30


def remedy(workers, cores, computing=0, waiting=0, *, threads=1, batches=None, **machine):
    """Each worker takes `computing` and `waiting` milliseconds for a batch, where it has a core."""
    step_ms = max((computing + waiting) / workers, (computing * threads + 20) / cores)
    tick = Tick(0, 0, step_ms * workers, computing, computing * threads)
    worker = WorkerSamples(1, 0, list(range(cores)), Samples([LINE], [Stack((0,), Part.DATA_WAIT)], [tick]))
    loader = Loader(workers, True, True, 32, iterable=False)
    here = replace(Machine(cores, cores, cores, 100 * GB, 100 * GB), **machine)
    facts = LoaderProfile("train", 0, loader, 2, batches, GB // 100, False, here, 1, [worker] * workers)
    window = LoopSamples("train", 0, 1, Samples([LINE], [Stack((0,), Part.FORWARD)], [Tick(0, 0, 20, 20, 20)]))
    fetches = FetchTimes(step_ms, step_ms - 20, step_ms - 20, has_workers=True)
    times = SimpleNamespace(entry=LoopEntry("train", "", "H100", True, loader=loader))
    profile = profile_batches(window, read_samples(window.samples), facts, fetches)
    return choose_remedy(SimpleNamespace(fetches=fetches, times=times, warn_ms=0.05 * step_ms), profile, 20, 20)


@pytest.mark.parametrize(
    ("settings", "workers", "step_ms", "words"),
    [
        ({"workers": 2, "cores": 16, "computing": 100}, 6, 20, ""),
        ({"workers": 2, "cores": 2, "waiting": 200}, 12, 20, "more than your 2 cores"),
        ({"workers": 1, "cores": 4, "computing": 400}, 4, 105, "only 4 cores"),  # the loop takes its share of them
        ({"workers": 1, "cores": 16, "computing": 400, "free_bytes": GB}, 4, 100, "no memory"),
        ({"workers": 1, "cores": 16, "computing": 400, "free_shared_bytes": GB // 8}, 3, 133, "--shm-size"),
    ],
)
def test_workers_are_advised_as_far_as_the_machine_allows(settings, workers, step_ms, words):
    found = remedy(**settings)

    assert found.fix.startswith(f"Set num_workers={workers} ") and words in found.fix
    assert found.step_ms == pytest.approx(step_ms, rel=0.01)


def test_no_more_workers_are_advised_than_an_epoch_has_batches():
    assert "num_workers=5" not in (fix := remedy(1, 64, waiting=2000, batches=4).fix) and "num_workers=64" not in fix


def test_with_every_core_in_use_only_the_line_is_left_and_nothing_is_promised():
    found = remedy(4, 4, computing=400)

    assert (found.step_ms, "num_workers" in found.fix) == (None, False)
    assert found.fix.startswith("For data.py:7") and "only 4 cores" in found.cause


def test_workers_that_share_a_few_cores_are_told_to_widen_their_mask():
    found = remedy(8, 2, computing=100, unpinned_cores=16)

    assert found.mistake.subject == "cpu_affinity" and "num_workers" not in found.fix + found.mistake.fix
    assert (found.step_ms, found.mistake.changes) == (pytest.approx(20), "nothing")


def test_a_mask_with_a_core_for_each_worker_is_left_alone():
    assert remedy(1, 2, computing=100, unpinned_cores=16).mistake is None


def test_workers_with_too_many_threads_are_told_so():
    assert "OMP_NUM_THREADS=1" in remedy(4, 4, computing=100, threads=4).mistake.fix


@pytest.mark.parametrize(
    ("loop_cores", "cores", "computing", "waiting", "least", "most"),
    [
        (2, 2, 20, 0, -0.1, 0.02),  # measured: none
        (2, 2, 160, 0, 0.2, 0.35),  # measured: a quarter
        (2, 2, 0, 20, 0.4, 0.5),
        (1, 2, 20, 0, 0.4, 0.5),
        (1, 2, 46, 0, 0.42, 0.465),  # measured: 42 to 46%, where the work spread over two cores would gain half
        (2, 4, 20, 0, 0.4, 0.5),
    ],
)
def test_workers_gain_little_beside_a_cpu_loop_whose_threads_fill_the_cores(
    loop_cores, cores, computing, waiting, least, most
):
    loader, batch_ms = Loader(0, False, False, 32, iterable=False), computing + waiting
    facts = LoaderProfile("train", 0, loader, 2, None, 1000, False, Machine(cores, cores, cores, 100 * GB, 100 * GB), 1)
    spot = Spot(LINE, None, batch_ms, computing, CallStack((LINE,), Part.DATA_WAIT))
    fetches = FetchTimes(20 + batch_ms, batch_ms, batch_ms, has_workers=False)
    entry = LoopEntry("train", "", "cpu", False, loader=loader)

    plan = WorkerModel(BatchProfile([], [spot], facts, loop_cores, cores), facts, fetches, entry, 20).best(cores)

    assert least <= 1 - plan.step_ms / fetches.step_ms <= most


@pytest.mark.parametrize(("workers", "advised", "step_ms"), [(6, {"num_workers": 7}, 20), (7, {}, None)])
def test_a_short_wait_is_promised_only_while_there_is_a_core_for_another_worker(workers, advised, step_ms):
    loader, stack = Loader(workers, True, True, 32, iterable=False), CallStack((LINE,), Part.DATA_WAIT)
    facts = LoaderProfile("train", 0, loader, 2, None, 1000, False, Machine(8, 8, 8, 100 * GB, 100 * GB), 1)
    fetches = FetchTimes(21, 1, 1, has_workers=True)
    times = SimpleNamespace(entry=LoopEntry("train", "", "H100", True, loader=loader))
    profile = BatchProfile([], [Spot(LINE, None, 140, 140, stack)], facts, 1, 8)

    found = choose_remedy(SimpleNamespace(fetches=fetches, times=times), profile, 20, 20)

    assert (found.advised, found.step_ms) == (advised, step_ms)


def test_taking_a_batch_over_is_counted_once_on_a_cpu():
    """The step computes for 20 ms. A fetch that is ready was guessed to take 2 ms, and the samples show 0.5."""
    loader, stack = Loader(1, False, False, 32, iterable=False), CallStack((LINE,), Part.DATA_WAIT)
    facts = LoaderProfile("train", 0, loader, 2, None, 1000, False, Machine(2, 2, 2, 100 * GB, 100 * GB), 1)
    profile = BatchProfile([Spot(None, "receiving", 0.5, 0.5, stack)], [Spot(LINE, None, 100, 0, stack)], facts, 1, 2)
    fetches = FetchTimes(100, 80, 80, has_workers=True, ready_ms=2)

    plan = WorkerModel(profile, facts, fetches, LoopEntry("train", "", "cpu", False, loader=loader), 22).best(2)

    assert plan.step_ms == pytest.approx(20.5, abs=0.2)


@pytest.mark.parametrize(("dataset_ms", "advises_workers"), [(12, False), (80, True)])
def test_a_small_gain_from_workers_does_not_hide_a_slow_sampler(dataset_ms, advises_workers):
    loader, fetch_ms = Loader(0, False, False, 32, iterable=False), 100 + dataset_ms
    facts = LoaderProfile("train", 0, loader, 2, None, 1000, False, Machine(8, 8, 8, 100 * GB, 100 * GB), 1)
    line = Line("sampler.py", 3, "__iter__", "sampler", True, "yield draw()")
    sampler = Spot(line, None, 100, 100, CallStack((line,), Part.DATA_WAIT))
    dataset = Spot(LINE, None, dataset_ms, dataset_ms, CallStack((LINE,), Part.DATA_WAIT))
    fetches = FetchTimes(20 + fetch_ms, fetch_ms, fetch_ms, has_workers=False)
    times = SimpleNamespace(entry=LoopEntry("train", "", "H100", True, loader=loader))
    evidence = SimpleNamespace(fetches=fetches, times=times, warn_ms=0.05 * fetches.step_ms)

    found = choose_remedy(evidence, BatchProfile([sampler], [dataset], facts, 1, 8), 20, 20)

    assert "For sampler.py:3" in found.fix
    assert ("num_workers" in found.fix, found.step_ms is not None) == (advises_workers, advises_workers)
    assert ("would gain only 1" in found.cause) != advises_workers
