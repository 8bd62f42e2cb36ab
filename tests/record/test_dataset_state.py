"""Workers are advised only for a dataset that can have them."""

import gc
import json
import linecache
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import states
import torch
from clocks import sleep
from jobs import FORKS, Net, finding, fit, loader, python
from torch.utils.data import DataLoader

from lit_stallwatch import Watcher
from lit_stallwatch._record.datasets.reach import look

pytestmark = pytest.mark.usefixtures("fake_clock", "other_tests_hidden")


@pytest.fixture(autouse=True)
def files_are_closed():
    yield
    while states.OPENED:
        states.OPENED.pop().close()


def wait_for(dataset, epochs=1, **options):
    batches = DataLoader(dataset, **options)
    with Watcher(active=0) as watch:
        for _ in range(epochs):
            for _ in watch.steps(batches):
                sleep(5)
    return finding(watch.report().to_dict(), "data_wait")


def comment_at(site):
    return linecache.getline(site["file"], site["line"]).partition("# ")[2].strip()


@pytest.mark.parametrize("name", states.SPOILT)
def test_state_is_named_at_its_line_and_no_workers_are_advised(name):
    make, comment, words = states.SPOILT[name]

    found = wait_for(make())

    assert (found["advised"], found["basis"], comment_at(found["sites"][0])) == ({}, "bound", comment)
    assert words in found["sites"][0]["fix"] and "num_workers=" not in found["fix"]


@pytest.mark.parametrize("name", states.HEALTHY)
def test_a_dataset_with_no_such_state_gets_its_workers(name):
    found = wait_for(states.HEALTHY[name](), epochs=2)

    assert "num_workers" in found["advised"], found["fix"]


def test_a_new_dataset_with_the_id_of_an_earlier_one_is_no_change_of_that(monkeypatch):
    monkeypatch.setattr("lit_stallwatch._record.probes.loaders.id", lambda _: 1, raising=False)

    with Watcher(active=0) as watch:
        for fetch_ms in (10, 11, 12):
            for _ in watch.steps(loader(25, fetch_ms)):
                sleep(5)

    assert "num_workers" in finding(watch.report().to_dict(), "data_wait")["advised"]


def test_a_stream_that_does_not_split_its_work_gets_no_workers():
    found = wait_for(states.Stream())

    assert found["advised"] == {} and "IterableDataset at states.py:" in found["fix"]


def test_an_open_hdf5_file_gets_no_workers():
    assert comment_at(wait_for(states.in_hdf5(pytest.importorskip("h5py")))["sites"][0]) == "indexes"


def test_what_pandas_keeps_for_itself_is_no_state():
    frame = pytest.importorskip("pandas").DataFrame({"a": range(states.ROWS), "b": "text"})

    assert "num_workers" in wait_for(states.Tabular(frame=frame))["advised"]


def test_what_a_tokenizer_keeps_for_itself_is_no_state():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")

    assert "num_workers" in wait_for(states.Tokenizes(tokenizer=tokenizer))["advised"]


def test_state_in_the_collate_function_counts():
    found = wait_for(states.Slow(), collate_fn=states.collate_with_noise)

    assert comment_at(found["sites"][0]) == "draws from a global"


@pytest.mark.parametrize(
    ("init", "is_safe"), [(states.seed_own_generator, True), (states.seed_global_generator, False)]
)
def test_a_generator_that_each_worker_replaces_is_safe(init, is_safe):
    assert ("num_workers" in wait_for(states.with_own_generator(), worker_init_fn=init)["advised"]) == is_safe


@pytest.mark.parametrize(("make", "is_safe"), [(states.with_own_generator, False), (states.OpensLazily, True)])
def test_the_callback_sees_the_dataset_before_its_first_fetch(make, is_safe):
    class OnRows(Net):
        def loss(self, batch):
            return self.net(batch.repeat(1, 4)).sum()

    found = finding(fit(OnRows(), DataLoader(make())), "data_wait")

    assert ("num_workers" in found["advised"]) == is_safe


@pytest.mark.real_time
@pytest.mark.parametrize(("make", "is_safe"), [(states.with_own_generator, False), (states.OpensLazily, True)])
def test_a_loader_that_has_a_worker_gets_more_only_where_that_is_safe(make, is_safe):
    found = wait_for(make(), num_workers=1, batch_size=2)

    assert ("Don't add more workers" not in found["fix"], bool(found["advised"])) == (is_safe, is_safe)


@pytest.mark.parametrize("later_ms", [0, 15])
def test_a_wait_that_ends_with_the_first_epoch_gets_no_workers(later_ms):
    class Unseen(states.Slow):
        """Stands for a cache that is out of our sight, such as the system's own."""

        def __getitem__(self, index):
            sleep(later_ms if os_has.__contains__(index) else 15)
            os_has.__setitem__(index, "")
            return torch.ones(2)

    os_has = type("Opaque", (), {"__module__": "logging", "__contains__": (held := {}).__contains__})()
    type(os_has).__setitem__ = held.__setitem__

    assert ("num_workers" in wait_for(Unseen(), epochs=3)["advised"]) == bool(later_ms)


LOOP = """\
import random
import numpy as np
import torch
from clocks import sleep
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from lit_stallwatch import Watcher

SCALE = 1

class Rows(Dataset):
    def __init__(self, weights):
        self.data, self.table, self.level, self.label = list(range(12)), weights, 0, ""
        self.shared, self.transform = torch.zeros(1).share_memory_(), torch.nn.Dropout()
    def __len__(self):
        return 12
    def __getitem__(self, index):
        sleep(15)
        return self.transform(self.shared + self.data[index] * SCALE * self.table[0] + self.level + CONFIG["size"])
    def set_epoch(self, epoch):
        self.level = epoch  # the change
    def harden(self):
        self.set_epoch(9)

class Restarting(DataLoader):
    def __iter__(self):
        sleep(500)
        return super().__iter__()

def main():
    global SCALE
    mix = np.ones(3)
    rows, model = Rows(mix), torch.nn.Linear(1, 1)
    sampler = DistributedSampler(rows, 1, 0)
    loader = Restarting(rows, sampler=sampler, num_workers={workers})
    {before}
    with Watcher(active=0) as watch:
        for epoch in range(3):
            if epoch == 50:
                {late}
            for batch in watch.steps(loader):
                sleep(5)
                if epoch == 50:
                    {in_step}
    return watch.report().to_dict()

CONFIG = dict(size=1)
report = main()
"""


def advice_for(kind, **fields):
    usual = {"workers": 1, "before": "", "late": "pass", "in_step": "pass"}
    Path("loop.py").write_text(LOOP.format(**usual | fields))
    linecache.checkcache()
    return finding(runpy.run_path(str(Path("loop.py").resolve()), run_name="loop")["report"], kind)


@pytest.mark.parametrize(
    "late",
    [
        "rows.level = 1  # the change",
        "loader.dataset.level += 1  # the change",
        "rows.harden()",
        "rows.set_epoch(epoch)",
        "setattr(rows, 'level', 1)  # the change",
        "random.shuffle(rows.data)  # the change",
        "rows.data.append(1)  # the change",
        "rows.transform.p = 0.1  # the change",
        "mix[:] = 2  # the change",
        "SCALE = 2  # the change",
        "CONFIG['size'] = 2  # the change",
    ],
)
def test_workers_do_not_stay_where_a_late_epoch_changes_the_dataset(late):
    found = advice_for("epoch_start", late=late)

    assert (found["advised"], comment_at(found["sites"][0])) == ({}, "the change")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"before": "rows.level = 1; rows.harden()"},
        {"late": "sampler.set_epoch(epoch)"},
        {"late": "rows.label = 'unread'"},
        {"late": "rows.shared[0] = 1"},
        {"late": "CONFIG['rate'] = 2"},
        {"in_step": "for weight in model.parameters(): weight.data -= 1"},
    ],
    ids=str,
)
def test_workers_stay_where_nothing_that_fetching_reads_is_changed(fields, monkeypatch):
    monkeypatch.delitem(sys.modules, "accelerate", raising=False)  # whose loaders would call `set_epoch`

    assert advice_for("epoch_start", **fields)["advised"] == {"persistent_workers": True}


@pytest.mark.parametrize(("where", "gets_workers"), [("late", True), ("in_step", False)])
def test_workers_that_start_with_each_epoch_miss_only_a_change_inside_one(where, gets_workers):
    assert ("num_workers" in advice_for("data_wait", workers=0, **{where: "rows.level = 1"})["advised"]) == gets_workers


def test_workers_do_not_stay_where_there_was_no_time_to_read_the_source(monkeypatch):
    monkeypatch.setattr("lit_stallwatch._record.datasets.syntax._BUDGET_S", -1)

    found = advice_for("epoch_start")

    assert found["advised"] == {} and "too much source" in found["fix"]


def test_looking_runs_none_of_the_datasets_code_and_keeps_nothing_alive():
    called = []

    class Guarded(list):
        def __getattribute__(self, name):
            called.append(name)

        __len__ = __iter__ = __eq__ = __hash__ = __bool__ = __repr__ = lambda *_: called.append("special")

    dataset = states.Indexes(table=Guarded([1]))
    gone = weakref.ref(dataset)

    reach = look({"dataset": dataset}, lambda module, _: module in (__name__, "states"))
    del dataset
    gc.collect()

    assert (called, gone()) == ([], None) and "table" in {each.name for each in reach.variables.values()}


def calls_to_look_at(rows):
    dataset = states.Indexes(table={"a": [(str(row), row) for row in range(rows)], "b": np.zeros((rows, 64))})
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        look({"dataset": dataset}, lambda module, _: module == "states")
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_huge_dataset_takes_no_more_work_than_a_small_one():
    assert calls_to_look_at(1000) * 1.2 > calls_to_look_at(300_000)


SCRIPT = """\
import time, numpy as np, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rng, self.file = np.random.default_rng(), None
    def __len__(self):
        return 400
    def __getitem__(self, index):
        time.sleep(0.03)
        if self.file is None:
            self.file = open(__file__)
        return torch.ones(2) * {noise}

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(Rows()):
    model(batch).sum().backward()
    optimizer.step()
"""


@pytest.mark.real_time
@pytest.mark.parametrize("noise", ["self.rng.random()", "np.random.rand()"])
def test_the_log_of_an_unedited_script_names_the_line(noise):
    Path("train.py").write_text(FORKS + SCRIPT.format(noise=noise))

    result = python("-m", "lit_stallwatch", "run", "--steps", "40", "train.py")

    log, has_state = " ".join((result.stdout + result.stderr).split()), "self" in noise
    assert ("self.rng at train.py:12 (from train.py:5)" in log, "num_workers=" in log) == (has_state, not has_state), (
        log
    )


@pytest.mark.real_time
@pytest.mark.parametrize(("listed_in", "is_library"), [("dist-info/RECORD", True), ("egg-info/SOURCES.txt", False)])
def test_a_package_that_is_installed_with_target_is_a_library_and_a_checkout_is_not(listed_in, is_library):
    (record := Path(f"packages/noise-1.{listed_in}")).parent.mkdir(parents=True)
    record.write_text("noise.py,,\n")
    Path("packages/noise.py").write_text("calls = 0\ndef one():\n global calls\n calls += 1\n return calls > 0\n")
    start = "import sys; sys.path.append('packages'); import noise\n"
    Path("train.py").write_text(FORKS + start + SCRIPT.format(noise="noise.one()"))

    result = python("-m", "lit_stallwatch", "run", "--steps", "40", "train.py")

    log = " ".join((result.stdout + result.stderr).split())
    assert ("num_workers=" in log, "calls at noise.py:4" in log) == (is_library, not is_library), log


@pytest.mark.real_time
def test_tune_adds_no_workers_and_names_the_line():
    Path("train.py").write_text(FORKS + SCRIPT.format(noise="self.rng.random()"))

    tuning = json.loads(python("-m", "lit_stallwatch", "tune", "--json", "train.py").stdout)

    assert not [each for each in tuning["trials"] if "workers" in each["title"]]
    assert tuning["left"][0]["place"] == "train.py:12" and "random generator" in tuning["left"][0]["fix"]


@pytest.mark.parametrize(("layer", "is_safe"), [(torch.nn.Linear(2, 2), True), (torch.nn.Identity(), False)])
def test_the_mode_of_a_model_that_a_collator_holds_is_no_state_but_that_of_a_transform_is(layer, is_safe):
    held = torch.nn.Sequential(layer, torch.nn.Dropout()).eval()
    batches = DataLoader(states.Slow(), collate_fn=lambda rows, held=held: torch.stack(rows))

    with Watcher(active=0) as watch:
        for _ in watch.steps(batches):
            held.train()
            sleep(5)

    assert ("num_workers" in finding(watch.report().to_dict(), "data_wait")["advised"]) == is_safe


def flipped(row, chance=0.5):
    return row * chance


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_variable_of_the_loop_counts_only_where_fetching_shares_it(is_shared):
    def log():
        chance = 1
        return chance

    rate = 0.5
    batches = DataLoader(states.Slow((lambda row: row * rate) if is_shared else flipped))
    with Watcher(active=0) as watch:
        for _ in watch.steps(batches):
            rate = 0.5 * log()
            sleep(5)

    assert ("num_workers" in finding(watch.report().to_dict(), "data_wait")["advised"]) != is_shared
