import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import DATA
from traces import Recorder, synced_step

from lit_stallwatch import analyze
from lit_stallwatch._cli import main
from lit_stallwatch._store.folder import claim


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


def write_report(folder, step_ms, caveats=(), loops=("train",), error_ms=0.01):
    loop = {"steps": 100, "step_ms": step_ms, "step_error_ms": error_ms, "verdict": "unknown", "breakdown_ms": {}}
    loops = {name: {**loop, "hidden_data_wait_ms": None} for name in loops}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "report.json").write_text(json.dumps({"schema": 1, "loops": loops, "caveats": list(caveats)}))


def test_a_folders_latest_run_is_taken_and_named_with_both_sides_caveats(capsys):
    write_report("base", 20, ["The first has a caveat."])
    for name, step_ms in (("run_10", 60), ("run_2", 20), ("", 20)):  # as a copy may leave their times
        write_report(f"new/{name}", step_ms, ["So has the second."])

    assert main(["compare", "base", "new", "--fail-if-slower", "50"]) == 1

    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        "Before: base",
        "  Caveat: The first has a caveat.",
        f"After: {Path('new/run_10')}",
        "  Caveat: So has the second.",
    ]


def test_a_folders_first_run_can_be_set_against_a_later_one(capsys):
    write_report("runs", 20)
    write_report("runs/run_2", 60)

    status, found = compared(capsys, "runs", "runs/run_2", "--fail-if-slower", "50")

    assert (status, found["before"]["path"]) == (1, "runs")


@pytest.mark.parametrize(
    ("after", "status"),
    [({"step_ms": None}, 2), ({"step_ms": 20, "loops": ["validate"]}, 2), ({"step_ms": 60, "error_ms": 30}, 1)],
    ids=["no step time", "a loop is missing", "three times slower, and noisy"],
)
def test_the_gate_does_not_pass_for_want_of_figures(capsys, after, status):
    write_report("base", 20, loops=["train", "validate"])
    write_report("new", **{"loops": ["train", "validate"], **after})

    assert main(["compare", "base", "new", "--fail-if-slower", "5"]) == status


@pytest.mark.parametrize(("step_ms", "status"), [(20, 0), (60, 1)])
def test_a_reader_that_has_gone_changes_no_status(step_ms, status):
    write_report("base", 20)
    write_report("new", step_ms)
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "lit_stallwatch", "compare", "base", "new", "--fail-if-slower", "5"]

    with os.fdopen(write, "w") as closed:
        assert subprocess.run(command, stdout=closed, stderr=closed).returncode == status


def test_one_pause_in_a_trace_fails_no_gate(capsys):
    for name, pause_ms in (("even.json", 0), ("paused.json", 2000)):
        Recorder().steps(lambda job, step, ms=pause_ms: (job.host(ms * (step == 20)), synced_step(job, step)), 40).save(
            name
        )

    assert compared(capsys, "even.json", "paused.json", "--fail-if-slower", "5")[0] == 0


@pytest.mark.parametrize(
    ("before", "after", "read"),
    [
        ("runs", "runs/run_3/report.json", ["runs", "runs/run_3/report.json"]),
        ("runs/run_2", "runs", ["runs/run_2", "runs/run_3"]),
    ],
)
def test_a_run_is_not_set_against_itself_or_an_older_one(capsys, before, after, read):
    for name, step_ms in (("", 20), ("run_2", 20), ("run_3", 60)):
        write_report(f"runs/{name}", step_ms)

    status, found = compared(capsys, before, after, "--fail-if-slower", "50")

    assert (status, [found[side]["path"] for side in ("before", "after")]) == (1, read)


def test_a_new_run_never_takes_the_number_of_a_deleted_one():
    _, second, _ = (claim(Path("runs")) for _ in range(3))
    shutil.rmtree(second)

    assert claim(Path("runs")).name == "run_4"


def test_the_gate_does_not_pass_on_the_validation_that_followed_a_fit(capsys):
    for folder, step_ms in (("base", 20), ("new", 100)):
        write_report(folder, step_ms, loops=["train", "validate"])
        write_report(f"{folder}/run_2", 20, loops=["validate"])

    assert main(["compare", "base", "new", "--fail-if-slower", "5"]) == 2
    assert "name base/report.json" in capsys.readouterr().err
    assert main(["compare", "base/report.json", "new/report.json", "--fail-if-slower", "5"]) == 1


@pytest.mark.parametrize(
    ("change", "status"), [({"steps": 1, "step_ms": 0.1}, 2), ({"run_share": 0.3}, 2), ({"run_share": 0.9}, 0)]
)
def test_the_gate_does_not_pass_a_run_that_crashed_or_is_far_slower_between_steps(capsys, change, status):
    paths = edited_report(lambda report: report["loops"]["train"].update(change))

    assert compared(capsys, *paths, "--fail-if-slower", "5")[0] == status


def test_a_partial_fix_has_its_prediction(capsys):
    before = analyze(DATA / "runs" / "graphs").to_dict()
    after = json.loads(json.dumps(before))
    finding = after["findings"][0]
    finding.update(sites=finding["sites"][-1:], saved_ms=finding["saved_ms"] * 0.75)
    for name, report in (("before.json", before), ("after.json", after)):
        Path(name).write_text(json.dumps(report))

    _, found = compared(capsys, "before.json", "after.json")

    assert (found["gone"], found["predicted_saving"]) == ([], pytest.approx(before["findings"][0]["saving"] / 4))
    assert compared(capsys, "before.json", "before.json")[1]["predicted_saving"] is None


@pytest.mark.parametrize(
    ("kinds_gone", "counted"),
    [({"blocking_copy", "sync", "setting"}, 0), ({"setting"}, 1), ({"blocking_copy", "sync"}, None)],
)
def test_a_prediction_for_only_some_changes_is_not_set_against_the_whole_saving(capsys, kinds_gone, counted):
    report = analyze(DATA / "runs" / "resnet50").to_dict()
    settings = [each for each in report["findings"] if each["kind"] == "setting"]
    settings.sort(key=lambda each: (each["basis"] == "bound", -each["saving"]))
    Path("before.json").write_text(json.dumps(report))
    report["findings"] = [each for each in report["findings"] if each["kind"] not in kinds_gone]
    Path("after.json").write_text(json.dumps(report))

    main(["compare", "before.json", "after.json"])

    text, _, left_out = capsys.readouterr().out.partition("can't be added to that:\n")
    assert ("Saving predicted: " in text, "for only some" in text) == (counted is None, counted is not None)
    assert {*map(str.strip, left_out.splitlines())} == {each["title"] for each in settings[counted:] if left_out}


def test_the_findings_of_a_report_from_the_first_release_are_matched(capsys):
    _, found = compared(capsys, str(DATA / "formats" / "report-1.json"), str(DATA / "runs" / "timer_callback"))

    assert (found["gone"], [each["kind"] for each in found["kept"]]) == ([], ["sync"])
    assert {each["kind"] for each in found["new"]} == {"setting"}  # that release looked for none
