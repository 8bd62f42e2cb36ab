"""Checkpoints hold pickled callbacks. The samples were made by the releases' own code: never change one."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from jobs import DATA, fit, python

import lit_stallwatch
from lit_stallwatch import StallWatch, Watcher

FORMATS = DATA / "formats"


def texts_in(data):
    return {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}


def steps_in_its_window(watch):
    if isinstance(watch, StallWatch):
        return [window["steps"] for window in fit(watch=watch)["windows"]]
    with watch:
        for _ in watch.steps(range(20)):
            torch.ones(1)
    return [window["steps"] for window in watch.report().to_dict()["windows"]]


@pytest.mark.parametrize("sample", ["callbacks-1", "callbacks-2"])
def test_a_releases_callbacks_open_with_their_options(sample):
    lightning, transformers, *_ = pickle.loads((FORMATS / f"{sample}.pickle").read_bytes())

    assert steps_in_its_window(lightning) == [2]
    assert (type(transformers), transformers.report().to_dict()["loops"]) == (lit_stallwatch.HFStallWatch, {})
    assert lightning._options.all_loggers == (sample == "callbacks-2")


def test_each_releases_watcher_opens_with_its_options():
    first = pickle.loads((FORMATS / "watcher-1.pickle").read_bytes())
    *_, second = pickle.loads((FORMATS / "callbacks-2.pickle").read_bytes())

    assert [(steps_in_its_window(each), each._every) for each in (first, second)] == [([2], 7), ([2], 7)]


def test_a_sample_opens_where_nothing_has_imported_us():
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))))"

    assert "lit_stallwatch.Watcher" in python("-c", code, str(FORMATS / "watcher-1.pickle")).stdout


def test_a_new_pickle_names_only_the_public_path():
    made = [kind(wait=1, dirpath=Path("kept")) for kind in (StallWatch, lit_stallwatch.HFStallWatch, Watcher)]
    used = StallWatch(), Watcher(device="cpu")
    assert all(map(steps_in_its_window, used))
    opened = [pickle.loads(path.read_bytes()) for path in FORMATS.glob("*.pickle")]

    data = pickle.dumps([made, used, opened])

    assert "lit_stallwatch" in texts_in(data) and b"lit_stallwatch." not in data and b"pathlib" not in data
    assert [(each._options.wait, each._options.dirpath) for each in pickle.loads(data)[0]] == [(1, "kept")] * 3


def test_torch_loads_it_as_safe_once_its_class_is_allowed():
    torch.save({"callback": StallWatch(active=2)}, "model.ckpt")
    torch.serialization.add_safe_globals([StallWatch])

    assert steps_in_its_window(torch.load("model.ckpt", weights_only=True)["callback"]) == [2]


class Labelled(StallWatch):
    label = None


def test_a_subclass_keeps_its_own_class_and_attributes():
    (watch := Labelled()).label = "mine"

    copy = pickle.loads(pickle.dumps(watch))

    assert (type(copy), copy.label) == (Labelled, "mine")
