"""A fused optimizer and a Trainer's settings, whatever makes them. Each script is run before and after its edit."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from projects import advising, write

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._model.script_layout import Flag, Layout
from lit_stallwatch._script.trial import makers
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._torch.patches import Patches

START = "import torch\ntorch.manual_seed(0)\nnet, NAME = torch.nn.Linear(4, 1), 'AdamW'\n"
FACTORIES = {
    "by name": "found = getattr(torch.optim, NAME)(net.parameters(), **{'foreach': True})",
    "with a later group": """
def build(model, name):
    made = getattr(torch.optim, name)([model.weight])
    made.add_param_group({"params": [model.bias]})
    return model, made
net, found = build(net, NAME)
""",
    "in a function that has another caller": """
def train(name):
    made = getattr(torch.optim, name)(net.parameters(), lr=0.1 if name else 1)
    return [made]
lambda: train("RMSprop")
found = train(NAME)[0]
""",
    "of an object": """
class Solver:
\tdef __init__(self):
\t\tself.updater = self.make()
\tdef make(self):
\t\treturn vars(torch.optim)[NAME](net.parameters())
found = Solver().updater
""",
    "for Lightning": """
def configure_optimizers():
    return getattr(torch.optim, NAME)(
        net.parameters()
    )  # a comment
(found,) = [hook() for hook in [configure_optimizers]]
""",
}


def run(source):
    exec(compile(source, path(), "exec"), names := {"__name__": "train"})
    return names


def path():
    return str(Path("train.py").resolve())


def seen_in_a_run(source, monkeypatch):
    Path("train.py").write_text(source)
    with Patches() as patches:
        monkeypatch.setattr("lit_stallwatch._torch.patches.lasting", patches)
        monkeypatch.setattr("lit_stallwatch._torch.patches.when_imported", at_once)
        (seen := makers._Makers()).start()
        return seen, run(source)


def at_once(module, change):
    if module in sys.modules:
        change(sys.modules[module])


def fused(source, monkeypatch, *, may_resume=False):
    seen, names = seen_in_a_run(source, monkeypatch)
    project = Project(Variant(), Layout([path()], optimizers=[seen.describe(names["found"])]), [], None)
    (finding := advising("AdamW")).advised["may_resume"] = may_resume
    change = fix_named("fused_optimizer").write(project, finding)
    return change and change.applied_to(Variant()).text(path())


def trained(names, state=None):
    if state:
        names["found"].load_state_dict(state)
    for _ in range(3):
        names["net"](torch.ones(4)).sum().backward()
        names["found"].step()
    return names["net"].weight, {group.get("fused") for group in names["found"].param_groups}


@pytest.mark.parametrize("factory", FACTORIES)
@pytest.mark.parametrize("resumes", [False, True])
def test_what_a_factory_makes_is_fused_and_trains_the_same(factory, resumes, monkeypatch):
    source = START + FACTORIES[factory]
    text = fused(source, monkeypatch, may_resume=resumes)

    results = []
    for each in (source, text):
        trained(earlier := run(source))
        results.append(trained(run(each), earlier["found"].state_dict() if resumes else None))

    (before, _), (after, are_fused) = results
    assert torch.allclose(before, after) and are_fused == {True}, text
    assert trained(run(text.replace("'AdamW'", "'SGD'")))[1] == {None}


CLIPPED = """
import lightning
class Clipped(lightning.LightningModule):
    def training_step(self, batch):
        return net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.AdamW(net.parameters())
quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
trainer = lightning.Trainer(accelerator="cpu", max_steps=2, precision="bf16-mixed", gradient_clip_val=0.1, **quiet)
trainer.fit(Clipped(), torch.utils.data.DataLoader(torch.ones(2, 4)))
(found,) = trainer.optimizers
"""


def test_lightning_clips_under_mixed_precision_for_an_optimizer_that_is_fused_afterwards(monkeypatch):
    after = run(fused(START + CLIPPED, monkeypatch))

    assert after["found"].param_groups[0]["fused"]
    assert torch.allclose(after["net"].weight, run(START + CLIPPED)["net"].weight)


@pytest.mark.parametrize(
    "making",
    [
        "wrapper = SimpleNamespace(inner=torch.optim.AdamW(net.parameters()))\nfound = wrapper.inner",
        "def train(model):\n    made = torch.optim.AdamW(model.parameters())\n    return [made]\n"
        "found = train(net)[0]\nlambda: train(other)",
    ],
    ids=["wrapped", "another model's too"],
)
def test_no_line_is_added_that_would_miss_it_or_reach_another(making, monkeypatch):
    assert fused(f"{START}from types import SimpleNamespace\n{making}", monkeypatch) is None


@pytest.mark.parametrize(
    ("framework", "making", "setting", "value"),
    [
        (
            "transformers",
            "class Config(transformers.TrainingArguments): pass\nmade = Config('out', use_cpu=True)",
            "bf16",
            True,
        ),
        (
            "lightning",
            "class Own(lightning.Trainer): pass\nmade = Own(accelerator='cpu')\nlambda: lightning.Trainer()",
            "precision",
            "bf16-mixed",
        ),
    ],
)
def test_a_subclass_gets_a_trainers_setting_whatever_it_is_called(framework, making, setting, value, monkeypatch):
    library = pytest.importorskip(framework)
    getattr(library, "TrainingArguments", None)  # it is imported on first use
    seen, _ = seen_in_a_run(f"import {framework}\n{making}", monkeypatch)
    project = Project(Variant(), Layout([path()], trainers=seen.trainers[framework]), [], framework)

    text = write(project, "mixed_precision").applied_to(Variant()).text(path())

    assert getattr(run(text)["made"], setting) == value and text.count(setting) == 1


@pytest.mark.parametrize(("may_resume", "words"), [(False, ("--optim=adamw_torch_fused",)), (True, None)])
def test_the_hugging_face_trainers_own_optimizer_is_fused_by_its_flag(may_resume, words):
    layout = Layout(argv=["train.py"], flags={"optim": Flag(["--optim"], True)})
    finding = SimpleNamespace(advised={"AdamW": True, "may_resume": may_resume})

    change = fix_named("fused_optimizer").write(Project(Variant(), layout, ["train.py"], "transformers"), finding)

    assert (change and change.arguments) == words
