"""The two runs are those of benchmarks/mistakes.py, on an H100."""

import pytest
import torch
from jobs import DATA
from projects import project_of

from lit_stallwatch import analyze
from lit_stallwatch._analysis.diagnose import analyse_with_evidence
from lit_stallwatch._fixes import fix_named
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._store.journal import read_journal


def findings_of(run):
    return analyze(DATA / "runs" / run).to_dict()["findings"]


def test_new_lengths_are_named_with_no_saving_and_nothing_else_is_priced_by_them():
    found, *others = findings_of("cudnn_new_lengths")

    assert (found["subject"], found["saving"], found["severity"]) == ("cudnn_attention", None, "note")
    assert "102 ms" in found["message"] and "fades" in found["message"]
    assert found["sites"][0]["replacement"].endswith("enable_cudnn_sdp(False)")
    assert [each["kind"] for each in others] == ["warm_up"]


@pytest.mark.parametrize(("run", "pads"), [("cudnn_new_lengths", True), ("cudnn_one_length", False)])
def test_graphs_are_tried_with_padding_only_where_lengths_change(run, pads):
    folder = RunFolder(DATA / "runs" / run)
    _, (evidence,) = analyse_with_evidence(read_journal(folder.journal(0)), folder, [])

    assert ("pad_lengths" in fix_named("graphed").on_the_chance(evidence).advised) == pads


def test_one_length_is_silent():
    assert "cudnn_attention" not in [each["subject"] for each in findings_of("cudnn_one_length")]


@pytest.mark.parametrize(
    ("start", "is_written"),
    [
        ("import torch", True),
        ("from torch import nn", True),
        ("import torch\ntorch.backends.cuda.enable_cudnn_sdp(True)", False),
    ],
)
def test_the_edit_switches_it_off_unless_the_script_has_chosen_it(start, is_written):
    project = project_of(source := f"{start}\nfor step in range(2):\n    int(step)\n")
    project.layout.loop = project.layout.files[0], source.count("\n")

    change = fix_named("cudnn_attention").write(project, None)

    assert bool(change) is is_written
    for text in change.applied_to(Variant()).edited.values() if change else ():
        try:
            exec(text, {})
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        finally:
            torch.backends.cuda.enable_cudnn_sdp(True)
