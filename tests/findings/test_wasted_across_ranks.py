"""Work that ranks waste: the jobs of benchmarks/rank_jobs.py, live over gloo and as they were recorded."""

import json
from pathlib import Path

import pytest
from jobs import DATA, ROOT, python
from traces import Recorder

from lit_stallwatch import analyze

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


def run_on_two_ranks(folder, *arguments):
    done = python(*TORCHRUN, "--local-addr=127.0.0.1", *arguments, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    return {path.parent.name: json.loads(path.read_text()) for path in folder.glob("runs/*/report.json")}


def wasted(report):
    subjects = ("gradient_reduction", "same_samples")
    return [each for each in report["findings"] if each["subject"] in subjects]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    return run_on_two_ranks(tmp_path_factory.mktemp("ranks"), ROOT / "benchmarks" / "rank_jobs.py", "--steps=32")


@pytest.mark.parametrize(
    ("job", "subject", "line", "advice"),
    [
        ("reduces_each_batch", "gradient_reduction", "# reduces", "no_sync()"),
        ("reduces_each_chunk_by_hand", "gradient_reduction", "chunk).backward()", "once, just before"),
        ("no_sampler", "same_samples", "DataLoader(", "DistributedSampler"),
        ("no_sampler_and_own_order", "same_samples", "DataLoader(", "DistributedSampler"),
        ("one_stream_reduced_by_hand", "same_samples", "DataLoader(", "IterableDataset"),
        ("one_seed_and_no_loader", "same_samples", "manual_seed(", "own seed"),
    ],
)
def test_the_cause_is_found_at_its_line(live, job, subject, line, advice):
    (found,) = wasted(live[job])

    assert (found["kind"], found["subject"], found["rank"]) == ("wasted_work", subject, None)
    assert line in found["sites"][0]["text"]
    assert advice in found["sites"][0]["fix"]


@pytest.mark.parametrize(
    "job", ["reduces_once", "two_models_of_one_shape", "own_files", "slices_each_batch", "splits_the_model"]
)
def test_a_twin_is_silent(live, job):
    assert wasted(live[job]) == []
    assert live[job]["loops"]["train"]["exposed_communication_ms"] > 0


@pytest.mark.parametrize(
    ("job", "samples"),
    [("reduces_once", 32), ("own_files", 32), ("no_sampler", 16), ("slices_each_batch", 16), ("splits_the_model", 16)],
)
def test_ranks_that_have_the_same_batches_count_once(live, job, samples):
    loop = live[job]["loops"]["train"]

    assert loop["samples_per_s"] == pytest.approx(samples / loop["step_ms"] * 1e3)


def test_each_framework_gets_an_example_that_removes_the_finding(tmp_path):
    """The job itself checks that each example for the reduction ends with the weights that the job had without it."""
    reports = run_on_two_ranks(tmp_path, Path(__file__).with_name("advice_on_ranks.py"))
    advice = {
        "reduction_torch": "model.no_sync()",
        "reduction_by_hand": "dist.all_reduce",
        "reduction_accelerate": "accelerator.no_sync(model)",
        "reduction_fabric": "fabric.no_backward_sync",
        "reduction_lightning": "toggle_model",
        "samples_accelerate": "accelerator.prepare(loader)",
        "samples_lightning": "use_distributed_sampler",
    }

    for name, words in advice.items():
        ((site,),) = (each["sites"] for each in wasted(reports[name]))
        assert words in f"{site['fix']} {site['example']}", name
        assert site["file"].endswith("advice_on_ranks.py")
        assert wasted(reports[f"{name}_fixed"]) == [], name


def recorded(name):
    return analyze(DATA / "runs" / name).to_dict()


def test_the_saving_is_what_no_sync_gained_in_a_recorded_run():
    slow, fixed = recorded("reduces_each_batch_gpu"), recorded("reduces_once_gpu")
    measured = 1 - fixed["loops"]["train"]["step_ms"] / slow["loops"]["train"]["step_ms"]

    assert slow["findings"][0]["subject"] == "gradient_reduction"
    assert slow["findings"][0]["saving"] == pytest.approx(measured, abs=0.1)
    assert slow["loops"]["train"]["verdict"] == "communication_bound"
    assert wasted(fixed) == []


def test_the_time_that_gloo_takes_from_a_cpus_operators_counts_too():
    """On the two cores of this recording, no_sync() saved 52%, with no watching."""
    (found,) = wasted(recorded("reduces_each_batch_cpu"))

    assert found["saving"] == pytest.approx(0.52, abs=0.03)


def test_compiling_is_not_promised_the_time_that_goes_to_gloo():
    report = recorded("reduces_each_batch_gpu")
    traced = report["loops"]["train"]["ranks"][0]
    compiling = next(each for each in report["findings"] if each["subject"] == "compile")

    assert compiling["saving"] == pytest.approx(1 - traced["exposed_communication_ms"] / traced["step_ms"], abs=0.005)


def test_sharing_the_samples_saves_half_of_what_the_other_fix_leaves():
    report = recorded("no_sampler_and_reduces_each_batch")
    one, other = (each["saving"] for each in wasted(report))

    assert report["saving_if_all_fixed"] == pytest.approx(1 - (1 - one) * (1 - other), abs=0.02)


def test_the_same_samples_cost_half_of_the_run_and_none_of_a_step():
    report = recorded("no_sampler_cpu")
    (found,), loop = wasted(report), report["loops"]["train"]

    assert (found["severity"], found["changes"]) == ("warning", "training")
    assert found["saving"] == pytest.approx(0.5, abs=0.02)
    assert loop["fixed_step_ms"] > 0.6 * loop["step_ms"]


@pytest.mark.parametrize(("reduces_in", "savings"), [((0, 1, 2, 3), [0.375]), ((3,), [])])
def test_over_nccl(reduces_in, savings):
    """10 ms of kernels and 10 ms of all-reduce, of which three in four are needless."""

    def step(job, number):
        job.launch(4)
        began = job.now
        job.launch(6)
        job.span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", began, job.now - began)
        began = job.now
        job.host(0.001)
        job.launch(0.001, "aten::add_" if number % 4 else "aten::detach")
        job.span("cpu_op", "torch::autograd::AccumulateGrad", began, job.now - began)
        if number % 4 in reduces_in:
            job.wait_stream(9, 7)
            job.launch(10, "c10d::allreduce_", name="ncclDevKernel_AllReduce", stream=9)
            job.wait_stream(7, 9)
        job.span(
            "cpu_op", "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", began, job.now - began
        )
        if number % 4 == 3:
            began = job.now
            job.launch(0.001, "aten::sub_")
            job.span("user_annotation", "Optimizer.step#SGD.step", began, job.now - began)

    report = analyze(Recorder(rank=0).steps(step, 16).save()).to_dict()

    assert [each["saving"] for each in wasted(report)] == pytest.approx(savings, abs=0.03)
