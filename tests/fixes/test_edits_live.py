"""The edits that a watched run offers, pasted and run. With no GPU its syncs come from `simulate_gpu`."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from edited import DEVICE, pasted
from jobs import sites, sync_sites
from lightning.fabric.utilities import move_data_to_device

from lit_stallwatch import analyze
from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.syncs.sites import loader_site, site_of
from lit_stallwatch._model.journal import CallSite, Loader, LoopEntry, Operand
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._replay.graph import Wait

pytestmark = pytest.mark.usefixtures("other_tests_hidden")

LIGHTNING = """\
import lightning.pytorch as pl
import torch
from jobs import Batches, Net, trainer
from torch.utils.data import DataLoader

from lit_stallwatch import StallWatch


class Job(Net):
    def __init__(self):
        super().__init__()
        self.losses, self.show = [], True

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        {step}
        return loss


class Rate(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        {callback}


watch = StallWatch(wait=2, simulate_gpu=not torch.cuda.is_available())
runner = trainer(watch, Rate(), accelerator="auto", precision={precision!r})
runner.fit(job := Job(), DataLoader(Batches(12), batch_size=None, pin_memory=torch.cuda.is_available()))
result = [float(each) for each in (*job.losses, *runner.callback_metrics.values(), job.net[0].weight.sum())]
"""
PLAIN = """\
import torch
from jobs import Net
from torch.utils.data import DataLoader

from lit_stallwatch import Watcher

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train(model, loader):
    total, optimizer = 0.0, model.configure_optimizers()
    for x, y in watch.steps(loader):
        x, y = x.to(device), y.to(device)
        loss = model.loss((x[:4], y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


batches = DataLoader(
    [(torch.ones(200_000, 8), torch.tensor([0, 1, 0, 1]))] * 12,
    batch_size=None,
)
with Watcher(wait=2, simulate_gpu=device.type == "cpu") as watch:
    result = train(Net().to(device), batches)
"""


def run(source, name):
    Path(name).write_text(source)
    variables = runpy.run_path(str(Path(name).absolute()))
    return variables["result"], sync_sites(variables["watch"].report().to_dict())


def obeyed(source, found):
    """From the bottom up, so that the line numbers hold."""
    for site in sorted({each["line"]: each for each in found}.values(), key=lambda site: -site["line"]):
        source = pasted(source, site)
    return source


SEVERAL_LINES = 'self.log(\n            "loss",\n            loss,\n            prog_bar=self.show,\n        )'


@pytest.mark.parametrize(
    ("step", "callback", "precision"),
    [
        ('self.log("loss", loss, True)', "pass", "32-true"),
        (SEVERAL_LINES, "pass", "32-true"),
        ('self.log_dict({"loss": loss}, prog_bar=True)', "pass", "32-true"),
        ('self.log("loss", loss.item(), on_epoch=True)', "pass", "bf16-mixed"),
        ('self.log_dict({"loss": loss.item(), "twice": 2 * loss})', "pass", "32-true"),
        ('self.log("index", batch_idx, prog_bar=True)', "pass", "32-true"),
        ("self.losses.append(loss.item())", 'self.log("rate", 0.1 * batch_idx)', "bf16-mixed"),
    ],
)
def test_a_lightning_job_gives_the_same_results_with_no_sync_left(step, callback, precision):
    source = LIGHTNING.format(step=step, callback=callback, precision=precision)
    before, found = run(source, "before.py")

    after, left = run(obeyed(source, [site for site in found if site["replacement"]]), "after.py")

    assert found
    assert (after, left) == (pytest.approx(before, rel=1e-6), [])


@pytest.mark.parametrize(
    ("step", "callback"),
    [
        ('[self.log(name, value) for name, value in {"loss": loss, "rate": 0.1}.items()]', "pass"),
        ('self.log("loss", loss, prog_bar=True)', 'trainer.progress_bar_metrics["loss"]'),
    ],
)
def test_logging_gets_no_edit_that_other_code_would_trip_over(step, callback):
    _, found = run(LIGHTNING.format(step=step, callback=callback, precision="32-true"), "job.py")

    assert found and not any(site["replacement"] for site in found)


@pytest.mark.gpu
def test_a_lightning_job_that_logs_gets_its_batches_pinned():
    source = LIGHTNING.format(step='self.log("loss", loss, prog_bar=True)', callback="pass", precision="32-true")
    source = source.replace(", pin_memory=torch.cuda.is_available()", "")
    source = source.replace("Batches(12)", "[(torch.ones(200_000, 8), torch.zeros(200_000).long())] * 12")
    before, found = run(source, "before.py")

    after, left = run(edited := obeyed(source, [site for site in found if site["replacement"]]), "after.py")

    assert "pin_memory=True" in edited
    assert (after, left) == (pytest.approx(before, rel=1e-4), [])


def test_what_a_librarys_line_moves_for_one_caller_is_not_put_down_to_another():
    known, found = CallSites(), []

    class Moved:
        def __init__(self, operand):
            self.operand = operand

        def to(self, device):
            known.note_operand(caller := sys._getframe(1), self.operand)
            found.append(known.find(caller))

    move_data_to_device(Moved(Operand("float32", scalar=True, on_host=False)), "cpu")
    move_data_to_device(Moved(ON_HOST), "cpu")

    assert known.locations[found[1]].operands == (ON_HOST,)


def test_a_plain_loop_gives_the_same_results_with_no_sync_left():
    before, found = run(PLAIN, "before.py")

    after, left = run(obeyed(PLAIN, found), "after.py")

    assert len({site["line"] for site in found}) == 2 + (DEVICE.type == "cuda")  # which has the loader's line too
    assert (after, type(after), left) == (before, float, [])


def test_a_run_keeps_its_edits_once_the_file_has_changed():
    _, found = run(PLAIN, "before.py")
    Path("before.py").write_text("pass\n" * 40)

    assert sites(analyze("stallwatch").to_dict()) == found


TRANSFER = (
    "lightning/fabric/utilities/apply_func.py:104 in batch_to",
    "lightning/pytorch/core/hooks.py:620 in transfer_batch_to_device",
)
ON_HOST = Operand("float32", scalar=False, on_host=True, pinned=False)
HOOK = "def train_dataloader(self):  # here\n    "
LOADERS = {
    "one line": (HOOK + "return DataLoader(data, 2)", "DataLoader(data, 2, pin_memory=True)"),
    "a trailing comma": (HOOK + "return DataLoader(data,)", "pin_memory=True,)"),
    "switched off": (HOOK + "return DataLoader(data, pin_memory=False)", "pin_memory=True)"),
    "several lines": (
        HOOK + "loader = DataLoader(\n        data,\n        2,  # size\n    )\n    return loader",
        "2,  # size\n        pin_memory=True,\n    )",
    ),
    "a helper": (
        "def make(rows):\n    return DataLoader(rows)\ndef train_dataloader(self):  # here\n    return make(data)",
        "DataLoader(rows, pin_memory=True)",
    ),
    "given to fit": (
        "a = DataLoader(data)\nb = DataLoader(data, 2)\n"
        "def train_dataloader(self):\n    return fit(self, a, b)  # here",
        "a = DataLoader(data, pin_memory=True)",
    ),
    "the one that doesn't pin": (
        HOOK + "if self:\n        return DataLoader(data, pin_memory=True)\n    return DataLoader(data, 2)",
        "DataLoader(data, 2, pin_memory=True)",
    ),
    "a helper for two datasets of one class": (
        "def make(rows):\n    return DataLoader(rows)\ndef other():\n    return make(list(data[:2]))\n"
        + HOOK + "return make(list(data))",
        "DataLoader(rows, pin_memory=True)",
    ),
    "unpacked options": (HOOK + "return DataLoader(data, **options)", None),
    "one of two": (HOOK + "return DataLoader(data) if self else other", None),
}  # fmt: skip


def batch_site(source, operands=(ON_HOST,)):
    number, text = next((number, line) for number, line in enumerate(source.split("\n"), 1) if "# here" in line)
    location = CallSite("job.py", number, text.strip(), library=TRANSFER, operands=operands)
    loop = LoopEntry("train", "0", "H100", True, framework="lightning")
    return site_of(Sync(location, "aten::to", Wait.UPLOAD, code=UserCode({"job.py": source}, loop=loop)))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("name", LOADERS)
def test_pin_memory_goes_to_the_loader_that_lightning_was_given(name):
    source, expected = LOADERS[name]

    site = batch_site(source)

    assert (site.replacement is None, site.example is None) == (expected is None, expected is not None)
    if expected:
        variables = {"DataLoader": torch.utils.data.DataLoader, "data": torch.arange(4), "fit": lambda *given: given[1]}
        exec(pasted(source, site), variables)
        loader = variables["train_dataloader"](None)
        assert expected in site.replacement
        assert (loader.pin_memory, torch.cat(list(loader)).tolist()) == (True, [0, 1, 2, 3])


@pytest.mark.parametrize("other", [Operand("float32", False, False), Operand("float32", False, True, sparse=True)])
def test_a_batch_that_pinning_would_refuse_gets_no_edit(other):
    site = batch_site(LOADERS["one line"][0], (ON_HOST, other))

    assert (site.replacement, site.text) == (None, "return DataLoader(data, 2)")
    assert "dense tensors on the CPU" in site.fix


@pytest.mark.parametrize("on_gpu", ["data.cuda()", "rows_on('cuda:0')"])
def test_no_pinning_in_a_helper_that_another_caller_gives_tensors_on_the_gpu(on_gpu):
    source = LOADERS["a helper for two datasets of one class"][0].replace("data[:2]", on_gpu)

    site = batch_site(source)

    assert (site.replacement, site.text) == (None, "return DataLoader(rows)")


@pytest.mark.parametrize(("pinned", "expected"), [(False, "batch_size=None,\n    pin_memory=True,\n)"), (True, None)])
def test_a_loops_own_upload_leads_to_its_loader_too(pinned, expected):
    location = CallSite("job.py", 13, "x, y = x.to(device), y.to(device)", span=(13, 15, 13, 27), operands=(ON_HOST,))
    loop = LoopEntry("train", "0", "H100", True, loader=Loader(0, pinned, False, None), batch_on_host=True)

    site = loader_site(
        Sync(location, "aten::to", Wait.UPLOAD, pageable_bytes=1 << 22, code=UserCode({"job.py": PLAIN}, loop=loop))
    )

    assert site.replacement.endswith(expected) if expected else site is None
