"""Figures that a trace can or can't carry, on traces whose answers can be worked out on paper."""

from pathlib import Path

import pytest
from agreement import disagreements
from jobs import DATA, finding
from traces import Recorder, synced_step

from lit_stallwatch import analyze
from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._report.text import to_text

NODE = "autograd::engine::evaluate_function: "


def on_host(job, name, ms, category="cpu_op", **options):
    job.span(category, name, job.now, ms, **options)
    job.host(ms)


def product(job, size):
    shapes = {"Input Dims": [[size, size]] * 2, "Input type": ["float"] * 2}
    on_host(job, "aten::mm", 20, **shapes)


@pytest.mark.parametrize(
    ("size", "operator", "backward_thread", "verdict"),
    [
        (512, "aten::add", 1, "compute_bound"),
        (512, "aten::record_stream", 1, "unknown"),
        (512, "aten::add", 2, "unknown"),
        (8192, "aten::add", 1, "unknown"),  # 55 TFLOP/s
    ],
)
def test_launch_times_give_no_verdict_and_no_speed(size, operator, backward_thread, verdict):
    def step(job, _):
        product(job, size)
        on_host(job, operator, 1)
        on_host(job, f"{NODE}MmBackward0", 30, lane=backward_thread)

    loop = analyze(Recorder().steps(step).save()).to_dict()["loops"]["trace"]

    assert loop["verdict"] == verdict
    assert any(row["flops_per_s"] for row in loop["operators"]) == (verdict != "unknown") != loop["host_times_only"]


@pytest.mark.parametrize(("named", "parts"), [(True, (20, 34, 10)), (False, (None, None, 64))])
def test_with_no_thread_for_the_backward_pass_only_named_ranges_tell_the_parts(named, parts):
    def step(job, _):
        job.span("user_annotation", "## forward ##" if named else "a", job.now, 20)
        product(job, 512)
        on_host(job, "aten::copy_", 10)
        job.span("user_annotation", "## backward ##" if named else "b", job.now, 34)
        job.span("cpu_op", f"{NODE}torch::autograd::AccumulateGrad", job.now + 33, 0.4)
        job.host(34)
        on_host(job, "Optimizer.step#Adam.step", 3, "user_annotation")

    found = analyze(Recorder().steps(step).save()).to_dict()["loops"]["trace"]["breakdown_ms"]

    assert (found["forward"], found["backward"], found["other"]) == pytest.approx(parts)


@pytest.mark.parametrize("step_ms", [None, 45])
def test_a_saving_starts_from_the_step_that_is_shown_though_the_profiler_has_slowed_it(step_ms):
    def step(job, number):
        for _ in range(2500):
            on_host(job, "aten::view", 0.004)
        synced_step(job, number)

    results = analyse_paths([Recorder().steps(step, 3).save()], step_ms)

    assert f"({step_ms or 50:.1f} -> " in to_text(results) and disagreements(results) == []


def two_ranks(own_ms, waits_ms):
    """Each rank computes, and then waits in a collective that it has started in the forward pass."""
    for rank in (0, 1):

        def step(job, _, rank=rank):
            job.launch(own_ms[rank])
            job.launch(waits_ms[rank], name="ncclKernel_AllToAll")
            job.item()

        Recorder(rank).steps(step).save(f"ranks/{rank}.json")
    return analyse_paths([Path("ranks")])


@pytest.mark.parametrize(("own_ms", "blamed"), [((10, 18), [1]), ((10, 10), [])])
def test_a_rank_that_waits_least_is_blamed_only_if_it_also_works_longest(own_ms, blamed):
    results = two_ranks(own_ms, (10, 2))

    assert [each.rank for each in results.findings if each.kind == "straggler"] == blamed
    assert disagreements(results) == []


def test_waiting_in_a_collective_is_told_apart_from_the_part_that_holds_it():
    results = two_ranks((10, 18), (10, 2))

    waits = [each.communication_ms["forward"] for each in (results.loops["trace"], *results.loops["trace"].ranks)]
    assert waits == pytest.approx([6, 10, 2], abs=0.01) and "(6.0 ms is communication)" in to_text(results)


def test_a_caveat_of_some_ranks_names_them():
    Recorder(0).steps(synced_step).save("ranks/0.json")
    synced_step(unstepped := Recorder(1), 0)
    unstepped.save("ranks/1.json")

    caveats = analyze("ranks").to_dict()["caveats"]

    assert [each.partition(".")[0] for each in caveats if "Rank" in each] == [
        "Rank 1: The trace has no steps, so all of it counts as one"
    ]


@pytest.mark.parametrize(("kernel", "in_use"), [("triton_poi_fused_0", ["compile"]), ("my_extension", [])])
def test_a_kernel_with_no_operator_is_no_proof_of_compiling(kernel, in_use):
    trace = Recorder().steps(lambda job, _: (job.work(job.call("cudaLaunchKernel"), 5, kernel), job.item())).save()

    assert analyze(trace).to_dict()["loops"]["trace"]["settings_in_use"] == in_use


def test_a_copy_is_not_counted_as_idle_time():
    message = finding(analyze(DATA / "runs" / "resnet50").to_dict(), "sync")["message"]

    assert "stands idle for 5.6 ms a step. The other 6.6 ms of the saving is copying" in message


@pytest.mark.parametrize(("fetch_ms", "is_said"), [(40, True), (0, False)])
def test_a_joint_saving_above_the_sum_of_its_parts_is_explained(fetch_ms, is_said):
    """A step of 52 ms takes 50 with no read-back, 42 with no fetch, and 32 with neither."""

    def step(job, _):
        job.fetch(fetch_ms)
        job.launch(2)
        job.item()
        job.host(10)
        job.launch(30)

    text = " ".join(to_text(analyse_paths([Recorder().steps(step, 8).save()], None)).split())

    assert ("more than the sum" in text, "Once the GPU no longer waits for data" in text) == (is_said, is_said)
