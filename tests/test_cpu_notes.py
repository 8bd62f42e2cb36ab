"""With no GPU, the callback names what would sync on one."""

import pytest
import torch
from jobs import Net, fit, loader, sites, trainer, warned
from torch import nn

from lit_stallwatch import StallWatch, allow_syncs


def texts(report):
    return sorted(site["text"] for site in sites(report))


def test_plain_read_backs_are_noted_and_host_tensors_are_not():
    def step(module, loss, _):
        loss.item()
        float(loss.detach())
        _ = 1 if loss > 0 else 0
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
        "_ = 1 if loss > 0 else 0",
        '_ = f"{loss:.2f}"',
        "copy = loss.detach().cpu()",
        "float(loss.detach())",
        "loss.item()",
        'module.log("loss", loss, prog_bar=True)',
        "module.net[0].weight.tolist()",
    ]
    assert {(each["severity"], each["saving"]) for each in report["findings"] if each["sites"]} == {("note", None)}


def test_a_healthy_job_has_no_note():
    assert texts(fit(gradient_clip_val=1.0, validation=loader(3))) == []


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


def test_a_module_in_evaluation_mode_gives_the_same_results():
    trainer().fit(bare := FrozenEncoder(), loader(4))

    report = fit(watched := FrozenEncoder(), loader(4))

    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert texts(report) == ["self.norm = features.norm().item()"]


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
