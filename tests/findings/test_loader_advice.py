from pathlib import Path

import pytest
import torch
from jobs import Batches, Net, finding, fit, loader, sleep
from test_always_on import SlowToStart

from lit_stallwatch import StallWatch, analyze
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._findings.data_wait.remedy import advise
from lit_stallwatch._model.journal import Loader, LoopEntry
from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._store.journal import Journal, read_journal

pytestmark = pytest.mark.usefixtures("fake_clock")


def advice(workers, cores, pin_memory=True, **figures):
    """For a step of 100 ms that waits another 150 for data."""
    settings = Loader(workers, pin_memory, persistent_workers=True, batch_size=32, iterable=False)
    fetches = FetchTimes(250, 150, 150, has_workers=workers > 0, **figures)
    return advise(fetches, LoopEntry("train", "", "H100", True, loader=settings), cores, 150)[0]


@pytest.mark.parametrize(
    ("workers", "cores", "expected"),
    [
        (0, 16, "Set num_workers=2 "),
        (2, 16, "Set num_workers=6 "),  # each takes 500 ms for a batch; five would only just do
        (2, 4, "num_workers=6 to keep up (it is 2), and this process has only 4 cores"),
    ],
)
def test_the_number_of_workers_follows_from_the_times_and_the_cores(workers, cores, expected):
    assert expected in advice(workers, cores)


@pytest.mark.parametrize(
    ("workers", "computes", "advised"),
    [(12, False, {"num_workers": 17}), (12, True, {"num_workers": 15}), (15, True, {})],
)
def test_batches_that_only_compute_get_no_more_workers_than_there_are_cores(workers, computes, advised):
    entry = LoopEntry("train", "", "H100", True, loader=Loader(workers, True, True, 16))

    found = advise(FetchTimes(13.4, 2, 2, has_workers=True), entry, 16, 2, computes=computes)

    assert (found.advised, "num_workers=" in found.fix) == (advised, bool(advised))


@pytest.mark.parametrize("pinned", [False, True])
def test_unpinned_batches_from_workers_are_told_to_pin(pinned):
    assert ("pin_memory=True" in advice(4, 32, pinned)) != pinned


def test_a_short_even_wait_is_unpacking_so_pinning_comes_first():
    entry = LoopEntry("train", "", "H100", True, loader=Loader(8, False, True, 32))

    assert advise(FetchTimes(46, 4, 4, has_workers=True), entry, 8, 3.9)[0].startswith("Set pin_memory=True")


def test_bursts_get_a_deeper_prefetch():
    assert "prefetch_factor=5" in advice(4, 32, burst_ms=100, burst_share=0.1)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(20):
            sleep(15)
            yield Batches(1)[0]


@pytest.mark.parametrize("iterable", [True, False])
def test_a_stream_must_split_itself_before_it_gets_workers(iterable):
    data = torch.utils.data.DataLoader(Stream(), batch_size=None) if iterable else loader(20, fetch_ms=15)

    found = finding(fit(data=data), "data_wait")

    assert ("get_worker_info" in found["fix"], found["changes"]) == (iterable, "training" if iterable else "numerics")


def test_the_log_says_what_a_fix_changes():
    watch = StallWatch()

    fit(watch=watch, data=torch.utils.data.DataLoader(Stream(), batch_size=None))

    assert "[changes behaviour] can change what is trained, logged or saved." in " ".join(str(watch.report()).split())


def test_workers_may_stay_with_a_dataset_that_nothing_changes():
    data = torch.utils.data.DataLoader(SlowToStart(3), batch_size=None, num_workers=1)

    fix = finding(fit(data=data, max_epochs=3), "epoch_start")["fix"]

    assert fix == "Give the DataLoader persistent_workers=True."


@pytest.mark.parametrize(("value", "is_shared"), [("config.workers", True), ("0", False)])
def test_loaders_that_share_a_setting_are_advised_one_number_of_workers(value, is_shared):
    fit(Net(forward_ms=10), loader(80, 29), loader(20, 78), watch=StallWatch(dirpath="run", active=0))
    (path,) = Path("run").rglob("*.journal")
    source = f"DataLoader(training, num_workers={value})\nDataLoader(validation, num_workers={value})\n"
    Journal(Path("added.journal"), read_journal(path).header).add(SettingSources({"train.py": source}))
    path.write_bytes(path.read_bytes() + Path("added.journal").read_bytes().partition(b"\n")[2])

    train, validate = (each for each in analyze("run").to_dict()["findings"] if each["kind"] == "data_wait")

    assert (train["advised"], validate["advised"]) == ({"num_workers": 4}, {"num_workers": 4 if is_shared else 10})
    # Four workers make a batch every 19.5 ms, in a step of 88.
    assert validate["saved_ms"] == pytest.approx(68.5 if is_shared else 78, abs=0.5)
