import pytest

from lit_stallwatch._model.run import Loader
from lit_stallwatch._rules.data import Fetching, find_data_wait


def advice(workers, cores, pin_memory=True, **figures):
    """For a step of 100 ms that waits another 150 for data."""
    loader = Loader(workers, pin_memory, persistent_workers=True, batch_size=32)
    fetching = Fetching(250, 150, 150, loader=loader, has_workers=workers > 0, cores=cores, **figures)
    return find_data_wait(fetching, 150 - fetching.burst_ms)[0].fix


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


@pytest.mark.parametrize("pinned", [False, True])
def test_unpinned_batches_from_workers_are_told_to_pin(pinned):
    assert ("pin_memory=True" in advice(4, 32, pinned, batch_tensors=40)) != pinned


def test_a_short_even_wait_is_unpacking_so_pinning_comes_first():
    fetching = Fetching(46, 4, 4, loader=Loader(8, False, True, 32), has_workers=True, cores=8, batch_tensors=40)

    assert find_data_wait(fetching)[0].fix.startswith("Set pin_memory=True")


def test_bursts_get_a_deeper_prefetch():
    assert "prefetch_factor=5" in advice(4, 32, burst_ms=100, burst_share=0.1)
