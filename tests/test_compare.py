import json
from pathlib import Path

import pytest
from jobs import DATA
from traces import Recorder, synced_step

from lit_stallwatch import analyze
from lit_stallwatch._cli import main


def fixed_step(job, _):
    job.fetch(10)
    for _ in range(3):
        job.launch(10)


@pytest.fixture
def traces():
    Recorder().steps(synced_step, 40).save("slow.json")
    Recorder().steps(fixed_step, 40).save("fixed.json")


def compared(capsys, *arguments):
    status = main(["compare", *arguments, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_the_predicted_saving_stands_beside_the_measured_one(traces, capsys):
    _, found = compared(capsys, "slow.json", "fixed.json")

    assert ([each["kind"] for each in found["gone"]], found["new"]) == (["sync"], [])
    assert (found["predicted_saving"], found["measured_saving"]) == pytest.approx((0.25, 0.25), abs=0.01)
    main(["compare", "slow.json", "fixed.json"])
    assert "Saving predicted: 25%. Measured: 2" in capsys.readouterr().out


@pytest.mark.parametrize(("order", "percent", "status"), [(1, "0", 0), (-1, "10", 1), (-1, "50", 0)])
def test_the_gate(traces, capsys, order, percent, status):
    assert compared(capsys, *["slow.json", "fixed.json"][::order], "--fail-if-slower", percent)[0] == status


def edited_report(edit):
    report = analyze(DATA / "runs" / "timer_callback").to_dict()
    edit(report)
    Path("after.json").write_text(json.dumps(report))
    return str(DATA / "runs" / "timer_callback"), "after.json"


@pytest.mark.parametrize(("error_ms", "status"), [(0.01, 1), (2.0, 0)])
def test_the_gate_allows_for_noise(capsys, error_ms, status):
    def slower(report):
        report["loops"]["train"].update(step_ms=report["loops"]["train"]["step_ms"] * 1.1, step_error_ms=error_ms)

    assert compared(capsys, *edited_report(slower), "--fail-if-slower", "5")[0] == status


def test_a_finding_is_matched_when_its_line_has_moved_and_differences_are_named(capsys):
    def moved(report):
        report["findings"][0]["sites"][0].update(line=999, file="/elsewhere/more_workloads.py")
        report["run"].update(batch_size=7, precision="bf16-mixed")

    _, found = compared(capsys, *edited_report(moved))

    assert (found["gone"], found["new"], len(found["kept"])) == ([], [], 1)
    assert found["differences"] == ["batch size: 64 -> 7", "precision: 32-true -> bf16-mixed"]


@pytest.mark.parametrize(
    "arguments",
    [
        "compare slow.json",
        "compare slow.json none",
        "compare slow.json fixed.json --fail-if-slower nan",
        "analyze slow.json --step-ms 0",
        "analyze slow.json --html slow.json",
        "",
    ],
)
def test_bad_arguments_get_one_line_and_status_2(traces, capsys, arguments):
    assert main(arguments.split()) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_run_that_slows_down_half_way_is_not_taken_for_noise(capsys):
    for name, later_ms in (("even.json", 30), ("slowing.json", 45)):
        Recorder().steps(lambda job, step, ms=later_ms: (job.launch(30 if step < 20 else ms), job.item()), 40).save(
            name
        )

    assert compared(capsys, "even.json", "slowing.json", "--fail-if-slower", "10")[0] == 1
