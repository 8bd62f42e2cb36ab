"""Edits of a script's models, wherever it keeps them. Each script is run to find them, and again with the edit."""

import copy
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from projects import project_of, write

from lit_stallwatch import in_bfloat16
from lit_stallwatch._fixes.settings.compile import Compile
from lit_stallwatch._model.script_layout import Flag, Layout
from lit_stallwatch._script.trial.forward_calls import call_in_place_of_forward
from lit_stallwatch._script.trial.models import Models
from lit_stallwatch._script.trial.record import TrialRecord
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._tune.candidates import Diagnosed

START = """\
from torch import nn
from made import Net, images
"""
SHAPES = {
    "of a class whose `to` expects a device": """
class Task(Net):
    def to(self, device):
        return super().to(device)
task = Task().to("cpu")
for epoch in range(2):
    task(images).sum().backward()
""",
    "made in a branch, and loaded again after": """
if images is None:
    model = None
else:
    model = Net()
for epoch in range(2):  # a comment
    model(images).sum().backward()
model = None
""",
    "a global in a function": """
def train():
    for batch in [images]:
        net(batch).sum().backward()
net = nn.DataParallel(Net())
try:
    # Epochs
    for epoch in range(2):
        train()
except KeyboardInterrupt:
    pass
""",
    "two models of an object": """
class Solver:
    def __init__(self):
        self.nets = {"maker": Net(), "critic": Net()}
    def step(self):
        made = self.nets["maker"](images)
        loss = self.nets["critic"](made).sum()
        loss.backward()
    def train(self):
        for _ in range(2):
            self.step()
Solver().train()
""",
    "one for each fold": """
for fold in range(2):
    model = Net()
    for epoch in range(2):
        model(images).sum().backward()
""",
    "a worker that may be spawned": """
def work(rank, size):
    model = [Net() for _ in range(size)][0]
    for epoch in range(2):
        model(images).sum().backward()
lambda: spawn(work, args=(1,))
work(0, 1)
""",
    "in a dict, of a class that can also load it": """
from collections import OrderedDict
class Solver:
    def __init__(self):
        self.nets = OrderedDict(critic=Net())
        self.net = Net()
    def load(self):
        self.net = None
    def train(self):
        for _ in range(2):
            self.nets["critic"](self.net(images)).sum().backward()
    def run(self):
        self.train()
Solver().run()
""",
    "a global that the loop's function doesn't name": """
def step():
    net(images).sum().backward()
def train():
    for _ in range(2):
        step()
net = Net()
train()
""",
    "a parameter": """
def train(model):
\tfor epoch in range(2):
\t\tloss = model(images).sum()
\t\tloss.backward()
train(Net())
""",
}


class Net(torch.nn.Conv2d):
    calls = []

    def __init__(self):
        super().__init__(3, 3, 3)

    def forward(self, images):
        is_graphed = type(self._compiled_call_impl).__name__ == "_Replayer"
        has_channels_last = not self.weight.is_contiguous()
        Net.calls.append((is_graphed, has_channels_last, torch.is_autocast_enabled("cpu")))
        return super().forward(images)


def run(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "made", SimpleNamespace(Net=Net, images=torch.ones(1, 3, 8, 8)))
    monkeypatch.setitem(sys.modules, "train", script := SimpleNamespace(__file__=path()))
    Net.calls.clear()
    exec(compile(source.replace('"cuda"', '"cpu"'), path(), "exec"), names := vars(script) | {"__name__": "train"})
    return names


def path():
    return str(Path("train.py").resolve())


def project_after_a_run(source, monkeypatch):
    Path("train.py").write_text(source)
    models = Models(SimpleNamespace(is_users=lambda _, file: file == path()))
    models.watch()
    try:
        run(source, monkeypatch)
    finally:
        models.stop()
    layout = Layout([path()], models=[model for _, model in models.largest_first()])
    return Project(Variant(), layout, [], None)


def edited(change):
    return change.applied_to(Variant()).text(path())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["graphed", "channels_last", "mixed_precision"])
def test_each_call_of_each_model_gets_the_fix(shape, name, monkeypatch):
    source = START + SHAPES[shape]

    run(text := edited(write(project_after_a_run(source, monkeypatch), name)), monkeypatch)

    if not (name == "graphed" and "DataParallel" in source):  # whose one layer gains nothing from a graph
        assert set(Net.calls) == {(name == "graphed", name == "channels_last", name == "mixed_precision")}, text
    assert ("lit_stallwatch" in text) == (name == "graphed") and "# Epochs\n    lit" not in text


def test_a_model_that_only_a_hugging_face_trainer_names_gets_its_line(monkeypatch):
    pytest.importorskip("transformers")
    source = f"""{START}import transformers
trainer = transformers.Trainer(Net(), transformers.TrainingArguments("out", use_cpu=True, report_to="none"))
for epoch in range(2):
    trainer.model(images)
"""

    run(text := edited(write(project_after_a_run(source, monkeypatch), "graphed")), monkeypatch)

    assert set(Net.calls) == {(True, False, False)} and "graphed(trainer.model)" in text


PROBABILITIES = """
import torch
def binary(out):
    return nn.functional.binary_cross_entropy(out.sigmoid(), torch.ones_like(out))
def auxiliary(out):
    return 0.1 * binary(out)
if False:
    from losses import binary as renamed
criterion = nn.BCELoss()
class Scored(Net):
    def forward(self, images, late_loss=None):
        out = super().forward(images)
        return {} if late_loss else out
model = Scored()
for epoch in range(2):
    model(images, {} if epoch > 5 else None).sum().backward()
"""


@pytest.mark.parametrize(
    ("late", "given", "is_edited"),
    [
        ("late_loss(out)", "abs", True),
        ("binary(out)", "abs", False),
        ("criterion(out, out)", "abs", False),
        ("auxiliary(out)", "abs", False),
        ("renamed(out)", "abs", False),
        ("late_loss(out)", "auxiliary", False),
    ],
)
def test_a_loss_that_autocast_refuses_stands_in_the_way_only_inside_a_model(late, given, is_edited, monkeypatch):
    change = write(project_after_a_run(START + PROBABILITIES.format(late, given), monkeypatch), "mixed_precision")

    assert bool(change) == is_edited and (not change or "in_bfloat16(model" in edited(change))


def test_a_module_that_transforms_samples_is_no_model(monkeypatch):
    loop = "for batch in torch.utils.data.DataLoader([0], collate_fn=lambda _: blur(images)):\n    model(images)\n"

    project = project_after_a_run(f"{START}import torch\nmodel, blur = Net(), Net()\n{loop}", monkeypatch)

    assert [name for each in project.layout.models for _, name in each.calls] == ["model"]


def test_a_model_that_a_step_evaluates_before_it_trains_it_is_no_teacher(monkeypatch):
    loop = "for _ in [1]:\n    with torch.no_grad():\n        model.eval()(images)\n    model.train()(images)\n"

    project = project_after_a_run(f"{START}import torch\nmodel = Net()\n{loop}", monkeypatch)

    assert [each.is_only_evaluated for each in project.layout.models] == [False]


LAYERS = """
class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Net(), Net()
    def forward(self, images):
        return self.second(self.first(images))
model = Layers()
for epoch in range(2):
    model.forward(images).sum().backward()
"""


@pytest.mark.parametrize("name", ["graphed", "mixed_precision"])
def test_a_model_whose_forward_is_called_directly_gets_the_fix_as_a_whole(name, monkeypatch):
    text = edited(write(project_after_a_run(START + LAYERS, monkeypatch), name))

    names = run(text, monkeypatch)

    assert "    model(images).sum()" in text and text.count("lit_stallwatch.") == 1
    assert names["model"]._compiled_call_impl and set(Net.calls) == {(False, False, name == "mixed_precision")}


@pytest.mark.parametrize(("later", "is_edited"), [("model", True), ("Ensemble()", False)])
def test_a_direct_call_of_forward_stays_where_it_may_be_another_things(later, is_edited, monkeypatch):
    helper = f"def outputs(net):\n    return net.forward(images)\ndef at_the_end():\n    outputs({later})\n"
    source = START + helper + LAYERS.replace("model.forward(images)", "outputs(model)")

    assert bool(write(project_after_a_run(source, monkeypatch), "graphed")) == is_edited


@pytest.mark.parametrize(
    ("later", "is_dropped"),
    [("self.cache", True), ("model(images).past_key_values", False), ("model(images, cache=self.cache)", False)],
)
def test_a_decoders_cache_is_dropped_unless_the_script_may_use_it(later, is_dropped, monkeypatch):
    decoder = "model = Net()\nmodel.config = type('Config', (), {'use_cache': True})\n"
    source = f"{START}{decoder}for _ in [1]:\n    model(images)\nlambda self: {later}\n"

    assert ("use_cache=False" in edited(write(project_after_a_run(source, monkeypatch), "graphed"))) == is_dropped


def test_a_live_trial_sends_a_direct_call_of_forward_through_the_fix(monkeypatch):
    names = run(START + LAYERS, monkeypatch)
    model, Net.calls[:] = in_bfloat16(names["model"], "cpu"), []

    call_in_place_of_forward(model, Patches())

    assert torch.equal(model.forward(names["images"]), model(names["images"]))
    assert Net.calls == [(False, False, True)] * 4


RESUMING = """
import torch
torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), fused=True)
def resume():
    state = optimizer.state_dict()
    older = torch.linspace(1, 2, 81).view(3, 3, 3, 3)
    state["state"][0] = {"step": torch.tensor(1.0), "exp_avg": older.clone(), "exp_avg_sq": older.square().square()}
    optimizer.load_state_dict(state)
resume()
for epoch in range(4):
    model(images).sum().backward()
    optimizer.step()
    if epoch == 1:
        resume()
"""


def test_channels_last_lets_a_fused_optimizer_resume_from_the_other_layout(monkeypatch):
    change = write(project_after_a_run(START + RESUMING, monkeypatch), "channels_last")

    before, after = (run(text, monkeypatch)["model"].weight for text in (START + RESUMING, edited(change)))

    assert not after.is_contiguous()
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize(("own", "clashes"), [("", True), ("def clip_gradients(model): ...\n", False)])
def test_a_scripts_own_clip_gradients_is_not_lightnings(own, clashes):
    assert project_of(f"{own}helper.clip_gradients(model)").sources.clips_through_lightning == clashes


def test_a_scripts_own_flag_gives_it_channels_last():
    project = project_of("", command=["train.py"], flags={"channels_last": Flag(["--channels-last"], False)})

    assert write(project, "channels_last").applied_to(Variant()).arguments == ("--channels-last",)


@pytest.mark.parametrize("name", ["channels_last", "mixed_precision"])
@pytest.mark.parametrize(
    "function",
    [
        SHAPES["a parameter"].replace("train(Net())", ""),
        "def train(made):\n    model = nn.DataParallel(made)\n    for _ in [1]:\n        model(images)\n",
    ],
)
def test_a_function_that_trains_another_model_too_changes_only_the_one_that_was_tried(function, name, monkeypatch):
    source = f"{START}{function}class Critic(Net): pass\ntrain(Net())\nlater = lambda: train(Critic())\n"

    names = run(edited(write(project_after_a_run(source, monkeypatch), name)), monkeypatch)
    tried, Net.calls[:] = set(Net.calls), []
    names["later"]()

    assert (tried, set(Net.calls)) == ({(False, name == "channels_last", name == "mixed_precision")}, {(False,) * 3})


def test_models_of_torchs_own_class_cant_be_told_apart(monkeypatch):
    source = START + SHAPES["a parameter"].replace("train(Net())", "train(nn.Sequential(Net()))\nlambda: train(other)")
    project = project_after_a_run(source, monkeypatch)

    changes = [write(project, name) for name in ("graphed", "channels_last", "mixed_precision")]

    assert list(map(bool, changes)) == [True, False, False]


SEVERAL_OUTPUTS = """
import torch
class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def forward(self, images):
        return {"maps": [self.net(images)], "count": torch.tensor(1)}, None
model = Detector()
for step in range(2):
    with torch.autocast("cuda", enabled=False):
        out, _ = model(images)
    if step < 9:
        out["maps"][0].sum().backward()
"""


@pytest.mark.parametrize("order", [["mixed_precision"], ["graphed", "mixed_precision"], ["mixed_precision", "graphed"]])
def test_a_model_with_several_outputs_trains_in_bfloat16_and_is_evaluated_and_copied_as_before(order, monkeypatch):
    layout, variant = project_after_a_run(START + SEVERAL_OUTPUTS, monkeypatch).layout, Variant()
    for name in order:
        project = Diagnosed(Variant(), SimpleNamespace(record=TrialRecord("", None, True, None, layout)), [])
        variant = write(project.project(variant), name).applied_to(variant)

    names = run(text := variant.text(path()), monkeypatch)

    model, images, (found,) = names["model"], names["images"], names["out"]["maps"]
    assert (found.dtype, names["out"]["count"].dtype, Net.calls[-1][2]) == (torch.float32, torch.int64, True)
    assert text.index("in_bfloat16") > text.find("graphed")
    exact = copy.deepcopy(model)(images)[0]["maps"][0]
    assert torch.allclose(found, exact, atol=0.05) and not torch.equal(found, exact)
    with torch.no_grad():
        assert torch.equal(model.eval()(images)[0]["maps"][0], exact)
    assert b"stallwatch" not in pickle.dumps(model.net) and list(model.state_dict()) == ["net.weight", "net.bias"]


def test_a_teacher_is_in_bfloat16_though_it_is_only_evaluated(monkeypatch):
    source = SEVERAL_OUTPUTS.replace("model = Detector()", "model, teacher = Detector(), Net().eval()")
    source += "    with torch.no_grad():\n        teacher(images)\n"

    run(edited(write(project_after_a_run(START + source, monkeypatch), "mixed_precision")), monkeypatch)

    assert [is_on for *_, is_on in Net.calls] == [True] * 4


@pytest.mark.parametrize(("later", "is_edited"), [("", True), ("lambda: out.map.numpy()", False)])
def test_an_output_that_would_stay_in_bfloat16_must_not_reach_numpy(later, is_edited, monkeypatch):
    source = f"""{START}
from types import SimpleNamespace
class Own(Net):
    def forward(self, images):
        return SimpleNamespace(map=super().forward(images))
model = Own()
for _ in [1]:
    out = model(images)
{later}
"""

    assert bool(write(project_after_a_run(source, monkeypatch), "mixed_precision")) == is_edited


@pytest.mark.parametrize("name", ["channels_last", "mixed_precision"])
def test_a_part_that_a_library_trains_gets_the_fix_before_the_librarys_call(name, monkeypatch):
    library = {}
    exec("def fit(model, images):\n    for _ in range(2):\n        model[0](images).sum().backward()", library)
    monkeypatch.setitem(sys.modules, "library", SimpleNamespace(**library))
    project = project_after_a_run(
        f"{START}import library\nall = nn.ModuleList([Net()])\nlibrary.fit(all, images)\n", monkeypatch
    )
    project.layout.loop = path(), 5

    run(edited(write(project, name)), monkeypatch)

    assert Net.calls == [(False, name == "channels_last", name == "mixed_precision")] * 2


@pytest.mark.parametrize(
    "compiles", ["model.compile(backend='eager')", "model = torch.compile(model, backend='eager')"]
)
def test_bfloat16_reaches_into_a_compiled_model(compiles):
    torch.compiler.reset()
    exec(compiles, names := {"torch": torch, "model": Net()})

    found = in_bfloat16(names["model"], "cpu")(torch.ones(1, 3, 8, 8))

    assert found.dtype == torch.float32 and torch.equal(found, found.bfloat16().float())


def test_a_model_that_trains_in_bfloat16_is_exported_in_float32():
    model, inputs = torch.nn.Linear(8, 8).eval(), torch.randn(4, 8)
    exact = model(inputs)

    exported = torch.export.export(in_bfloat16(model, "cpu"), (inputs,), strict=False)

    assert torch.equal(exported.module()(inputs), exact) and not torch.equal(model(inputs), exact)


def test_a_loss_that_is_computed_in_the_line_of_backward_gets_float32(monkeypatch):
    loop = "model, mse = Net(), nn.MSELoss()\nfor _ in [1]:\n    out = model(images)\n    mse(out, out).backward()\n"

    names = run(edited(write(project_after_a_run(START + loop, monkeypatch), "mixed_precision")), monkeypatch)

    assert (names["out"].dtype, Net.calls) == (torch.float32, [(False, False, True)])


@pytest.mark.parametrize(
    ("name", "is_on"),
    [
        (
            "deterministic",
            lambda: not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic),
        ),
        ("tf32", lambda: torch.get_float32_matmul_precision() == "high"),
    ],
)
def test_a_switch_is_set_just_before_the_training(name, is_on, monkeypatch):
    project = project_after_a_run(START + SHAPES["a parameter"], monkeypatch)
    torch.use_deterministic_algorithms(True)
    try:
        run(edited(write(project, name)), monkeypatch)
        assert is_on()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("passed_by", "is_edited"),
    [("backends.cuda.matmul.allow_tf32 = True", True), ("backends.cuda.matmul.allow_tf32 = wanted", False)],
)
def test_tf32_is_set_unless_a_line_may_switch_it_off(passed_by, is_edited, monkeypatch):
    project = project_after_a_run(f"{START}if False:\n    {passed_by}\n{SHAPES['a parameter']}", monkeypatch)

    assert bool(write(project, "tf32")) == is_edited


def test_one_of_torchs_own_modules_is_compiled_for_the_training_step_alone_and_keeps_its_keys(monkeypatch):
    source = (
        f"{START}import torch\nnet = nn.Sequential(nn.Conv2d(3, 3, 3))\nfor _ in [1]:\n    net(images)\nnet(images)\n"
    )
    compiling, graphs = type("WithBackend", (Compile,), {"options": "backend=torch.note"})(), []
    monkeypatch.setattr(torch, "note", lambda graph, _: graphs.append(graph) or graph.forward, raising=False)
    project = project_after_a_run(source.removesuffix("net(images)\n"), monkeypatch)
    torch.compiler.reset()

    names = run(edited(compiling.write(project, None)) + "net(images[:, :, 1:])", monkeypatch)

    assert (len(graphs), list(names["net"].state_dict())) == (1, ["0.weight", "0.bias"])
    assert write(project_after_a_run(source + "net = None\n", monkeypatch), "compile") is None


def test_a_wrapper_that_passes_its_attributes_on_can_be_graphed():
    from lightning.fabric import Fabric

    from lit_stallwatch import graphed

    model, rows = Fabric(accelerator="cpu").setup(inner := torch.nn.Linear(2, 2)), torch.ones(2)

    assert torch.equal(graphed(model)(rows), inner.forward(rows))
