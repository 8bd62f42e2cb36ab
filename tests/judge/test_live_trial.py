"""Fixes are switched on and off in the process of an unedited script."""

from pathlib import Path

import pytest
from jobs import FORKS

from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.live_trial import LiveTrial
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.trial.record import Block
from lit_stallwatch._source.variant import Variant

# A test sees bfloat16, and a batch from a worker, by the time that each adds to a step.
SLOW_MS = 200
PARTS = f"""\
import time

import torch
from torch.utils.data import DataLoader, get_worker_info


class Net(torch.nn.Linear):
    def forward(self, rows):
        time.sleep({SLOW_MS / 1e3} * torch.is_autocast_enabled("cpu"))
        return super().forward(rows)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {{"rows": torch.ones(2), "in_worker": bool(get_worker_info())}}


def loss_of(net, batch):
    time.sleep({SLOW_MS / 1e3} * bool(batch.pop("in_worker").all()))
    assert batch["rows"].sub_(1).eq(0).all()
    return net(batch["rows"]).sum()


torch.set_num_threads(1)
net, loader = Net(2, 1), DataLoader(Rows(), 4)
"""
ACCUMULATES = """
optimizer = torch.optim.SGD(net.parameters(), 0.0)
for epoch in range({epochs}):
    for number, batch in enumerate(loader):
        assert number < len(loader)
        loss_of(net, batch).backward()
        if number % 2:
            optimizer.step()
    time.sleep({between_s})
"""
BY_HAND = """
while True:
    net(torch.ones(2)).sum().backward()
    net.weight.data -= 0 * net.weight.grad
"""
LIGHTNING = """
import lightning.pytorch as pl


class Module(pl.LightningModule):
    def training_step(self, batch):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


module = Module()
module.net = net
pl.Trainer(max_epochs=99, accelerator="cpu").fit(module, loader)
"""
RANKS = """
torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(net)
"""
IN_BFLOAT16, WITH_A_WORKER = {"mixed_precision": {}}, {"num_workers": {"num_workers": 1}}


@pytest.fixture
def live():
    def start(loop, *launcher):
        Path("train.py").write_text(FORKS + PARTS + loop)
        runners.append(runner := Runner(Trials([*launcher, "train.py"]), 900))
        runner.find_loop(Variant())
        return LiveTrial(runner, Variant())

    runners = []
    yield start
    runners[0].trials.discard()


def slow_parts(trial, fixes, *, is_ready=True, steps=4):
    return int(trial.step_ms(Block(fixes, is_ready, 2, steps), cold_steps=2) // SLOW_MS)


@pytest.mark.parametrize(
    ("loop", "launcher"),
    [
        (ACCUMULATES.format(epochs=99, between_s=1), ()),
        (LIGHTNING, ()),
        (
            RANKS + ACCUMULATES.format(epochs=99, between_s=0),
            ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"),
        ),
    ],
    ids=["plain, with a pause between epochs", "lightning", "two ranks"],
)
def test_the_model_and_the_loader_are_switched_on_and_off(live, loop, launcher):
    with live(loop, *launcher) as trial:
        forms = [{}, IN_BFLOAT16, IN_BFLOAT16 | WITH_A_WORKER, WITH_A_WORKER, {}]

        assert [slow_parts(trial, fixes, is_ready=False) for fixes in forms] == [0, 1, 2, 1, 0]
        assert slow_parts(trial, {}, steps=20) == 0  # ready batches stay whole, though the script changes them


def test_a_script_needs_no_optimizer_and_no_loader(live):
    with live(BY_HAND) as trial:
        assert [slow_parts(trial, fixes) for fixes in (IN_BFLOAT16, {"graphed": {}}, IN_BFLOAT16, {})] == [1, 0, 1, 0]


def test_a_model_whose_forward_is_called_directly_is_switched_as_a_whole(live):
    calls_forward = f"""
class Layers(torch.nn.Module):
    def forward(self, rows):
        time.sleep({SLOW_MS / 1e3} * torch.is_autocast_enabled("cpu"))
        return self.second(self.first(rows))
net = Layers()
net.first, net.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
while True:
    net.forward(torch.ones(2)).sum().backward()
"""
    with live(calls_forward) as trial:
        assert [slow_parts(trial, fixes) for fixes in (IN_BFLOAT16, {})] == [1, 0]


def test_timing_waits_for_a_fix_that_is_still_warming_up(live):
    warms_up_slowly = f"""
from lit_stallwatch._fixes.graphs import module
for step in range(999):
    if step < 24:
        module._prepared.set()
        time.sleep({2 * SLOW_MS / 1e3} * (step > 9))
    net(torch.ones(2)).sum().backward()
"""
    with live(warms_up_slowly) as trial:
        assert slow_parts(trial, {"graphed": {}}) == 0


@pytest.mark.parametrize(("given", "is_graphed"), [("step + 1", False), ("3", True)], ids=["inputs", "only targets"])
def test_graphs_are_left_off_a_model_whose_own_inputs_keep_changing_size(live, given, is_graphed):
    loop = f"""
for step, targets in enumerate(DataLoader([torch.ones(size) for size in range(999)])):
    time.sleep({SLOW_MS / 1e3} * (net._compiled_call_impl is not None))
    net(torch.ones({given}, 2)).sum().backward()
"""
    with live(loop) as trial:
        assert slow_parts(trial, {"graphed": {}}) == is_graphed


def test_a_script_that_ends_or_fails_is_started_again(live):
    loop = ACCUMULATES.format(epochs=3, between_s=0).replace(
        "assert number", "assert not torch.get_num_threads() > 1 and number"
    )
    with live(loop) as trial:
        assert slow_parts(trial, IN_BFLOAT16, steps=64) == 1
        with pytest.raises(TrialFailed, match="failed: AssertionError"):
            slow_parts(trial, {"threads": {"threads": 2}})
        assert slow_parts(trial, {}) == 0
