"""The lines of settings and their edits. Each edit and example is run."""

import os
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from projects import setup_of, sites_of
from torch import nn

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._model.settings import Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def settings_put_back():
    precision = torch.get_float32_matmul_precision()
    with mock.patch.dict(os.environ):
        yield
    torch.set_float32_matmul_precision(precision)


def sites(name, source, ran=(), **facts):
    settings = Settings("train", False, False, False, False, 1, 1, None, True, optimizers=())
    return sites_of(name, setup_of(source, ran={"train.py": set(ran)}, settings=settings, **facts))


def example_of(name, framework=None, source="", **facts):
    return fix_named(name).advice_for(setup_of(source, framework, **facts)).example


def run_edited(subject, source, **facts):
    for site in sites(subject, source, **facts):
        source = source.replace(site.text, site.replacement)
    exec(source, names := {"Trainer": pl.Trainer, "weights": [nn.Parameter(torch.ones(2))], "os": os})
    return names


@pytest.mark.parametrize(
    ("subject", "source", "holds"),
    [
        ("anomaly_mode", "torch.autograd.set_detect_anomaly(True)", lambda _: not torch.is_anomaly_enabled()),
        ("anomaly_mode", "it = Trainer(detect_anomaly=True)", lambda names: not names["it"]._detect_anomaly),
        (
            "launch_blocking",
            "os.environ['CUDA_LAUNCH_BLOCKING'] = '1'",
            lambda _: os.environ["CUDA_LAUNCH_BLOCKING"] == "0",
        ),
        ("cudnn_benchmark", "torch.backends.cudnn.benchmark = True", lambda _: not torch.backends.cudnn.benchmark),
        (
            "deterministic",
            "torch.use_deterministic_algorithms(True)\ntorch.backends.cudnn.deterministic = True",
            lambda _: not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic),
        ),
        ("tf32", "pass", lambda _: torch.get_float32_matmul_precision() == "high"),
        ("mixed_precision", "it = Trainer()", lambda names: names["it"].precision == "bf16-mixed"),
        (
            "mixed_precision",
            "it = Trainer(\n    max_epochs=2,\n    precision=32,\n)",
            lambda names: names["it"].precision == "bf16-mixed",
        ),
        ("fused_optimizer", "it = torch.optim.AdamW(weights, lr=0.1)", lambda names: names["it"].defaults["fused"]),
        (
            "fused_optimizer",
            "from torch.optim import AdamW\nit = AdamW(weights)",
            lambda names: names["it"].defaults["fused"],
        ),
        (
            "attention",
            "it = dict(attn_implementation='eager')",
            lambda names: names["it"] == {"attn_implementation": "sdpa"},
        ),
    ],
)
def test_an_edit_makes_the_setting(subject, source, holds):
    assert holds(run_edited(subject, f"import torch\n{source}\n", framework="lightning"))


@pytest.mark.parametrize(
    ("subject", "keyword"),
    [
        ("tf32", "tf32=True"),
        ("mixed_precision", "bf16=True"),
        ("compile", "torch_compile=True"),
        ("cuda_graphs", 'torch_compile_mode="reduce-overhead"'),
        ("fused_optimizer", 'optim="adamw_torch_fused"'),
    ],
)
def test_the_hugging_face_trainer_gets_its_own_argument(subject, keyword):
    arguments = pytest.importorskip("transformers").TrainingArguments

    (site,) = sites(subject, "import torch\narguments = TrainingArguments('out')\n", framework="transformers")

    assert site.replacement == f"arguments = TrainingArguments('out', {keyword})"
    assert keyword.partition("=")[0] in arguments.__dataclass_fields__
    assert example_of(subject, "transformers") == f"TrainingArguments(output_dir, {keyword})"


def test_a_gpu_with_no_bfloat16_is_given_float16():
    assert (
        "16-mixed"
        in (edit := sites("mixed_precision", "Trainer()", framework="lightning", has_bfloat16=False)[0].replacement)
        and "bf16" not in edit
    )


@pytest.mark.parametrize(
    ("subject", "source"),
    [
        ("mixed_precision", "Trainer(precision=config.precision)"),
        ("mixed_precision", "Trainer(**config)"),
        ("mixed_precision", "Trainer(plugins=[precision])"),
        ("mixed_precision", "Trainer(max_epochs=1)\nTrainer(max_epochs=2)"),
        ("fused_optimizer", "torch.optim.AdamW(weights, foreach=True)"),
        ("fused_optimizer", "from transformers import AdamW\nAdamW(weights)"),
        ("fused_optimizer", "torch.optim.AdamW(weights, fused=False)"),
        ("fused_optimizer", "train(torch.optim.AdamW(weights), resume=True)"),
        ("tf32", "torch.set_float32_matmul_precision('highest')"),
        ("tf32", "torch.set_float32_matmul_precision(config.precision)"),
        ("anomaly_mode", "torch.autograd.set_detect_anomaly(arguments.debug)"),
        ("anomaly_mode", "with torch.autograd.detect_anomaly(True):\n    pass"),
        ("launch_blocking", "CUDA_LAUNCH_BLOCKING = 1"),
        ("anomaly_mode", "with torch.autograd.detect_anomaly():\n    pass"),
    ],
)
def test_where_an_edit_may_be_wrong_the_line_is_only_shown(subject, source):
    found = sites(subject, f"import torch\n{source}\n", framework="lightning")

    assert all(site.line > 1 and site.replacement is None for site in found)


def test_of_several_trainers_the_one_that_ran_is_edited():
    source = "def first():\n    Trainer().fit(a)\n\ndef second():\n    trainer = Trainer()\n    trainer.fit(b)\n"

    (site,) = sites("mixed_precision", source, ran=[6], framework="lightning")

    assert (site.line, site.replacement) == (5, 'trainer = Trainer(precision="bf16-mixed")')


def trained_with(example):
    """The outputs of a small network after an example has been run on it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2)).to(DEVICE)
    inputs, targets = torch.randn(5, 3, 4, 4, device=DEVICE), torch.zeros(5, 2, device=DEVICE)
    names = {"torch": torch, "model": model, "inputs": inputs, "targets": targets, "loss_of": nn.functional.mse_loss}
    exec(example.replace('"cuda"', repr(DEVICE)), names | {"optimizer": torch.optim.SGD(model.parameters(), 0.01)})
    return model(inputs)


@pytest.mark.parametrize("subject", ["grad_in_eval", "tf32", "channels_last", "fused_optimizer"])
def test_an_example_leaves_the_results_as_they_were(subject):
    assert torch.allclose(trained_with(example_of(subject)), trained_with(""), atol=1e-2)


@pytest.mark.parametrize("name", ["compile", "cuda_graphs"])
def test_compiling_leaves_the_results_as_they_were(name):
    assert torch.allclose(trained_with(example_of(name)), trained_with(""), atol=1e-2)


@pytest.mark.parametrize("bfloat16", [True, False])
def test_a_step_in_mixed_precision_is_like_one_in_float32(bfloat16):
    plain = trained_with("loss_of(model(inputs), targets).backward()\noptimizer.step()")

    mixed = trained_with(
        example_of("mixed_precision", has_bfloat16=bfloat16).replace('GradScaler("cuda")', 'GradScaler("cuda", 1024.0)')
    )

    assert torch.allclose(mixed, plain, atol=1e-3) and not torch.allclose(mixed, trained_with(""), atol=1e-3)
    assert eval(
        example_of("mixed_precision", "lightning", has_bfloat16=bfloat16), {"Trainer": pl.Trainer}
    ).precision.endswith("16-mixed")


def test_fused_attention_gives_what_the_written_out_one_does():
    query, key, value = torch.randn(3, 2, 4, 5, 8)
    names = {"torch": torch, "query": query, "key": key, "value": value, "mask": (mask := torch.randn(5, 5))}

    exec(example_of("attention"), names)

    assert torch.allclose(names["mixed"], (query @ key.mT / 8**0.5 + mask).softmax(-1) @ value, atol=1e-5)


def test_the_hugging_face_trainers_compile_mode_turns_compiling_on():
    arguments = pytest.importorskip("transformers").TrainingArguments

    assert eval(
        example_of("cuda_graphs", "transformers"), {"TrainingArguments": arguments, "output_dir": "out"}
    ).torch_compile


def test_the_line_for_tf32_goes_after_the_imports():
    (site,) = sites("tf32", "import torch\nfrom torch import nn  # layers\n\nmodel = nn.Identity()\n")

    assert site.replacement == 'from torch import nn  # layers\n\ntorch.set_float32_matmul_precision("high")'


@pytest.mark.parametrize(
    ("source", "optimizer", "example"),
    [("", "AdamW", "TrainingArguments("), ("AdamW(weights)", "AdamW", "optimizer ="), ("", "SGD", "optimizer =")],
)
def test_the_example_for_a_fused_optimizer_is_for_whoever_makes_it(source, optimizer, example):
    assert example_of("fused_optimizer", "transformers", source, optimizer=optimizer).startswith(example)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("def main():\n    torch.set_float32_matmul_precision(chosen)\n    train()", [3]),
        ("def main():\n    pass\n    train()\ndef other():\n    torch.set_float32_matmul_precision(chosen)", []),
        ("if fast:\n    torch.backends.cuda.matmul.allow_tf32 = True\ntrain()", []),
    ],
)
def test_the_line_for_tf32_is_one_that_ran(source, shown):
    assert [site.line for site in sites("tf32", f"import torch\n{source}\n", ran={4})] == shown


def test_tf32_is_not_switched_on_in_a_file_that_may_never_be_imported():
    setup = setup_of("from torch import nn\ntrain()\n", ran={"train.py": {2}})
    setup.sources.files["plots.py"] = "import torch\n"

    assert sites_of("tf32", setup) == []
