"""A fix switches itself on in a running job, and off again, and the training goes on as it would have."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from lit_stallwatch._fixes import FIXES, fix_named
from lit_stallwatch._torch.live_job import LiveJob


def outputs_dtype(model, _):
    seen = []
    with model[0].register_forward_hook(lambda *call: seen.append(call[2].dtype)):
        assert model(torch.ones(2, 3, 4, 4, device=model[0].weight.device)).dtype == torch.float32
    return seen[0]


def drops_gradients(model, optimizer):
    model(torch.ones(2, 3, 4, 4, device=model[0].weight.device)).sum().backward()
    optimizer.zero_grad(set_to_none=False)
    return model[0].weight.grad is None


IS_ON = {
    "anomaly_mode": lambda *_: not torch.is_anomaly_enabled(),
    "cudnn_attention": lambda *_: not torch.backends.cuda.cudnn_sdp_enabled(),
    "threads": lambda *_: torch.get_num_threads() == 2,
    "tf32": lambda *_: torch.get_float32_matmul_precision() == "high",
    "mixed_precision": lambda *job: outputs_dtype(*job) == torch.bfloat16,
    "channels_last": lambda model, _: not model[0].weight.is_contiguous(),
    "fused_optimizer": lambda _, optimizer: bool(optimizer.param_groups[0]["fused"]),
    "set_to_none": drops_gradients,
    "graphed": lambda model, _: model._compiled_call_impl is not None,
    "deterministic": lambda *_: not torch.are_deterministic_algorithms_enabled(),
}


@pytest.fixture(autouse=True)
def slow_switches():
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.autograd.set_detect_anomaly(True):
        yield
    torch.use_deterministic_algorithms(False)


def train(model, optimizer):
    for seed in range(3):
        batch = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        model(batch.to(model[0].weight.device)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", [fix.name for fix in FIXES if not fix.needs_fresh_process])
def test_it_is_on_only_inside_and_the_weights_go_the_same_way(name, fused, device):
    if fused and name == "fused_optimizer":
        pytest.skip("it is on already")
    torch.manual_seed(0)
    start = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2)).to(device)
    models = [copy.deepcopy(start), copy.deepcopy(start)]
    plain, job = [(model, torch.optim.Adam(model.parameters(), fused=fused)) for model in models]
    for _ in range(3):
        train(*plain)

    train(*job)
    live = LiveJob([job[0]], [job[1]])
    is_on = partial(IS_ON[name], *job) if name in IS_ON else lambda: name in live.loader_keywords
    with fix_named(name).applied(live, {name: 2}):
        assert is_on()
        train(*job)
    assert not is_on()
    train(*job)

    moves = [each[0].weight - start[0].weight for each in models]
    assert (moves[0] - moves[1]).norm() < 0.02 * moves[0].norm()
