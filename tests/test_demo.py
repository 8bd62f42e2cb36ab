import json
from pathlib import Path

import pytest
from jobs import ROOT, python, sites


@pytest.mark.observes
def test_the_demo_finds_its_planted_sync():
    done = python("-m", "lit_stallwatch", "demo")

    assert done.returncode == 0, done.stderr
    report = json.loads(Path("stallwatch-demo/version_0/stallwatch/report.json").read_text())
    assert [site["text"] for site in sites(report)] == ['self.losses.append(outputs["loss"].item())']


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples" / "questions").glob("*.py")))
def test_the_examples_of_questions_run(name):
    done = python(ROOT / "examples" / "questions" / name)

    assert done.returncode == 0, done.stderr
    assert ("trace: " in done.stdout) == (name != "profiling.py")
