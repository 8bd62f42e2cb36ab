"""Savings on made-up traces, and properties of the replay on random ones."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs import finding, warned
from traces import Recorder, report_of, synced_step

from lit_stallwatch import analyze
from lit_stallwatch._evidence.stalls import find_stalls
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.build import build_graph
from lit_stallwatch._replay.changes import FREE_LAUNCHES, READY_FETCHES, ScaleKernels, ShortenHost, removing
from lit_stallwatch._replay.layout import lay_out
from lit_stallwatch._replay.replay import Replay, UnprofiledTimes
from lit_stallwatch._traces.reader import read_trace


def about(share):
    return pytest.approx(share, abs=0.005)


def graph_of(step):
    trace = read_trace(Recorder().steps(step).save())
    layout = lay_out(trace)
    graph = build_graph(trace, layout, list(zip(layout.start, layout.end, strict=True)))
    find_stalls(graph, None, key_of=lambda place: (place.file, place.line))
    return graph


def test_a_sync_costs_the_idle_time_after_it_and_not_the_time_in_it():
    report = report_of(synced_step)

    sync = finding(report, "sync")
    assert (warned(report), sync["saving"], sync["basis"]) == (["sync"], about(10 / 40), "replay")
    assert sync["sites"][0]["blocked_ms"] == pytest.approx(30, abs=0.1)
    assert "This sync is why your loader's time shows" in sync["message"]
    assert report["saving_if_all_fixed"] == about(10 / 40)


def test_a_sync_on_a_busy_gpu_is_harmless_and_the_fetch_is_hidden():
    def step(job, _):
        job.fetch(10)
        job.launch(30)
        job.item()
        job.host(2)
        job.launch(30)

    report = report_of(step, count=8)

    assert (warned(report), finding(report, "sync")["saving"]) == ([], about(2 / 62))
    assert "The GPU is 97% busy" in report["loops"]["trace"]["summary"]
    assert "at most" not in report["loops"]["trace"]["summary"]
    assert report["loops"]["trace"]["hidden_data_wait_ms"] > 8
    assert "at most 3.2%" in report["loops"]["trace"]["calls"][0]["meaning"]


@pytest.mark.parametrize(
    ("fetch_ms", "timing_ms", "off_slow_ms", "off_fixed_ms"),
    [(10, 0.1, 0.1, 0), (35, 0.1, 0.1, 0.1), (35, 20, 0.15, 0.15)],
    ids=["hidden once fixed", "host sets the pace", "events waited for a full queue"],
)
def test_the_timers_own_cost_is_no_part_of_the_job(fetch_ms, timing_ms, off_slow_ms, off_fixed_ms):
    def step(job, _):
        job.fetch(fetch_ms)
        job.launch(30)
        job.item()

    def steps_ms(timing_ms):
        replay = Replay(
            graph_of(step), {}, fetch_ms + 30.0, UnprofiledTimes(np.full(len(Part), np.nan), timing_ms=timing_ms)
        )
        return np.array([replay.step_ms(), replay.step_ms(removing([0]))])

    assert steps_ms(0) - steps_ms(timing_ms) == pytest.approx([off_slow_ms, off_fixed_ms], abs=0.02)


def test_syncs_that_pay_only_together_are_one_finding():
    def step(job, number):
        synced_step(job, number)
        job.item("aten::is_nonzero")

    (sync,) = [each for each in report_of(step)["findings"] if each["sites"]]

    assert (len(sync["sites"]), sync["saving"]) == (2, about(10 / 40))
    assert "Fix both" in sync["message"]


def test_many_syncs_on_an_empty_queue_gain_nothing():
    def step(job, _):
        job.launch(0.1)
        job.host(50)
        for _ in range(270):
            job.item()

    report = report_of(step)

    assert "sync" not in warned(report)
    assert finding(report, "sync")["sites"][0]["per_step"] == pytest.approx(270)


@pytest.mark.parametrize(
    ("workers", "kinds"), [("_SingleProcess", ["data_wait", "sync"]), ("_MultiProcessing", ["data_wait"])]
)
def test_workers_that_set_the_pace_leave_nothing_for_a_sync_to_gain(workers, kinds):
    def step(job, _):
        job.fetch(60, f"{workers}DataLoaderIter")
        job.launch(20)
        job.item()

    assert warned(report_of(step)) == kinds


def test_a_pageable_batch_is_copied_at_pinned_speed_once_fixed():
    def step(job, _):
        job.fetch(0.1)
        start, link = job.now, len(job.events)
        job.work(link, 10, "Memcpy HtoD (Pageable -> Device)", "gpu_memcpy", bytes=48_000_000)
        job.now = job.free[7]
        job.span("cuda_runtime", "cudaMemcpyAsync", start, job.now - start, correlation=link)
        job.launch(30)

    copy = finding(report_of(step, step_ms=40), "blocking_copy")

    assert copy["saving"] == about((10 - 48 / 24) / 40)
    assert "pin_memory=True" in copy["fix"]


def test_streams_overlap_and_keep_their_order():
    def step(job, _):
        job.fetch(5)
        job.wait_stream(9, 7)
        job.launch(20, stream=9, name="teacher")
        job.launch(10)
        job.wait_stream(7, 9)
        job.launch(5, name="loss")
        job.item()

    assert finding(report_of(step), "sync")["saving"] == about(5 / 30)


def test_a_graph_is_one_launch_of_many_kernels():
    def step(job, _):
        job.fetch(10)
        link = job.call("cudaGraphLaunch")
        for _ in range(300):
            job.work(link, 0.1)
        job.item()

    assert finding(report_of(step), "sync")["saving"] == about(10 / 40)


def test_a_rare_sync_in_a_long_trace_keeps_its_rate():
    def step(job, number):
        job.fetch(10)
        job.launch(12)
        job.host(1.9)
        if number % 20 == 10:
            job.item()

    assert finding(report_of(step, count=100), "sync")["sites"][0]["per_step"] == pytest.approx(1 / 20)


@pytest.mark.parametrize("steady", [True, False])
def test_pinned_allocation_in_steady_state_is_told_from_start_up(steady):
    def step(job, number):
        if steady or number == 0:
            job.call("cudaHostAlloc", ms=100)
        job.launch(10)
        job.host(10)

    report = report_of(step)

    assert warned(report) == ["allocator"] * steady
    assert ("start-up" in report["loops"]["trace"]["calls"][0]["meaning"]) != steady
    assert steady or "allocating pinned memory" in finding(report, "warm_up")["message"]


def test_a_launch_bound_step_gets_a_bound_that_is_not_added_up():
    def step(job, _):
        for _ in range(200):
            job.launch(0.002, "aten::add")
            job.host(0.02)

    report = report_of(step)

    assert (warned(report), report["findings"][0]["basis"]) == (["launch_bound"], "bound")
    assert "aten::add (200)" in report["findings"][0]["message"]
    assert report["saving_if_all_fixed"] == 0


def test_a_full_queue_is_healthy():
    def step(job, _):
        for _ in range(700):
            job.work(job.call("cudaLaunchKernel", until=job.free[7] - 1020 * 0.1), 0.1)

    report = report_of(step, count=7)

    assert warned(report) == []
    assert "queue is full" in report["loops"]["trace"]["calls"][0]["meaning"]


def test_calls_that_cost_only_while_profiling_get_no_advice():
    def step(job, _):
        job.launch(20)
        for _ in range(2000):
            job.call("cudaGetDevice", ms=0.002)
        job.host(19)

    report = report_of(step, step_ms=20)

    assert warned(report) == []
    assert "cudaGetDevice (2,000 calls a step) costs time only while" in finding(report, "observer")["message"]


@pytest.mark.parametrize(("step_ms", "basis"), [(40.2, "replay"), (45, "rough"), (90, None)])
def test_a_replay_that_misses_the_measured_step_says_so(step_ms, basis):
    report = report_of(synced_step, step_ms=step_ms)

    assert finding(report, "sync")["basis"] == basis
    assert any("off the measured step" in caveat for caveat in report["caveats"]) == (basis != "replay")


@pytest.mark.parametrize(
    "damage", [lambda kernel: kernel.update(ts=0), lambda kernel: kernel.update(ts=kernel["ts"] - 25e3), dict.clear]
)
def test_gaps_in_an_unsound_trace_are_not_read_as_idle_time(damage):
    job = Recorder()
    job.host(100)
    job.steps(synced_step)
    for event in [event for event in job.events if event["cat"] == "kernel"]:
        damage(event)

    report = analyze(job.save()).to_dict()

    assert (warned(report), report["saving_if_all_fixed"]) == ([], None)
    assert any("unsound" in caveat for caveat in report["caveats"])


def test_the_straggler_in_traces_is_the_rank_that_waits_least():
    for rank, (compute, waiting) in enumerate([(10, 31), (40, 1)]):

        def step(job, _, compute=compute, waiting=waiting):
            job.launch(compute)
            job.launch(waiting, name="ncclDevKernel_AllReduce")
            job.item()

        Recorder(rank).steps(step).save(f"traces/{rank}.json")

    report = analyze("traces").to_dict()

    assert [rank["exposed_communication_ms"] for rank in report["loops"]["trace"]["ranks"]] == pytest.approx([31, 1])
    assert (finding(report, "straggler")["rank"], finding(report, "straggler")["saving"]) == (1, about(30 / 41))
    assert report["loops"]["trace"]["calls"][0]["meaning"].startswith("On rank 0: ")


def test_a_straggler_is_not_blamed_on_a_part_that_hardly_differs():
    for rank, (fetch, compute, waiting) in enumerate([(1.0, 10, 31), (1.08, 40, 1)]):

        def step(job, _, fetch=fetch, compute=compute, waiting=waiting):
            job.fetch(fetch)
            job.launch(compute)
            job.launch(waiting, name="ncclDevKernel_AllReduce")
            job.item()

        Recorder(rank).steps(step).save(f"traces/{rank}.json")

    straggler = finding(analyze("traces").to_dict(), "straggler")

    assert (straggler["rank"], straggler["subject"], "workers" in straggler["fix"]) == (1, None, False)


@pytest.mark.parametrize(("idle_ms", "kinds"), [(2, []), (3, ["sync"])])
def test_small_syncs_get_one_warning_together(idle_ms, kinds):
    def step(job, _):
        for op in ("aten::item", "aten::is_nonzero"):
            job.launch(50 - idle_ms)
            job.item(op)
            job.host(idle_ms)

    report = report_of(step)

    assert warned(report) == kinds
    assert not kinds or (len(report["findings"][0]["sites"]), report["findings"][0]["saving"]) == (2, about(0.06))


def test_taking_a_batch_over_from_workers_is_not_waiting_for_them():
    def step(job, _):
        job.fetch(2.5, "_MultiProcessingDataLoaderIter")
        job.host(7.5)
        job.launch(20)
        job.item()

    assert finding(report_of(step), "sync")["saving"] == about(10 / 30)


@pytest.mark.parametrize(("workers_ms", "fixed_ms"), [(20, 30), (36, 36), (50, 40)])
def test_a_fixed_step_is_no_shorter_than_the_workers_allow(workers_ms, fixed_ms):
    timed = UnprofiledTimes(np.full(len(Part), np.nan), workers_ms=workers_ms)
    replay = Replay(graph_of(synced_step), {}, None, timed)

    assert replay.step_ms(removing([0])) == pytest.approx(fixed_ms, abs=0.1)
    assert replay.step_ms(removing([0]) | READY_FETCHES) == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("recorded", [True, False], ids=["with the sync's own record", "without"])
def test_a_device_sync_waits_for_one_gpu_only(recorded):
    def step(job, _):
        job.launch(10, process=0)
        job.launch(18, stream=8, process=1)
        link = job.call("cudaDeviceSynchronize", until=job.free[7])
        if recorded:
            job.span("cuda_sync", "Context Sync", job.now - 1, 1, -1, 0, correlation=link)
        job.host(10)
        job.launch(0.01, process=0)

    report = report_of(step)

    assert finding(report, "sync")["sites"][0]["blocked_ms"] == pytest.approx(10, abs=0.1)
    assert not any("replay is" in caveat for caveat in report["caveats"])


def test_a_wait_for_work_that_the_trace_does_not_hold_has_its_real_length():
    job = Recorder()
    job.launch(10)
    job.free[7] += 453
    job.item()

    (site,) = finding(analyze(job.save()).to_dict(), "sync")["sites"]

    assert site["blocked_ms"] == pytest.approx(463, abs=0.1)


def test_a_saving_is_a_share_of_the_step_with_no_profiler_and_starts_from_the_step_shown():
    def step(job, _):
        for _ in range(1000):
            job.span("cpu_op", "aten::view", job.now, 0.001)
            job.host(0.012)
        job.launch(30)
        job.item()

    text = str(analyze(Recorder().steps(step).save()))

    assert "5 steps of 42.0 ms" in text
    assert "by 25% (42.0 -> 31.5 ms a step)" in text


times = st.floats(0.001, 5)
moves = st.one_of(
    st.tuples(st.sampled_from(["host", "fetch", "launch"]), times),
    st.tuples(st.just("side"), times),
    st.tuples(st.just("wait_stream"), st.sampled_from([(7, 9), (9, 7)])),
    st.tuples(st.just("item"), st.sampled_from(["aten::item", "aten::nonzero", "aten::equal"])),
)


@pytest.mark.parametrize(
    ("host_shares", "kernel_factors", "synced", "step_ms"),
    [
        ([], [], True, 40),
        ([0.5], [], True, 35),
        ([0.3, 0.2], [0.5], True, 20),
        ([0.5], [], False, 30),
        ([], [0.5, 0.2], False, 10),
    ],
)
def test_changes_compose(host_shares, kernel_factors, synced, step_ms):
    def step(job, _):
        job.fetch(10)
        job.launch(30)
        job.item()

    graph = graph_of(step)
    changes = {ShortenHost((share,) * len(graph.actions)) for share in host_shares} | {
        *map(ScaleKernels, kernel_factors)
    }

    assert Replay(graph, {}, None).step_ms(removing([] if synced else [0]) | changes) == pytest.approx(step_ms, abs=0.1)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(moves, max_size=25), st.sets(st.integers(0, 4)), st.booleans(), st.booleans())
def test_a_fix_never_slows_a_step_and_no_step_beats_its_busiest_stream(program, stalls, loader, launches):
    def step(job, _):
        job.launch(1)
        for name, argument in program:
            if name == "side":
                job.launch(argument, stream=9)
            else:
                getattr(job, name)(*(argument if isinstance(argument, tuple) else [argument]))

    graph = graph_of(step)
    replay, busy = Replay(graph, {}, None), Counter()
    for work in (action.work for action in graph.actions if action.work):
        busy[work.stream] += (min(work.us, work.pinned_us) + min(work.gap_us, 0)) / graph.steps / 1e3

    fixed = replay.step_ms(removing(stalls).union(*[READY_FETCHES] * loader, *[FREE_LAUNCHES] * launches))

    assert max(busy.values()) - 1e-6 <= fixed <= replay.step_ms() * (1 + 1e-3)
    assert all(0 <= (each["saving"] or 0) < 1 for each in analyze(Path("trace.json")).to_dict()["findings"])


@pytest.mark.parametrize("count", [30, 40])
def test_bursts_count_wherever_in_a_long_trace_they_fall(count):
    def step(job, number):
        job.fetch(200 if number % 10 == 9 else 0.1)
        job.launch(30)
        job.item()

    assert finding(report_of(step, count), "data_wait")["saving"] == pytest.approx(20 / 50, abs=0.01)


def test_the_workers_start_in_a_traces_first_step_is_not_data_wait():
    def step(job, number):
        job.fetch(0.1 if number else 300)
        job.launch(30)

    assert warned(report_of(step)) == []
