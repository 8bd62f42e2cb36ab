"""Real processes over gloo."""

import json
from pathlib import Path

import pytest
from jobs import finding, script, warned

from lit_stallwatch import analyze

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)
LIGHTNING = """
from clocks import FakeClock, wait_for_slowest_rank
from jobs import *

class OnFakeClocks(Net):
    def __init__(self, fetch_ms):
        super().__init__(forward_ms=15)
        self.fetch_ms = fetch_ms
    def train_dataloader(self):
        return loader(60, fetch_ms=self.fetch_ms[self.global_rank])
    def backward(self, loss):
        loss.backward()
        wait_for_slowest_rank()

if __name__ == "__main__":
    FakeClock().start()
    trainer(StallWatch({options}), devices=2, strategy="ddp").fit(OnFakeClocks({fetch}))
"""
# In real time, which is all that a trace knows.
SPAWNED = """
from jobs import *

class Uneven(Net):
    def on_train_start(self):
        self.products = (150, 5)[self.global_rank]

if __name__ == "__main__":
    watch = StallWatch(trace_ranks="all")
    trainer(watch, devices=2, strategy="ddp_spawn").fit(Uneven(), loader(60))
    print("ranks:", len(watch.report().to_dict()["loops"]["train"]["ranks"]))
"""
PLAIN = """
import os
from clocks import FakeClock, eventually, wait_for_slowest_rank
from jobs import *
from lit_stallwatch import Watcher

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(Net().net)
model.module[2].bias.register_hook(wait_for_slowest_rank)
FakeClock().start()
with Watcher(active=0, device="cpu") as watch:
    for batch in watch.steps(loader(25)):
        model(batch[0]).sum().backward()
        sleep(10 + 30 * rank)
    Path(f"trained{{rank}}").touch()
    eventually(Path("trained0").exists)  # a rank that died sooner could break the other's last collective
    {ending}
"""


def run(code, *launcher):
    done = script(code, *launcher, env={"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert "stopped measuring" not in done.stderr
    return done, json.loads(Path("stallwatch/report.json").read_text())


def test_a_rank_with_a_slow_loader_is_the_straggler_and_the_other_is_not_blamed():
    done, report = run(LIGHTNING.format(fetch=(0, 30), options=""))

    assert warned(report) == ["straggler"]
    straggler = finding(report, "straggler")
    assert (straggler["rank"], straggler["subject"]) == (1, "data_wait")
    assert straggler["saving"] == pytest.approx(30 / 45, abs=0.02)
    assert [window["rank"] for window in report["windows"]] == [0]
    assert done.stderr.count("StallWatch: ") == 1
    assert analyze("stallwatch").to_dict() == report


def test_spawned_ranks_with_longer_inputs_on_one():
    done, report = run(SPAWNED)

    assert "ranks: 2" in done.stdout
    assert "straggler" in warned(report)
    assert (finding(report, "straggler")["rank"], finding(report, "straggler")["subject"]) == (0, "forward")
    assert [window["rank"] for window in report["windows"]] == [0, 1]
    from_traces = analyze("stallwatch/raw").to_dict()
    assert finding(from_traces, "straggler")["rank"] == 0
    waiting = from_traces["loops"]["trace"]["ranks"][1]
    assert waiting["exposed_communication_ms"] > waiting["step_ms"] / 3


def test_a_finding_that_all_ranks_share_is_one_warning():
    done, report = run(LIGHTNING.format(fetch=(30, 30), options="active=0"), *TORCHRUN)

    assert [(each["kind"], each["rank"]) for each in report["findings"] if each["severity"] == "warning"] == [
        ("data_wait", None)
    ]
    assert done.stderr.count("StallWatch: ") == 1


def test_a_plain_loop_under_torchrun_with_uneven_ranks():
    _, report = run(PLAIN.format(ending="list(watch.steps(range(3 * rank), loop='test'))"), *TORCHRUN)

    assert finding(report, "straggler")["rank"] == 1
    assert report["loops"]["test"]["steps"] == 3


def test_a_dead_rank_is_not_waited_for_without_end():
    ending = "import lit_stallwatch._record.session as s; s._PEER_WAIT_S = 1; rank and os._exit(0)"
    _, report = run(PLAIN.format(ending=ending), *TORCHRUN)

    assert report["loops"]["train"]["steps"] == 25
    assert any("1 of the 2 ranks" in caveat for caveat in report["caveats"])


REGROUP = """
import socket
from pathlib import Path
import torch.distributed as dist, torch.multiprocessing as mp
from clocks import eventually
from lit_stallwatch import Watcher

def main(rank, port):
    def join():
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{port}}", rank=rank, world_size=2)
    join()
    with Watcher(active=0, device="cpu") as watch:
        for _ in watch.steps(range(5)):
            dist.barrier()
        dist.destroy_process_group()
        Path(f"left{{rank}}").touch()
        eventually(Path(f"left{{1 - rank}}").exists)  # or one could join the old group's store again
        if {again}:
            join()
            for _ in watch.steps(range(5)):
                dist.barrier()

if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    mp.start_processes(main, (port,), nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("again", [True, False])
def test_the_process_group_can_end_and_start_again_inside_a_run(again):
    _, report = run(REGROUP.format(again=again))

    assert [rank["steps"] for rank in report["loops"]["train"]["ranks"]] == [5 + 5 * again] * 2


RESTART = """
import functools, os, time
import torch.distributed as dist, torch.multiprocessing as mp
from lit_stallwatch import Watcher

def main(rank, attempt):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)  # only one node has counted the restart
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store()), rank=rank, world_size=2)
    dist.distributed_c10d._get_default_store = store  # the agent's store outlives a restart
    time.sleep(attempt * (1 - rank))  # so that rank 1 finds what rank 0 left there before the restart
    with Watcher(active=0, device="cpu") as watch:
        for _ in watch.steps(range(5 + attempt)):
            dist.barrier()

@functools.cache
def store():
    return dist.FileStore("store")

if __name__ == "__main__":
    for attempt in range(2):
        mp.start_processes(main, (attempt,), nprocs=2, start_method="fork")
"""


def test_ranks_find_each_other_after_a_restart_that_only_one_has_counted():
    run(RESTART)

    report = json.loads(Path("stallwatch/run_2/report.json").read_text())
    assert [rank["steps"] for rank in report["loops"]["train"]["ranks"]] == [6, 6]
    assert not Path("stallwatch/run_3").exists()
