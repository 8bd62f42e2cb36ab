import json
from pathlib import Path

import pytest
from jobs import ROOT, finding, python, sites


@pytest.mark.observes
def test_the_demo_finds_its_planted_stalls():
    # On a busy machine, threads that wait for each other would dwarf the stalls.
    done = python("-m", "lit_stallwatch", "demo", env={"OMP_NUM_THREADS": "1"})

    assert done.returncode == 0, done.stderr
    report = json.loads(Path("stallwatch-demo/version_0/stallwatch/report.json").read_text())
    assert finding(report, "data_wait")["sites"][0]["text"].startswith("time.sleep(_DECODE_S)")
    assert 'self.losses.append(outputs["loss"].item())' in [site["text"] for site in sites(report)]
    assert {"fused_optimizer", "tf32"} & {each["subject"] for each in report["findings"]}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples" / "questions").glob("*.py")))
def test_the_examples_of_questions_run(name):
    done = python(ROOT / "examples" / "questions" / name)

    assert done.returncode == 0, done.stderr
    assert ("trace: " in done.stdout) == (name != "recording.py")
