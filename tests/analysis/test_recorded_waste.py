"""Wasted work in runs of benchmarks/wasted_jobs.py that were recorded on an H100."""

from functools import cache

import pytest
from jobs import DATA

from lit_stallwatch import analyze
from lit_stallwatch._findings.wasted_work import saving


@cache
def recorded(name):
    return analyze(DATA / "runs" / name).to_dict()


def wasted(report):
    return [each for each in report["findings"] if each["kind"] in ("wasted_work", "slowdown")]


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("second_forward", "repeated"),
        ("no_cache", "repeated"),
        ("needless_recompute", "recompute"),
        ("per_token_loss", "python_loop"),
        ("graph_breaks", "graph_breaks"),
        ("piling_hooks", "growth"),
    ],
)
def test_the_cause_comes_first_at_its_line(name, subject):
    (found,) = wasted(report := recorded(name))

    assert found is report["findings"][0] and (found["subject"], found["severity"]) == (subject, "warning")
    assert [site["text"].endswith(f"# stall: {name}") for site in found["sites"]] == [True]


@pytest.mark.parametrize(("name", "share"), [("second_forward", 0.5), ("needless_recompute", 0.9)])
def test_a_forward_pass_less_saves_about_what_one_was_measured_to_take(name, share):
    """One job's forward part has two passes. The other recomputes all of its pass but the embeddings and the head."""
    report = recorded(name)

    assert wasted(report)[0]["saved_ms"] == pytest.approx(
        share * report["loops"]["train"]["breakdown_ms"]["forward"], rel=0.2
    )


def test_joining_the_graphs_saves_about_what_it_was_measured_to():
    """Unwatched, the step of this run went from 5.95 to 3.38 ms."""
    assert wasted(recorded("graph_breaks_timed"))[0]["saving"] == pytest.approx(1 - 3.38 / 5.95, abs=0.07)


@pytest.mark.parametrize("name", ["consistency", "gan", "recurrence", "needed_recompute"])
def test_work_that_is_needed_is_silent(name):
    assert wasted(recorded(name)) == []


@pytest.mark.parametrize("name", ["second_forward", "consistency", "gan", "piling_hooks"])
def test_looking_at_batches_and_modules_adds_no_sync(name):
    assert not {"sync", "blocking_copy"} & {each["kind"] for each in recorded(name)["findings"]}


def test_padding_is_silent_where_the_host_could_not_go_faster(monkeypatch):
    assert wasted(recorded("mixed_lengths")) == []

    monkeypatch.setattr(saving, "_MIN_SHARE_OF_STEP", 0)
    monkeypatch.setattr(saving, "_MIN_MS", 0)
    (found,) = wasted(recorded.__wrapped__("mixed_lengths"))

    assert "from mixing long and short samples" in found["title"]
