"""A setting is a drop-in only where the recorded facts make it safe. Each fault has a healthy twin."""

import dataclasses
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from edited import pasted
from jobs import DATA, Net, fit, loader, trainer
from msgspec.structs import replace
from projects import offered, project_of, record_of, setup_of, sites_of
from torch import nn

from lit_stallwatch import StallWatch, Watcher, analyze
from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._findings import setting
from lit_stallwatch._fixes import fix_named
from lit_stallwatch._fixes.settings.setting import Risk
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.journal import TrainerFacts
from lit_stallwatch._model.settings import OptimizerFacts, Settings, SettingSources
from lit_stallwatch._source.numpy_reads import first_output_to_numpy
from lit_stallwatch._source.sources import Sources
from lit_stallwatch._store.journal import Journal, read_journal

ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def python(source, *arguments, **other_files):
    for name, text in {"train": source, **other_files}.items():
        Path(f"{name}.py").write_text(text)
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "train.py", *arguments], capture_output=True, text=True, env=env, check=False
    )
    assert not done.returncode, done.stderr
    return done.stdout


def offer(report, subject):
    return next((each for each in report["findings"] if each["subject"] == subject), None)


@pytest.fixture
def jobs(monkeypatch):
    """What the analysis knew of each loop."""
    seen, real = [], setting.setup_of
    monkeypatch.setattr(setting, "setup_of", lambda evidence: seen.append(real(evidence)) or seen[-1])
    return seen


def worst(name, setup, source=""):
    """With this source in place of the tests' own, and without the precision that another test may have set."""
    own = {"sources": Sources({"train.py": source}), "settings": replace(setup.settings, full_precision=None)}
    found = fix_named(name).worst_first(dataclasses.replace(setup, **own))
    return found[0].risk if found else None


def settings_with(*optimizers):
    return Settings("train", False, False, False, False, 1, 1, None, True, optimizers=optimizers)


def watched(step, steps=8):
    with Watcher(wait=2, warmup=1, active=4, device="cpu", dirpath="out") as watch:
        for at in watch.steps(range(steps)):
            step(at)
    return analyze("out").to_dict()


def updates(optimizer, loss_of, every=1):
    def step(at):
        loss_of().backward()
        if at % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()

    return step


# A fused optimizer


class AdamW(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("kind", "model", "inputs", "reason"),
    [
        (torch.optim.AdamW, nn.Linear(4, 4), torch.ones(4), None),
        (torch.optim.AdamW, nn.Linear(4, 4, dtype=torch.cfloat), torch.ones(4, dtype=torch.cfloat), "complex64"),
        (torch.optim.SGD, nn.Embedding(4, 4, sparse=True), torch.arange(2), "sparse"),
        (AdamW, nn.Linear(4, 4), torch.ones(4), "not torch's own"),
    ],
)
def test_weights_and_classes_that_cannot_be_fused_rule_it_out(kind, model, inputs, reason):
    report = watched(updates(kind(model.parameters()), lambda: model(inputs).abs().sum()))

    unsafe = report["loops"]["train"]["unsafe_settings"]
    assert (
        reason in unsafe["fused_optimizer"] and not offer(report, "fused_optimizer")
        if reason
        else "fused_optimizer" not in unsafe
    )


@pytest.mark.parametrize(
    ("scales", "has_idle_weight", "risk"),
    [(False, False, None), (True, False, Risk.RULED_OUT), (False, True, Risk.UNKNOWN)],
)
def test_sgd_with_momentum_is_fused_only_if_its_first_step_fills_all_of_it(jobs, scales, has_idle_weight, risk):
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", enabled=scales)
    optimizer = torch.optim.SGD([*model.parameters(), *[nn.Parameter(torch.ones(1))] * has_idle_weight], momentum=0.9)

    def step(_):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    watched(step)

    assert worst("fused_optimizer", jobs[-1]) == risk


@pytest.mark.parametrize(
    ("switch", "precision", "clip", "fused", "raises"),
    [
        ("fused_optimizer", "bf16-mixed", 1.0, None, True),
        ("fused_optimizer", "bf16-mixed", None, None, False),
        ("fused_optimizer", "32-true", 1.0, None, False),
        ("mixed_precision", "32-true", 1.0, True, True),
        ("mixed_precision", "32-true", None, True, False),
    ],
)
def test_what_lightning_refuses_is_ruled_out_wherever_it_was_set(jobs, switch, precision, clip, fused, raises):
    def module(fused):
        (net := Net()).configure_optimizers = lambda: torch.optim.Adam(net.parameters(), fused=fused)
        return net

    watch = StallWatch(wait=2, warmup=1, active=2, dirpath="out")
    fit(module(fused), loader(8), watch=watch, precision=precision, gradient_clip_val=clip)
    analyze("out")

    assert worst(switch, jobs[-1]) == (Risk.RULED_OUT if raises else None)
    with_both = trainer(precision="bf16-mixed" if switch == "mixed_precision" else precision, gradient_clip_val=clip)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping") if raises else nullcontext():
        with_both.fit(module(True), loader(2))


def edited_for_fusing(source, optimizers=1, **others):
    settings = settings_with(*[OptimizerFacts("AdamW")] * optimizers)
    (site,) = sites_of("fused_optimizer", setup_of(source, others=others, settings=settings))
    return site.replacement and pasted(source, site)


MAKING = {
    "assigned": "def make(weights):\n    it = torch.optim.AdamW(weights, lr=0.1)  # a comment\n    return it\n",
    "returned": "def make(weights):\n\treturn torch.optim.AdamW(\n\t\tweights,\n\t\tlr=0.1,\n\t)\n",
    "in a list": "def make(weights, optimizer=0):\n    both = [torch.optim.AdamW(weights, lr=0.1)], []\n"
    "    return both[optimizer][0]\n",
}


@ON_EACH_DEVICE
@pytest.mark.parametrize("name", MAKING)
def test_a_fused_optimizer_resumes_an_older_checkpoint_under_a_scaler(name, device):
    def train(source, state=None):
        exec(source, names := {"torch": torch})
        weight = nn.Parameter(torch.arange(4.0, device=device))
        optimizer, scaler = names["make"]([weight]), torch.amp.GradScaler(device)
        if state:
            optimizer.load_state_dict(torch.load(state, map_location="cpu"))
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, optimizer

    torch.save(train(MAKING[name])[1].state_dict(), "old.pt")

    weight, optimizer = train(edited_for_fusing(MAKING[name], other="it.load_state_dict(saved)"), "old.pt")

    assert optimizer.param_groups[0]["fused"] and torch.allclose(weight, train(MAKING[name], "old.pt")[0])
    with pytest.raises((AssertionError, RuntimeError)):  # the one-word edit, for a script that never resumes
        train(edited_for_fusing(MAKING[name]), "old.pt")


@pytest.mark.parametrize(
    ("other", "resumes"),
    [
        ("trainer.fit(model, ckpt_path=path)", True),
        ("LightningCLI(Model)", True),
        ("accelerator.load_state(path)", True),
        ("fabric.load(path, state)", True),
        ("trainer.train(resume_from_checkpoint=path)", True),
        ("model.load_state_dict(weights)  # can't resume", False),
        ("trainer.train()\nmodel.train(False)\nprint('a.load_state(')", False),
        ("optimizer.load_state_dict(  # a comment\n    saved)", True),
        ("optNet.load_state_dict(saved)", True),
        ("opt_net.load_state_dict(saved)", True),
        ("load = it.load_state_dict", True),
        ("%time trainer.fit(model)", True),
    ],
)
def test_the_hook_is_only_for_a_script_that_may_resume(other, resumes):
    assert ("register_load_state_dict_pre_hook" in edited_for_fusing(MAKING["assigned"], other=other)) == resumes


def test_the_hugging_face_trainer_gets_an_example_if_it_may_resume():
    setup = setup_of("TrainingArguments('out')", "transformers", trainer={"may_resume": True})

    (site,) = sites_of("fused_optimizer", setup)

    assert not site.replacement and "adamw_torch_fused" in site.example and "fresh start" in site.fix


@pytest.mark.parametrize(("seen", "is_edited"), [(1, False), (2, True)])
def test_a_function_that_makes_two_optimizers_is_edited_once_both_were_seen(seen, is_edited):
    other = "from train import make\nmake(first.parameters())\nmake(second.parameters())"

    assert bool(edited_for_fusing(MAKING["assigned"], seen, other=other)) == is_edited


LIGHTNING = """\
import sys, torch, lightning.pytorch as pl
from lit_stallwatch import StallWatch

class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(1024, 1024)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)

model, rows = Wide(), torch.utils.data.DataLoader(torch.ones(30, 1024))
scaled = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0)) if sys.argv[2:] else None
quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False)
if sys.argv[1] == "save":
    (trainer := pl.Trainer(max_epochs=1, **quiet)).fit(model, rows)
    trainer.save_checkpoint("old.ckpt")
else:
    trainer = pl.Trainer(max_epochs=2, callbacks=[StallWatch(dirpath=sys.argv[1])], plugins=scaled, **quiet)
    trainer.fit(model, rows, ckpt_path="old.ckpt")
    print(trainer.optimizers[0].param_groups[0]["fused"], trainer.global_step)
"""


def test_a_lightning_job_is_told_that_a_resume_has_undone_its_setting_and_keeps_it_with_the_edit():
    python(LIGHTNING.replace(", fused=True", ""), "save")
    assert python(LIGHTNING, "undone").split() == ["None", "60"]

    found = offer(analyze("undone").to_dict(), "fused_optimizer")

    assert "loading a checkpoint has undone that" in found["message"]
    assert python(pasted(LIGHTNING, found["sites"][0]), "kept", "with a scaler").split() == ["True", "60"]


# Settings for a GPU


def recorded(name, source, trainer=None, **settings):
    """A run from an H100, as if its script and its facts had been these."""
    (path,) = Path(shutil.copytree(DATA / "runs" / name, "run", dirs_exist_ok=True)).glob("records/*.journal")
    old = read_journal(path)
    added = Journal(Path("added.journal"), old.header)
    added.add(replace(old.loops[0], framework="lightning", trainer=trainer))
    added.add(replace(old.latest(Settings, "train"), **{"optimizers": (OptimizerFacts("AdamW"),)} | settings))
    emptied = {file: "" for each in old.entries(SettingSources) for file in each.files}
    added.add(SettingSources(emptied | {"train.py": f"import torch\nTrainer()\n{source}"}, complete=True))
    path.write_bytes(path.read_bytes() + Path("added.journal").read_bytes().partition(b"\n")[2])
    Path("added.journal").unlink()
    return analyze("run").to_dict()


def form_of(report, subject):
    found = offer(report, subject)
    return found and ("replacement" if any(site["replacement"] for site in found["sites"]) else "example")


@pytest.mark.parametrize(
    ("source", "facts", "tf32", "mixed_precision"),
    [
        ("", {}, "replacement", "replacement"),
        ("", {"optimizers": None}, "example", "example"),
        ("", {"full_precision": "NVIDIA_TF32_OVERRIDE=0"}, None, "example"),
        ("", {"trainer": TrainerFacts(tf32=False)}, None, "example"),
        ("def test():\n    torch.set_float32_matmul_precision('highest')", {}, None, "example"),
        ("torch.backends.cudnn.conv.fp32_precision = 'tf32'", {}, "example", "replacement"),
        ("def validation_step(self, x):\n    return self(x).cpu().numpy()", {}, "replacement", "example"),
        ("torch.set_float32_matmul_precision('highest' if exact else 'high')", {}, None, "example"),
        ("options = {'allow_tf32': False}", {}, None, "example"),
        ("score = nn.BCELoss()", {}, "replacement", "example"),
        ("def step(self, x):\n    return self.binary_cross_entropy(x)", {}, "replacement", "replacement"),
        (
            "",
            {"trainer": TrainerFacts(clips=True), "optimizers": (OptimizerFacts("AdamW", None, True),)},
            "replacement",
            None,
        ),
    ],
)
def test_lower_precision_is_a_replacement_an_example_or_not_offered(source, facts, tf32, mixed_precision):
    report = recorded("bert", source, **facts)

    assert (form_of(report, "tf32"), form_of(report, "mixed_precision")) == (tf32, mixed_precision)


@pytest.mark.parametrize(
    ("setting", "asks"),
    [
        ("pass", False),
        ("torch.backends.cudnn.allow_tf32 = False", True),
        ("torch.backends.fp32_precision = 'ieee'", True),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", True),
        ("torch.set_float32_matmul_precision('highest')", True),
    ],
)
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older torch doesn't show the choice")
def test_a_choice_of_full_precision_is_recorded(setting, asks):
    loop = "with Watcher(wait=1, dirpath='out') as watch:\n    for _ in watch.steps(range(9)):\n        torch.ones(1)"
    python(f"import torch\nfrom lit_stallwatch import Watcher\n{setting}\n{loop}")

    (path,) = Path("out").rglob("*.journal")

    assert bool(read_journal(path).latest(Settings, "train").full_precision) == asks


LOSSES = {
    "with logits": (lambda out: nn.functional.binary_cross_entropy_with_logits(out, torch.ones_like(out)), None),
    "BCELoss": (lambda out: nn.BCELoss()(out.sigmoid(), torch.ones_like(out)), Risk.RULED_OUT),
    "a Fourier transform": (lambda out: torch.fft.rfft(out).abs().sum(), Risk.UNKNOWN),
    "a decomposition": (lambda out: torch.linalg.svdvals(out).sum(), Risk.UNKNOWN),
    "one of the data alone": (lambda out: out.norm() + torch.fft.rfft(torch.ones(4)).abs().sum(), None),
}


@pytest.mark.parametrize("name", LOSSES)
def test_operators_that_fail_in_half_precision_are_seen_in_the_trace(jobs, name):
    model, (loss_of, risk) = nn.Linear(4, 4), LOSSES[name]

    watched(updates(torch.optim.SGD(model.parameters()), lambda: loss_of(model(torch.eye(4)))))

    assert worst("mixed_precision", jobs[-1]) == risk


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
def test_those_operators_are_the_ones_that_autocast_breaks(name):
    loss_of, risk = LOSSES[name]

    with torch.autocast("cuda", torch.bfloat16):
        outputs = nn.Linear(6, 6).cuda()(torch.eye(6).cuda())
        with pytest.raises(RuntimeError) if risk is not None else nullcontext():
            assert loss_of(outputs).isfinite()


@pytest.mark.parametrize(
    ("body", "raises"),
    [
        ("self(x).cpu().numpy()", True),
        ("out = self.net(x); np.asarray(out[0] * 2)", True),
        ("self.kept = []; self.kept.append(self.net(x)); torch.cat(self.kept).numpy()", True),
        ("score(self(x))\n\ndef score(values):\n    return values.numpy()", True),
        ("self(x).float().cpu().numpy()", False),
        ("best = self(x).argmax(1); best.numpy()", False),
        ("self(x); y.numpy(); np.array([1, 2])", False),
    ],
)
def test_an_output_that_goes_to_numpy_is_found_where_bfloat16_would_raise(body, raises):
    source = "import numpy as np, torch\ndef validation_step(self, batch, batch_idx):\n    x, y = batch\n    " + body
    exec(source, names := {})
    module = type("Module", (Net,), {"validation_step": names["validation_step"], "forward": lambda it, x: it.net(x)})

    found = first_output_to_numpy(Sources({"train.py": source}))

    validate = trainer(precision="bf16-mixed").validate
    assert bool(found) == raises
    with pytest.raises(TypeError, match="BFloat16") if raises else nullcontext():
        validate(module(), loader(1))


@pytest.mark.parametrize(
    ("saved", "raises"), [("weights", True), ("{k: v.contiguous() for k, v in weights.items()}", False)]
)
def test_channels_last_says_what_safetensors_needs(saved, raises):
    pytest.importorskip("safetensors")
    source = f"from safetensors.torch import save_file\nsave_file({saved}, 'model.safetensors')"
    names = {"weights": nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).state_dict()}

    report = recorded("resnet50", source)

    assert "save_file raises" in offer(report, "channels_last")["fix"]
    assert ("channels_last" in report["loops"]["train"]["unsafe_settings"]) == raises
    with pytest.raises(ValueError, match="contiguous") if raises else nullcontext():
        exec(source, names)


@pytest.mark.parametrize(("resumes", "fused"), [(True, True), (True, None), (False, True)])
def test_channels_last_warns_of_a_fused_optimizers_older_state(resumes, fused):
    facts = {
        "trainer": TrainerFacts(may_resume=resumes),
        "optimizers": (OptimizerFacts("AdamW", None, fused, bool(fused)),),
    }

    report = recorded("resnet50", "", **facts)

    assert ("older checkpoint" in offer(report, "channels_last")["fix"]) == resumes
    assert ("channels_last" in report["loops"]["train"]["unsafe_settings"]) == bool(resumes and fused)


@pytest.mark.parametrize(("name", "accumulates"), [("accumulated_item", True), ("launch_bound", False)])
def test_cuda_graphs_are_not_advised_where_the_trace_shows_accumulation(name, accumulates):
    report = analyze(DATA / "runs" / name).to_dict()

    assert offer(report, "compile") and ("reduce-overhead" in str(report["findings"])) != accumulates
    assert ("cuda_graphs" in report["loops"]["train"]["unsafe_settings"]) == accumulates


@pytest.mark.parametrize("every", [1, 2])
def test_accumulation_is_seen_in_a_plain_loop(jobs, every):
    model = nn.Linear(4, 4)

    watched(updates(torch.optim.SGD(model.parameters()), lambda: model(torch.ones(4)).sum(), every), steps=16)

    assert worst("cuda_graphs", jobs[-1]) == (Risk.RULED_OUT if every > 1 else None)


@pytest.mark.parametrize(
    ("switch", "facts", "source", "risk"),
    [
        ("cuda_graphs", {}, "", None),
        ("cuda_graphs", {"accumulates": True}, "", Risk.RULED_OUT),
        ("cuda_graphs", {"keeps_outputs": True}, "", Risk.RULED_OUT),
        ("cuda_graphs", {}, "kept.append(model(batch).logits)", Risk.NEEDS_A_CHANGE),
        ("compile", {}, "torch.backends.fp32_precision = 'ieee'", Risk.NEEDS_A_CHANGE),
        ("compile", {"tf32": False}, "torch.backends.fp32_precision = 'ieee'", None),
    ],
)
def test_what_keeps_the_hugging_face_trainer_from_compiling(switch, facts, source, risk):
    setup = setup_of(source, "transformers", trainer=facts, settings=settings_with(), on_gpu=True)

    assert worst(switch, setup, source) == risk


@pytest.mark.gpu
def test_cuda_graphs_spoil_accumulated_gradients():
    """The reason why they are not advised there."""

    def accumulated(mode):
        torch.manual_seed(0)
        model = nn.Linear(8, 8).cuda()
        call = torch.compile(model, mode=mode) if mode else model
        for _ in range(3):
            model.zero_grad()
            for batch in torch.randn(2, 4, 8).cuda():
                call(batch).square().sum().backward()
        return model.weight.grad.clone()

    try:
        assert not torch.allclose(accumulated("reduce-overhead"), accumulated(None), atol=1e-2)
    except RuntimeError as error:
        assert "overwritten" in str(error)


@pytest.mark.parametrize(("name", "with_graphs"), [("accumulated_item", False), ("launch_bound", True)])
def test_tune_tries_no_setting_that_is_unsafe(name, with_graphs):
    project, results = (
        project_of('TrainingArguments("out")', framework="transformers"),
        analyse_paths([DATA / "runs" / name]),
    )
    findings = [replace(each, advised={"cuda_graphs": True}) for each in results.findings if each.subject == "compile"]

    found = offered(Measured(replace(results, findings=findings), record_of(project), 10))

    assert [bool(each.finding.advised) for each in found if each.compiles] == [True] * with_graphs + [False]


# Lines that other files share

SYNCING = """\
import torch, tools
from lit_stallwatch import Watcher

device, meter = torch.device("cpu"), tools.Meter()
model = torch.nn.Linear(4, 4).to(device)
with Watcher(active=0, simulate_gpu=True, dirpath="out") as watch:
    for batch in watch.steps(torch.ones(40, 4)):
        meter.add(model(tools.move(batch, device)).sum())
if not watch:
    import later
"""
TOOLS = """\
def move(x, place):
    return x.to(place)

class Meter:
    def __init__(self):
        self.total = 0.0

    def add(self, loss):
        self.total += loss.item()
"""


@pytest.mark.parametrize(
    ("later", "edits"),
    [
        ("import tools\nprint(tools.move(rows, device))", 2),
        ("import tools\nprint(tools.move(rows, rows.device).numpy(), json.dumps(meter.total))", 0),
    ],
)
def test_a_sync_in_a_helper_is_edited_only_if_that_suits_the_other_files(later, edits):
    python(SYNCING, tools=TOOLS, later=later)

    sites = [site for each in analyze("out").to_dict()["findings"] for site in each["sites"] if site["per_step"]]

    assert (len(sites), sum(bool(site["replacement"]) for site in sites)) == (2, edits)
