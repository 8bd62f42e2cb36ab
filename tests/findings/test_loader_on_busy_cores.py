"""Runs of examples/train.py with workers, on two busy cores. Each batch sleeps for 32 ms at line 19, and has 4 KB."""

import pytest
from jobs import DATA, finding
from msgspec.structs import replace

from lit_stallwatch import analyze
from lit_stallwatch._evidence import sampled
from lit_stallwatch._evidence.batch_profile import LoaderPhase, profile_batches
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.spots import read_samples
from lit_stallwatch._model.journal import Loader
from lit_stallwatch._model.samples import Line, LoaderProfile, LoopSamples, Machine, Samples, Stack, Tick, WorkerSamples
from lit_stallwatch._model.steps import Part


@pytest.fixture
def data_wait(monkeypatch):
    def of(name, **changes):
        def with_changes(window, samples, facts, fetches):
            return profile_batches(window, samples, replace(facts, **changes), fetches)

        monkeypatch.setattr(sampled, "profile_batches", with_changes)
        return finding(analyze(DATA / "runs" / name).to_dict(), "data_wait")

    return of


def test_the_hand_over_is_not_taken_for_the_batch(data_wait):
    found = data_wait("busy_cores_four_workers")

    assert found["why"] == (
        "The workers keep up, with 48.3 ms of work for each step (train.py:19: 100%). "
        "The loop's own part of fetching takes 4.0 ms."
    )
    assert found["sites"][0]["op"] == LoaderPhase.RECEIVING.value and "4.1 times as long" in found["message"]
    assert found["fix"].startswith("Stop other work") and (found["basis"], found["advised"]) == ("bound", {})


@pytest.mark.parametrize(("batch_bytes", "is_said"), [(4224, False), (20 << 20, True)])
def test_images_are_spoken_of_only_where_batches_are_large(data_wait, batch_bytes, is_said):
    found = data_wait("busy_cores_four_workers", batch_bytes=batch_bytes)

    assert ("images" in found["fix"], "images" in str(found["sites"])) == (is_said, is_said)


def test_workers_that_were_not_sampled_are_unknown(data_wait):
    assert data_wait("busy_cores_four_workers", workers=[])["why"].startswith("The workers' time is unknown")


def test_a_wait_for_workers_that_were_not_sampled_is_blamed_on_nothing_else(data_wait):
    found = data_wait("busy_cores_two_workers", workers=[])

    assert not found["sites"] and "num_workers" in found["fix"]


def test_a_sleep_is_waiting_though_it_waits_for_a_core_each_time_it_wakes(data_wait):
    site = data_wait("busy_cores_two_workers")["sites"][0]

    assert site["line"] == 19 and site["cpu_ms"] < 2 and site["waiting_ms"] > 32


@pytest.mark.parametrize("crowding", [1, 4], ids=["waits for a core not known", "known"])
def test_a_sleep_is_waiting_beside_a_line_that_fills_the_cores(crowding):
    lines = [Line("data.py", number, "__getitem__", "data", True) for number in (7, 8)]
    stacks = [Stack((at,), Part.DATA_WAIT) for at in (0, 1)]
    samples = Samples(lines, stacks, [Tick(0, 0, 400, 100, 100), Tick(0, 1, 60, 1, 1)], crowding)
    loader, machine = Loader(8, False, True, 32, iterable=False), Machine(2, 2, 2, 1 << 36, 1 << 36)
    workers = [WorkerSamples(1, 0, [0, 1], samples)]
    facts = LoaderProfile("train", 0, loader, 2, None, 1000, False, machine, 1, workers)
    window = LoopSamples("train", 0, 1, Samples())

    profile = profile_batches(window, read_samples(window.samples), facts, FetchTimes(58, 50, 50, has_workers=True))

    assert profile.saturated
    assert [(spot.cpu_ms, spot.waiting_ms) for spot in profile.spots if spot.line] == [(100, 0), (1, 59)]
