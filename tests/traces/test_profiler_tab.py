"""Our traces, as torch-tb-profiler reads them."""

import gzip
from pathlib import Path

import pytest
from boards import get, tensorboard
from clocks import eventually
from jobs import DATA, Net, fit, loader
from lightning.pytorch.loggers import TensorBoardLogger

from lit_stallwatch import StallWatch, analyze
from lit_stallwatch._analysis.publish import publish
from lit_stallwatch._store.folder import RunFolder


def shares(overview):
    return {part["name"]: part["value"] for part in overview["performance"][0]["children"]}


def test_a_gpu_trace_has_the_right_steps_loader_time_and_kernel_time():
    from torch_tb_profiler.profiler.data import RunProfileData
    from torch_tb_profiler.profiler.run_generator import RunGenerator

    folder = RunFolder(Path("run"))
    folder.exported("train_1", 0).parent.mkdir(parents=True)
    folder.exported("train_1", 0).write_bytes(whole := gzip.decompress((DATA / "whole.pt.trace.json.gz").read_bytes()))
    publish(folder, "train_1", 0)

    data = RunProfileData.parse("rank0", None, str(folder.for_tab("train_1", 0)), ".")
    profile = RunGenerator("rank0", None, data).generate_run_profile()

    busy_ms = analyze(folder.raw("train_1", 0)).to_dict()["windows"][0]["device_busy_ms"]
    costs = shares(profile.overview)
    assert data.steps_names == ["17", "18", "19", "20", "21"]
    assert (costs["Kernel"] + costs["Memcpy"] + costs["Memset"]) / 1e3 == pytest.approx(busy_ms / 5, rel=0.02)
    assert costs["DataLoader"] / 1e3 == pytest.approx(5.2, abs=0.3)
    assert gzip.decompress(folder.raw("train_1", 0).read_bytes()) == whole


def test_a_runs_trace_turns_up_under_the_same_logdir():
    fit(Net(products=4), loader(25, fetch_ms=10), watch=StallWatch(), logger=TensorBoardLogger("logs"))

    with tensorboard("logs") as url:
        route = f"{url}data/plugin/pytorch_profiler"
        (run,) = eventually(lambda: get(f"{route}/runs")["runs"])
        (span,) = get(f"{route}/spans?run={run}&worker=rank0") or ["default"]
        overview = get(f"{route}/overview?run={run}&worker=rank0&span={span}")

    assert len(overview["steps"]["rows"]) == 5
    assert shares(overview)["DataLoader"] >= 10e3
