"""What only a real GPU can show. benchmarks/accuracy.py checks the savings."""

import gc
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import sync_cases
import torch
import torchmetrics
import workloads
from jobs import Net, events, finding, fit, global_state, loader, script, sleep, sync_sites, warned
from lightning.pytorch.loggers import TensorBoardLogger
from syncs import BLOCKS
from torch.profiler import profile

from lit_stallwatch import StallWatch, Watcher, allow_syncs, find_syncs
from lit_stallwatch._fixes.syncs import operations
from lit_stallwatch._model.steps import GAP, POWER, TIMING
from lit_stallwatch._store.journal import read_journal

pytestmark = pytest.mark.gpu
ASSIGNING = ["mask_assign_tensor", "mask_assign_number", "assign_number_to_element"]


def line_of(name):
    function = sync_cases._assign if name in ASSIGNING else sync_cases.CASES[name]
    return function.__code__.co_firstlineno + (name in ASSIGNING)


def on_gpu(extra, steps=30, watch=None, **options):
    data = loader(steps, pin_memory=True)
    return fit(Net(extra=extra), data, watch=watch or StallWatch(), accelerator="gpu", **options)


def busy_gpu():
    torch.cuda._sleep(2_000_000)


@pytest.mark.parametrize("names", [[name for name in BLOCKS if name not in ASSIGNING], *([name] for name in ASSIGNING)])
def test_every_blocking_case_is_found_at_its_line_and_no_other(names):
    tensors = sync_cases.Tensors("cuda")

    def cases(*_):
        for name in names:
            busy_gpu()
            sync_cases.CASES[name](tensors)

    report = on_gpu(cases, steps=10, watch=StallWatch(wait=4, warmup=1, active=3))

    found = {site["line"] for site in sync_sites(report) if site["file"] == sync_cases.__file__}
    assert {name for name in names if line_of(name) in found} == {name for name in names if BLOCKS[name]}


def test_find_syncs_agrees_on_every_case():
    tensors, found = sync_cases.Tensors("cuda"), {}
    for name, case in sync_cases.CASES.items():
        with find_syncs() as syncs:
            case(tensors)
        found[name] = [site.line for site in syncs.sites]

    assert found == {name: [line_of(name)] * blocks for name, blocks in BLOCKS.items()}


def test_rare_syncs_get_their_true_rate_and_lightnings_lead_to_the_users_line():
    mean = torchmetrics.MeanMetric().cuda()

    def step(module, loss, index):
        module.log("loss", loss, prog_bar=True)
        module.log("rate", 0.1, logger=False)
        mean.update(loss.detach())
        if index % 20 == 3:
            loss.item()
        if index % 50 == 9:
            loss.tolist()
        with allow_syncs():
            float(loss.detach())

    report = on_gpu(step, steps=130, precision="16-mixed", logger=TensorBoardLogger("logs"))

    def site(text, fix=""):
        return next(site for site in sync_sites(report) if text in site["text"] and fix in site["fix"])

    assert site("loss.item()")["per_step"] == pytest.approx(1 / 20)
    assert site("loss.tolist()")["per_step"] == pytest.approx(1 / 50)
    assert site("prog_bar=True", "prog_bar")["per_step"] == 1
    assert site("prog_bar=True", "log_every_n_steps")["per_step"] == pytest.approx(1 / 50)
    assert "torch.full((), 0.1" in site('"rate"')["replacement"]
    assert "nan_strategy" in site("mean.update")["fix"]
    assert "intended" in site("float(loss")["fix"]
    assert site("", "bf16-mixed")["per_step"] == 1


def test_a_sync_in_backward_leads_to_its_forward_line():
    class Product(Net):
        def loss(self, batch):
            return torch.prod(self.net(batch[0]))

    report = fit(Product(), loader(30, pin_memory=True), watch=StallWatch(), accelerator="gpu")

    assert [site["text"] for site in sync_sites(report)] == ["return torch.prod(self.net(batch[0]))"]


def test_with_no_window_it_adds_no_sync():
    job = workloads.build("clean", small=True, callbacks=[StallWatch(active=0)], max_steps=200)
    with profile() as outside:
        job.run()

    steps = [event.time_range for event in outside.events() if event.name.startswith("Optimizer.step")]
    first, last = steps[3].start, max(step.end for step in steps)
    syncs = [event for event in outside.events() if "Synchronize" in event.name]
    assert [event.name for event in syncs if first < event.time_range.start < last] == []


def test_weights_are_bit_identical_and_all_is_put_back(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def weights(*callbacks):
        job = workloads.build(
            "item_exposes_data_wait", small=True, callbacks=list(callbacks), deterministic=True, max_steps=30
        )
        job.run()
        return list(job.module.parameters())

    try:
        bare, before = weights(), global_state()
        assert all(map(torch.equal, bare, weights(StallWatch())))
    finally:
        torch.use_deterministic_algorithms(False)
    assert global_state() == before


def test_the_users_warning_filters_never_see_a_sync():
    def step(module, loss, index):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("error")
            loss.item()
        assert not seen

    assert [site["per_step"] for site in sync_sites(on_gpu(step))] == [1]


def test_windows_back_to_back_all_hold_kernels():
    report = on_gpu(None, steps=17, watch=StallWatch(wait=0, warmup=1, active=2, repeat=4))

    assert [window["device_busy_ms"] > 0 for window in report["windows"]] == [True] * 4


def test_a_window_after_the_jobs_own_profiler_holds_kernels():
    with profile():
        busy_gpu()

    report = on_gpu(None)

    assert [window["device_busy_ms"] > 0 for window in report["windows"]] == [True]


def test_a_graph_can_be_captured_inside_a_window():
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    with Watcher(wait=2) as watch:
        for step in watch.steps(range(20)):
            if step == 5:
                with torch.cuda.graph(graph), watch.part("forward"):
                    x += 1
            if step >= 5:
                graph.replay()

    assert x[0].item() == 15
    assert watch.report().to_dict()["windows"][0]["steps"] == 5


def test_allocator_retries_are_found():
    def step(module, loss, index):
        torch.empty((300 + 30 * (index % 20)) << 20, dtype=torch.uint8, device="cuda")

    gc.collect()  # an earlier test's tensors, if freed later, would leave room in the cache
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + (1400 << 20)) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(limit)
    try:
        report = on_gpu(step, steps=40, watch=StallWatch(active=0))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert "retried" in finding(report, "allocator")["message"]


@pytest.mark.parametrize(("active", "read"), [(5, True), (0, False)])
def test_the_power_is_read_for_a_window_only(active, read):
    on_gpu(lambda *_: sleep(30), steps=60, watch=StallWatch(active=active, dirpath="run"))

    power = read_journal(Path("run/records/rank0.journal")).table.values[:, POWER]
    assert (np.count_nonzero(power) > 30, power.any()) == (read, read)
    assert power.max() < 1.5


def test_what_timing_a_step_costs_is_recorded():
    on_gpu(lambda *_: sleep(30), steps=20, watch=StallWatch(active=0, dirpath="run"))

    table = read_journal(Path("run/records/rank0.journal")).table
    steps = ~table.flagged(GAP)
    assert (table.values[steps, TIMING] > 0).all()
    assert (table.values[steps, TIMING] < table.host_ms[steps].sum(axis=1)).all()


def test_a_healthy_twin_of_a_sync_has_no_site():
    report = on_gpu(lambda module, loss, index: module.log("loss", loss, logger=False))

    assert sync_sites(report) == []
    assert set(warned(report)) <= {"launch_bound"}


def test_a_sync_inside_torch_ops_has_its_line_and_prints_nothing(capfd):
    report = on_gpu(lambda module, loss, index: torch.ops.aten.nonzero(loss.detach()))

    assert [(site["text"].partition(": ")[2], site["per_step"]) for site in sync_sites(report)] == [
        ("torch.ops.aten.nonzero(loss.detach()))", 1)
    ]
    assert "synchronizing" not in capfd.readouterr().err


def test_a_librarys_own_sync_is_at_its_own_line(capfd):
    nms = pytest.importorskip("torchvision.ops").nms
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 3]], device="cuda")

    report = on_gpu(lambda module, loss, index: nms(boxes, boxes[:, 3].contiguous(), 0.5))

    (found,) = [each for each in report["findings"] if each["kind"] == "sync"]
    assert (found["subject"], found["saving"], report["saving_if_all_fixed"]) == ("torchvision", None, 0)
    assert "torch.ops.torchvision.nms(" in found["sites"][0]["text"]
    assert "synchronizing" not in capfd.readouterr().err


def test_a_tokenizers_batch_needs_more_than_pinning():
    encoding = pytest.importorskip("transformers").BatchEncoding

    class Job(Net):
        def loss(self, batch):
            return super().loss((batch["x"], batch["y"]))

    def found(kind):
        data = loader(30, pin_memory=True, collate_fn=lambda batch: kind(encoding({"x": batch[0], "y": batch[1]})))
        return sync_sites(fit(Job(), data, watch=StallWatch(), accelerator="gpu"))

    assert ["pinning alone leaves this sync" in site["fix"] for site in found(lambda batch: batch)] == [True]
    assert found(dict) == []


def test_the_example_that_times_with_events_does_not_sync():
    start, _, rest = operations.EXPLICIT.example.partition("# a step or more later:")
    variables = {"torch": torch}
    with find_syncs() as found:
        exec(start, variables)
        sleep(200)
        exec(rest, variables)

    assert (found.sites, variables["elapsed_ms"] >= 0) == ([], True)


ALLOCATOR = """
#include <cuda_runtime_api.h>
#include <sys/types.h>
extern "C" void* allocate(ssize_t size, int, cudaStream_t) { void* at; cudaMalloc(&at, size); return at; }
extern "C" void release(void* at, ssize_t, int, cudaStream_t) { cudaFree(at); }
"""
SMALL_LOOP = """
import torch
from lit_stallwatch import Watcher
x = torch.ones(8, device="cuda")
with Watcher(wait=2) as watch:
    for step in watch.steps(range(12)):
        (x * 2).sum().item()
"""


def report_after(done):
    assert done.returncode == 0, done.stderr
    assert "stopped measuring" not in done.stderr
    return json.loads(Path("stallwatch/report.json").read_text())


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_job_with_an_allocator_of_its_own():
    Path("allocator.cu").write_text(ALLOCATOR)
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", "allocator.cu", "-o", "allocator.so"], check=True)
    allocator = "torch.cuda.CUDAPluggableAllocator('./allocator.so', 'allocate', 'release')"

    report = report_after(script(f"import torch\ntorch.cuda.change_current_allocator({allocator}){SMALL_LOOP}"))

    assert (report["loops"]["train"]["steps"], report["windows"][0]["device_busy_ms"] > 0) == (12, True)


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_it_steps_aside_for_nsight_compute():
    Path("job.py").write_text(SMALL_LOOP)
    command = ["ncu", "--clock-control=none", "--launch-count=1", "--metrics=gpu__time_duration.sum"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}

    done = subprocess.run([*command, sys.executable, "job.py"], env=environment, capture_output=True, text=True)

    report = report_after(done)
    assert (report["windows"], any("Another profiler" in caveat for caveat in report["caveats"])) == ([], True)


def test_nccl_ddp_and_fsdp_and_a_clean_exit_right_after_a_window():
    done = script("""
from jobs import *
for strategy in ("ddp", "fsdp"):
    model = Net(extra=lambda module, loss, step: loss.item())
    fit(model, loader(22), watch=StallWatch(dirpath=strategy), accelerator="gpu", strategy=strategy)
""")

    assert done.returncode == 0, done.stderr
    assert "stopped measuring" not in done.stderr
    for strategy in ("ddp", "fsdp"):
        assert any(
            "loss.item()" in (site["text"] or "")
            for site in sync_sites(json.loads(Path(strategy, "report.json").read_text()))
        )


def test_peak_memory_is_in_the_report_and_in_tensorboard_and_the_jobs_own_peak_is_kept():
    torch.cuda.reset_peak_memory_stats()
    torch.empty(1 << 28, device="cuda")
    before = torch.cuda.max_memory_allocated()

    report = fit(Net(), loader(30), watch=StallWatch(), accelerator="gpu", logger=(logger := TensorBoardLogger("logs")))

    assert torch.cuda.max_memory_allocated() == before == pytest.approx(report["run"]["peak_memory_bytes"], rel=1e-3)
    peak, whole = (
        events(logger.log_dir).Scalars(f"stallwatch/memory/{name}_gib")[-1].value for name in ("peak", "device")
    )
    assert (peak, whole) == pytest.approx((before / 2**30, report["run"]["device_memory_bytes"] / 2**30), rel=1e-3)


def test_a_job_on_the_cpu_is_told_of_the_gpu_and_cuda_stays_unstarted():
    done = script("""
from jobs import *
from lit_stallwatch import Watcher
model = Net(products=200)
torch.set_num_threads(1)
with Watcher() as watch:
    for batch in watch.steps(loader(30)):
        model.loss(batch)
report = watch.report().to_dict()
print("unused_gpu" in [each["subject"] for each in report["findings"]], torch.cuda.is_initialized())
""")

    assert done.stdout.split() == ["True", "False"], done.stderr
