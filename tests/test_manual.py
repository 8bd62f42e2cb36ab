"""The README and the manual: their links lead somewhere, their examples run, and they name all that is public."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from jobs import QUIET, ROOT, Net, loader
from lightning.pytorch import Trainer

import lit_stallwatch
from lit_stallwatch import Watcher, _cli, analyze
from lit_stallwatch._findings import RULES

PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}
MANUAL = "".join(path.read_text() for path in PAGES.values())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def train_step(model, batch):
    loss = model.loss(batch)
    loss.backward()
    return loss


def run_example(code):
    """Gives the example the names that a reader's script would have, and returns its names afterwards."""
    names = {
        "Trainer": lambda **options: Trainer(accelerator="cpu", logger=False, **QUIET, **options),
        "model": Net(),
        "loader": loader(5),
        "batch": next(iter(loader())),
        "train_step": train_step,
    }
    Path("example.py").write_text(code)
    return runpy.run_path("example.py", names)


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_its_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "line",
    [line for page in PAGES for code in blocks(page, "sh") for line in re.findall(r"^stallwatch .*", code, re.M)],
)
def test_each_command_has_flags_that_exist(line):
    argv = shlex.split(line, comments=True)[1:]

    assert _cli._parser(argv).parse_args(argv).command == argv[0]


def test_all_that_is_public_is_named():
    kinds = [name for rule in RULES for name in (*rule.kinds, *rule.subjects)]
    public = [*lit_stallwatch._HOMES, *inspect.signature(Watcher).parameters, *_cli.COMMANDS, *kinds]

    assert [name for name in public if not re.search(rf"[`\[ ]{name}[`(\n]", MANUAL)] == []


def test_the_callback_in_the_readme():
    (code,) = blocks("README.md", "python")

    assert run_example(code)["trainer"].callbacks[0].report().to_dict()["findings"] == []


def test_watching_a_trainer_and_a_loop(capsys):
    with_trainer, plain_loop = blocks("watch-a-run.md", "python")

    run_example(with_trainer)
    run_example(plain_loop)

    assert "train: 5 steps" in capsys.readouterr().out
    assert analyze("runs/a").to_dict()["loops"]["train"]["breakdown_ms"]["logging"] > 0


@pytest.mark.no_gpu
def test_finding_syncs():
    (code,) = blocks("find-the-cause.md", "python")

    assert [(site.line, site.op) for site in run_example(code)["found"].sites] == [(4, "aten::item")]


def test_graphs_and_then_bfloat16():
    code = "".join(blocks("get-a-patch.md", "python"))

    assert isinstance(run_example(code)["model"], Net)


@pytest.mark.no_gpu
def test_the_tests_for_syncs_pass(pytester):
    (code,) = blocks("prove-a-change.md", "python")
    fixtures = """
from jobs import Net, loader
from test_manual import train_step

@pytest.fixture
def model():
    return Net()

@pytest.fixture
def batch():
    return next(iter(loader()))
"""
    pytester.makepyfile(code + fixtures)

    pytester.runpytest_inprocess().assert_outcomes(passed=2)
