"""With no GPU, the callback names what would sync on one."""

import cProfile

import pytest
import torch
from jobs import Net, fit, global_state, loader, sites, trainer, warned
from torch import nn
from torch.autograd import forward_ad

from lit_stallwatch import StallWatch, Watcher, allow_syncs


def texts(report):
    return sorted(site["text"] for site in sites(report))


@pytest.mark.observes
def test_plain_read_backs_are_noted_and_host_tensors_are_not():
    def step(module, loss, _):
        loss.item()
        _ = 1 if torch.isnan(loss) else 0
        guesses = module.net(torch.ones(4, 8)).argmax(1)
        (guesses == 1).sum().item()
        _ = loss * torch.rand(1).item()
        _ = f"{loss:.2f}"
        module.net[0].weight.tolist()
        copy = loss.detach().cpu()
        copy.numpy()
        (copy + 1).item()
        torch.ones(3).sum().item()
        module.log("loss", loss, prog_bar=True)
        module.log("quiet", loss)

    report = fit(Net(extra=step))

    assert texts(report) == [
        "(guesses == 1).sum().item()",
        "_ = 1 if torch.isnan(loss) else 0",
        '_ = f"{loss:.2f}"',
        "copy = loss.detach().cpu()",
        "loss.item()",
        'module.log("loss", loss, prog_bar=True)',
        "module.net[0].weight.tolist()",
    ]
    assert {(each["severity"], each["saving"]) for each in report["findings"] if each["sites"]} == {("note", None)}


def test_a_healthy_job_has_no_note():
    assert texts(fit(gradient_clip_val=1.0, validation=loader(3))) == []


@pytest.mark.observes
def test_an_allowed_sync_says_so():
    report = fit(Net(extra=allow_syncs()(lambda module, loss, _: loss.item())))

    assert "intended" in sites(report)[0]["fix"]


class FrozenEncoder(Net):
    """Its fast path gives zeros at padded places, and a function mode would switch that path off."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def loss(self, batch):
        with torch.no_grad():
            padding = torch.tensor([[False, False, True, True]])
            features = self.encoder.eval()(batch[0][None], src_key_padding_mask=padding)[0]
        self.norm = features.norm().item()
        return super().loss((features, batch[1]))


@pytest.mark.observes
def test_a_module_in_evaluation_mode_gives_the_same_results():
    trainer().fit(bare := FrozenEncoder(), loader(4))

    report = fit(watched := FrozenEncoder(), loader(4))

    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert texts(report) == ["self.norm = features.norm().item()"]


@pytest.mark.usefixtures("fake_clock")
def test_simulate_gpu_finds_masks_uploads_and_rare_syncs():
    def step(module, loss, index):
        weight = module.net[0].weight
        weight[weight > 0].sum()
        torch.tensor(2.0, device=module.device)
        module.log("rate", 0.1)
        if index % 10 == 4:
            loss.item()

    report = fit(Net(extra=step), watch=StallWatch(simulate_gpu=True, active=0))

    assert {site["text"]: site["per_step"] for site in sites(report)} == {
        "weight[weight > 0].sum()": 1,
        "torch.tensor(2.0, device=module.device)": 1,
        'module.log("rate", 0.1)': 1,
        "loss.item()": pytest.approx(0.1),
    }
    assert warned(report) == []


def test_simulate_gpu_is_silent_on_a_healthy_job():
    watch = StallWatch(simulate_gpu=True)

    assert texts(fit(validation=loader(3), watch=watch, gradient_clip_val=1.0)) == []


class Quantise(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.bfloat16().float() if func is nn.functional.linear else result


def inside_a_mode(layer, encoder, x):
    with Quantise(), torch.device("cpu"):
        y = layer.eval()(x)
    return layer(y)


def forward_called_directly(layer, encoder, x):
    return encoder.forward(x.view(2, 2, 8), src_key_padding_mask=torch.tensor([[False, True], [False, False]]))


def under_another_profiler(layer, encoder, x):
    with cProfile.Profile():
        return forward_called_directly(layer, encoder, x)


def a_tangent_through_cpu(layer, encoder, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x)).cpu()).tangent + 0


def an_attribute_through_cpu(layer, encoder, x):
    x.scale = 3
    return x * x.cpu().scale * (x.cpu() is x) * (1 + torch.overrides.has_torch_function((x,)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "step",
    [inside_a_mode, forward_called_directly, under_another_profiler, a_tangent_through_cpu, an_attribute_through_cpu],
)
def test_the_followed_step_changes_no_result(step):
    modules, batches = (nn.Linear(8, 8), FrozenEncoder().encoder.eval()), list(torch.randn(3, 4, 8))
    before = global_state()
    with torch.no_grad():
        plain = [step(*modules, x) for x in batches]
        with Watcher(active=0, device="cpu") as watch:
            watched = [step(*modules, x) for x in watch.steps(batches)]

    assert all(map(torch.equal, plain, watched))
    assert global_state() == before
    assert not any("followed" in caveat for caveat in watch.report().to_dict()["caveats"])
