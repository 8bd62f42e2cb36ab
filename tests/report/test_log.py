"""What a person reads in the training log."""

import re
import sys
from types import SimpleNamespace

import pytest
from agreement import disagreements
from jobs import DATA
from msgspec.structs import replace

from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._record.reporting.whereabouts import script_command
from lit_stallwatch._report.finding_text import warning
from lit_stallwatch._report.page import page_data
from lit_stallwatch._report.phrases import saving_together, short_gain
from lit_stallwatch._report.summary import Whereabouts, closing_summary
from lit_stallwatch._report.text import to_text

FILES = Whereabouts("logs/stallwatch", "logs", "train.py --epochs 3")


def results_of(name):
    return analyse_paths([DATA / "runs" / name])


def summary_of(results, files=FILES, logged=None):
    return closing_summary(results, list(results.loops), files, logged or {})


@pytest.mark.parametrize("name", sorted(path.name for path in (DATA / "runs").iterdir()))
def test_it_fits_a_screen_and_its_figures_agree(name):
    results = results_of(name)
    summary = summary_of(results)

    assert disagreements(results) == []
    assert len(summary.splitlines()) <= 24 and max(map(len, summary.splitlines())) <= 100
    assert re.search(r"\nNext, .*:\n  (stallwatch|tensorboard) .*$", summary)
    for finding, shown in zip(results.findings, page_data(results)["findings"], strict=True):
        if finding.severity == "warning":
            text = warning(finding, results)
            assert all(len(line) <= 100 or re.match(r" +(\d+ )?[-+] ", line) for line in text.splitlines())
            assert "queue" not in text
            places = [text, summary, to_text(results), shown["gain"]]
            assert all(short_gain(finding) in " ".join(each.split()) for each in places)


def test_a_warning_gives_each_line_its_own_edit_and_then_why():
    results = results_of("graphs")

    lines = [line.strip() for line in warning(results.findings[0], results).splitlines()]

    assert lines[1] == "Fixing it would cut the run's time by 39% (38.6 -> 23.6 ms a step)."
    starts = ["library_jobs.py:30", "- return", "+ return", "Fix: Give", "library_jobs.py:40", "- self", "+ self"]
    assert [line[: len(start)] for line, start in zip(lines[2:], starts, strict=False)] == starts
    assert lines[-2].startswith("Why: ")


def test_every_one_of_many_lines_has_its_fix_in_the_report():
    results = results_of("graphs")
    site = results.findings[0].sites[0]
    sites = [replace(site, line=line, fix=f"Do number {line}.") for line in range(1, 29)]
    results = replace(results, findings=[replace(results.findings[0], sites=sites)])

    assert "The saving includes 25 more lines" in warning(results.findings[0], results)
    assert all(f"Fix: Do number {line}." in to_text(results) for line in range(1, 29))


def test_the_summary_says_where_the_run_has_changed_a_figure():
    results = results_of("graphs")
    found, gone = results.findings[0], replace(results.findings[0], kind="gc", title="Collections pause it")
    logged = {found.identity: replace(found, saving=0.66), gone.identity: gone}

    words = " ".join(summary_of(results, logged=logged).split())

    assert "(its warning said 66%; the run has changed since)" in words
    assert "No longer worth fixing by itself: Collections pause it" in words
    assert "changed since" not in summary_of(results, logged={found.identity: found})


def test_the_summary_leads_with_what_gains_most_and_ends_with_the_next_command():
    bert, healthy = summary_of(results_of("bert")), replace(results_of("bert"), findings=[])

    assert bert.index("Mixed precision") < bert.index("makes the GPU wait")
    assert bert.endswith("  stallwatch tune train.py --epochs 3")
    assert "\nAfter a fix by hand, check it: stallwatch verify train.py --epochs 3\n" in bert
    assert summary_of(results_of("bert"), FILES._replace(script=None)).endswith("stallwatch analyze logs/stallwatch")
    assert summary_of(healthy).endswith("  tensorboard --logdir logs")


def test_the_summary_marks_an_example_so_that_it_is_not_pasted_as_an_edit():
    results = results_of("mobilenet")
    (offer,) = [each for each in results.findings if each.subject == "compile"]

    assert "for example: model.compile(" in summary_of(replace(results, findings=[offer]))


def test_no_joint_saving_is_given_for_warnings_that_it_does_not_cover():
    results = results_of("resnet50")
    first = replace(results.findings[0], severity="warning", basis="replay")
    both = {loop: replace(results, findings=[first, replace(first, loop=loop)]) for loop in ("validate", "test")}

    assert saving_together(both["validate"])[0] == f"{results.saving_if_all_fixed:.0%}"
    assert saving_together(both["test"]) is None


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--name", "a b", "--tokenizer", "t"], "--name 'a b' --tokenizer t"),
        *(([f"--{name}=a"], "...") for name in ("hub_token", "apiKey", "passwd")),
    ],
)
def test_the_next_command_can_be_pasted_and_shows_no_secret(monkeypatch, tmp_path, arguments, shown):
    (script := tmp_path / "train.py").touch()
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
    monkeypatch.setattr(sys, "argv", [str(script), *arguments])

    assert script_command() == f"train.py {shown}"


def test_the_summary_says_where_the_run_has_changed_the_advice():
    results = results_of("color_jitter")
    found = results.findings[0]

    words = " ".join(summary_of(results, logged={found.identity: replace(found, advised={"num_workers": 9})}).split())

    assert "num_workers=12 is advised in place of 9" in words
    assert "in place of" not in summary_of(results, logged={found.identity: found})


def test_the_log_says_once_what_a_fix_can_change():
    results = results_of("color_jitter")
    found = results.findings[0]

    log = [
        warning(found, results),
        warning(found, results, [found]),
        summary_of(results, logged={found.identity: found}),
    ]

    assert ["rounding or random numbers" in each for each in log] == [True, False, False]
    assert "rounding or random numbers" in summary_of(results)


@pytest.mark.parametrize(("ceiling", "words"), [(0.1, "them all"), (0.9, "the 2 warnings with an estimate")])
def test_a_joint_saving_below_a_ceiling_is_not_said_to_be_of_them_all(ceiling, words):
    results = results_of("graphs")
    found = results.findings[0]

    results = replace(results, findings=[found, found, replace(found, basis="bound", saving=ceiling)])

    assert saving_together(results) == ("40%", words)
