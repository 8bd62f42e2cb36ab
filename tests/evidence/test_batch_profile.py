"""Which line a fetch's time goes to, from written samples of six steps. Each fetch takes 12 ms, in the dataset."""

import pytest

from lit_stallwatch._evidence.batch_profile import LoaderPhase, profile_batches
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.spots import read_samples
from lit_stallwatch._model.journal import Loader
from lit_stallwatch._model.samples import Line, LoaderProfile, LoopSamples, Machine, Samples, Stack, Tick, WorkerSamples
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.batches import Batches
from lit_stallwatch._record.probes.loaders import LoaderProbe

LINES = [
    Line("data.py", 7, "__getitem__", "data", True, "load(index)"),
    Line("data.py", 8, "__getitem__", "data", True, "return image"),
    Line("weakref.py", 452, "get", "weakref"),
    Line("dataloader.py", 721, "__next__", "torch.utils.data.dataloader"),
    Line("loaders.py", 96, "timed", LoaderProbe.__module__),
    Line("batches.py", 90, "_begin_step", Batches.__module__),
    Line("train.py", 20, "main", "train", True, "for batch in watch.steps(loader):"),
]
STACKS = [Stack(lines, Part.DATA_WAIT) for lines in [(0, 3, 4, 5, 6), (1, 3, 4, 5, 6), (2, 4, 5, 6), (5, 6)]]
STACKS.append(Stack((6,), Part.FORWARD))
LOADING, RETURNING, WATCHING, IN_A_C_ITERATOR, COMPUTING = range(5)
HAND_OVER = LoaderPhase.RECEIVING.value


def ms_by_line(samples, burst_ms=0, fetch_ms=12):
    window = LoopSamples("train", 0, 6, Samples(LINES, STACKS, [Tick(0, stack, ms, ms, ms) for stack, ms in samples]))
    fetches = FetchTimes(fetch_ms + 8, fetch_ms, fetch_ms, burst_ms)
    profile = profile_batches(window, read_samples(window.samples), None, fetches)
    return profile and {spot.line.number: spot.ms for spot in profile.spots}


@pytest.mark.parametrize("usual", [[(LOADING, 1)] * 72, [(LOADING, 12)] * 6], ids=["in Python", "in one C call"])
@pytest.mark.parametrize("extra", [[], [(RETURNING, 200)], [(RETURNING, 60)] * 2, [(WATCHING, 3)] * 6])
def test_no_line_is_blamed_for_a_pause_or_for_the_watching(usual, extra):
    assert ms_by_line(usual + extra) == pytest.approx({7: 12})


def test_a_pause_alone_explains_nothing():
    assert ms_by_line([(COMPUTING, 1)] * 48 + [(RETURNING, 200)]) is None


def test_samples_that_are_further_apart_than_a_fetch_is_long_are_no_pauses():
    assert ms_by_line([(COMPUTING, 3)] * 16 + [(LOADING, 4)], fetch_ms=0.5) == pytest.approx({7: 0.5})


def test_a_long_call_is_named_where_the_run_has_bursts():
    assert ms_by_line([(LOADING, 1)] * 20 + [(RETURNING, 60)], burst_ms=9) == pytest.approx({7: 3, 8: 9})


def test_an_iterator_with_no_python_in_it_is_named_by_the_loop_s_line():
    assert ms_by_line([(IN_A_C_ITERATOR, 12)] * 6) == pytest.approx({20: 12})


@pytest.mark.parametrize(("making_ms", "expected"), [(85, {"load(index)": 85, HAND_OVER: 30}), (5, {HAND_OVER: 30})])
def test_a_costly_hand_over_hides_only_workers_that_have_time_to_spare(making_ms, expected):
    lines = [LINES[0], Line("reductions.py", 541, "rebuild_storage_fd", "torch.multiprocessing.reductions"), LINES[3]]
    stacks = [Stack((0,), Part.DATA_WAIT), Stack((1, 2), Part.DATA_WAIT)]
    worker = WorkerSamples(1, 0, list(range(4)), Samples(lines, stacks, [Tick(0, 0, making_ms, 0, 0)]))
    loader, machine = Loader(1, False, True, 32, iterable=False), Machine(4, 4, 4, 1 << 36, 1 << 36)
    facts = LoaderProfile("train", 0, loader, 2, None, 1 << 20, False, machine, 1, [worker])
    window = LoopSamples("train", 0, 1, Samples(lines, stacks, [Tick(0, 1, 30, 30, 30)]))

    profile = profile_batches(window, read_samples(window.samples), facts, FetchTimes(86, 45, 45, has_workers=True))

    assert {spot.name or spot.line.text: spot.ms for spot in profile.spots if spot.ms} == pytest.approx(expected)
