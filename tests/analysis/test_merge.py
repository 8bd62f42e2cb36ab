"""Two real ranks over gloo, from benchmarks/pauses.py. In `straggler`, each of rank 1's fetches sleeps for 30 ms."""

import shutil
from pathlib import Path

import msgspec
import pytest
from jobs import DATA, finding, warned

from lit_stallwatch import analyze
from lit_stallwatch._model.samples import Hang
from lit_stallwatch._model.steps import Part
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._store.journal import Journal
from lit_stallwatch._store.results import pack, pack_peers
from lit_stallwatch._worker import work

RUNS = DATA / "runs"


def copy_of(name):
    return RunFolder(Path(shutil.copytree(RUNS / name, "run")))


def test_the_slow_rank_is_the_one_warning_and_has_its_own_line_and_fix():
    report = analyze(RUNS / "straggler").to_dict()

    found = finding(report, "straggler")
    assert (warned(report), found["rank"], found["subject"]) == (["straggler"], 1, "data_wait")
    assert found["saved_ms"] == pytest.approx(30, abs=0.5)
    assert "time.sleep" in found["sites"][0]["text"] and "num_workers" in found["advised"]
    assert report["loops"]["train"]["verdict"] == "communication_bound"


def test_its_saving_is_near_what_even_ranks_gain():
    slow, even = (analyze(RUNS / name).to_dict() for name in ("straggler", "even_ranks"))

    gained = 1 - even["loops"]["train"]["step_ms"] / slow["loops"]["train"]["step_ms"]
    assert gained - 0.05 < slow["saving_if_all_fixed"] <= gained


def test_the_traces_alone_blame_the_same_rank():
    found = finding(analyze(RUNS / "straggler" / "raw").to_dict(), "straggler")

    assert (found["rank"], found["subject"]) == (1, "data_wait")


@pytest.mark.parametrize("part", ["", "raw"])
def test_even_ranks_get_no_warning(part):
    report = analyze(RUNS / "even_ranks" / part).to_dict()

    (loop,) = report["loops"].values()
    assert (warned(report), [rank["rank"] for rank in loop["ranks"]]) == ([], [0, 1])


def test_what_a_rank_sends_gives_the_same_report_as_its_journal():
    folder = copy_of("straggler")
    from_journals = analyze("run").to_dict()
    folder.peers.write_bytes(pack_peers([pack(work(folder, 1, from_disk=False))]))
    folder.journal(1).unlink()

    assert analyze("run").to_dict() == from_journals


@pytest.mark.parametrize(("one_off_ms", "kinds"), [(0.0, ["straggler"]), (30.0, [])])
def test_the_one_offs_that_an_earlier_version_sent_are_still_left_out(one_off_ms, kinds):
    folder = copy_of("straggler")
    sent = msgspec.to_builtins(work(folder, 1, from_disk=False))
    del sent["collected"]
    folder.peers.write_bytes(msgspec.msgpack.encode([sent | {"hiccup_ms": {"train": {"data_wait": one_off_ms}}}]))

    assert [kind for kind in warned(analyze("run").to_dict()) if kind == "straggler"] == kinds


@pytest.mark.parametrize("loop", ["train", "test"], ids=["timed", "untimed"])
def test_a_hang_on_one_rank_is_that_ranks(loop):
    Journal(copy_of("even_ranks").journal(1), None).add(Hang(0, loop, 50, 60_000, None, Part.FORWARD, [], []))

    report = analyze("run").to_dict()

    assert (warned(report), finding(report, "hang")["rank"], finding(report, "hang")["loop"]) == (["hang"], 1, loop)
