"""One fix, from its detection in a live run to its edit."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from projects import project_of, write

from lit_stallwatch import analyze
from lit_stallwatch._source.variant import Variant

pytestmark = pytest.mark.usefixtures("other_tests_hidden")

# Its weights are large and its batch is one row, so zeroing and adding gradients is much of a step.
SCRIPT = """\
import torch
from lit_stallwatch import Watcher

torch.manual_seed(0)
model = torch.nn.Linear(width, width, device=device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with Watcher(wait=3, warmup=2, active=4, dirpath="out") as watch:
    for step in watch.steps(range(30)):
        model(torch.ones(1, width, device=device)).square().mean().backward()
        if step % every == every - 1:
            optimizer.step()
            optimizer.zero_grad({})
"""


def run(source, every=1, device="cpu"):
    shutil.rmtree("out", ignore_errors=True)
    Path("train.py").write_text(source)
    names = {"width": 3072 if device == "cpu" else 24576, "every": every, "device": device}
    weight = runpy.run_path(str(Path("train.py").resolve()), names, "__main__")["model"].weight
    report = analyze("out").to_dict()
    return next((each for each in report["findings"] if each["subject"] == "set_to_none"), None), weight, report


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_it_is_found_at_its_line_and_its_edit_trains_the_same_and_is_silent(device, caplog):
    found, weight, _ = run(SCRIPT.format("set_to_none=False"), device=device)
    (edited,) = (
        write(project_of(SCRIPT.format("set_to_none=False")), "set_to_none").applied_to(Variant()).edited.values()
    )

    found_afterwards, weight_afterwards, _ = run(edited, device=device)

    assert [(site["line"], site["replacement"]) for site in found["sites"]] == [(12, None)]
    assert edited == SCRIPT.format("set_to_none=True") and found["saving"] > 0.03
    assert found_afterwards is None and torch.equal(weight, weight_afterwards)
    assert caplog.text.count("Dropping gradients in place of zeroing them, at train.py:12") == 1


@pytest.mark.no_gpu
def test_gradients_that_are_accumulated_over_batches_are_left_alone():
    assert run(SCRIPT.format("set_to_none=False"), every=2)[0] is None


@pytest.mark.no_gpu
def test_it_is_unsafe_where_other_code_reads_the_gradients():
    found, _, report = run(SCRIPT.format("False") + "print(model.weight.grad.norm())\n")

    assert "train.py:13" in report["loops"]["train"]["unsafe_settings"]["set_to_none"] in found["fix"]
