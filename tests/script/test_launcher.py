"""A job that a shell script, make or env starts."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from contained import tree, use_kernel
from repositories import commit, write

from lit_stallwatch import analyze
from lit_stallwatch._cli import main
from lit_stallwatch._judge import judge
from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.contain import cut_run, kernel
from lit_stallwatch._source.variant import Variant

TRAIN = """
import sys, time, torch
model = torch.nn.Linear(int(open("../width").read()), 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(int(sys.argv[1])):
    time.sleep(0.002)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
"""
PREPARE = "python -c \"open('width', 'w').write('4')\"\n"
LIMIT_S = 600  # only there to end a run that hangs


@pytest.fixture(autouse=True)
def project(monkeypatch):
    write({"job/train.py": TRAIN, "out/best.pt": "good", "log": "old", "bin/.keep": ""})
    folders = [Path("bin").resolve(), Path(sys.executable).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))


def stallwatch(*arguments):
    command = [sys.executable, "-m", "lit_stallwatch", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, check=False)


def users_files():
    return {name: each for name, each in tree().items() if not name.startswith("stallwatch")}


def steps_reported():
    return analyze("stallwatch").to_dict()["loops"]["train"]["steps"]


def trial(script, steps=5):
    Path("train.sh").write_text(script)
    trials = Trials(["sh", "train.sh"])
    try:
        return trials.run(Variant(), steps, LIMIT_S, diagnoses=False)
    finally:
        trials.discard()


def other_environment(*, has_us):
    venv.create("other", symlinks=True)
    if has_us:
        packages = next(Path("other/lib").glob("*/site-packages"))
        (packages / "ours.pth").write_text("\n".join(sys.path))
        shutil.copy(Path(__file__).parents[2] / "src" / "lit_stallwatch.pth", packages)


def test_a_plain_run_does_all_that_the_command_does_in_another_environment_with_its_own_path():
    other_environment(has_us=True)
    training = "cd job && PYTHONPATH=. ../other/bin/python train.py 30"
    write({"Makefile": f"train:\n\t{PREPARE}\t{training}\n\ttouch after\n\tfalse\n"})

    done = stallwatch("run", "make", "train")

    assert (done.returncode, steps_reported(), Path("after").exists()) == (2, 30, True), done.stderr
    assert "stallwatch verify make train" in done.stderr and "No step" not in done.stderr


@pytest.mark.parametrize(
    ("means", "training"),
    [
        ("overlay,landlock", "python train.py 999999 > ../log 2>&1; echo AFTER"),
        ("overlay", "nohup python train.py 999999 > ../log 2>&1 &"),
        ("landlock", "python train.py 999999; echo AFTER"),
    ],
)
def test_a_cut_run_keeps_the_shells_writes_from_the_users_files(means, training, monkeypatch):
    use_kernel(means, monkeypatch)
    write({"train.sh": f"set -e; rm -rf out; mkdir out; cp log out/\n{PREPARE}cd job\n{training}\n"})
    as_it_was = users_files()

    done = stallwatch("run", "--steps", "20", "./train.sh")

    assert (done.returncode, steps_reported(), users_files()) == (0, 20, as_it_was), done.stderr
    assert "AFTER" not in done.stdout


@pytest.mark.parametrize(
    ("argument", "status", "words"),
    [("5", 0, "the rest of the command was left out"), ("five", 1, "train.py failed: ValueError")],
)
def test_nothing_follows_a_training_that_ends_by_itself(argument, status, words, monkeypatch):
    use_kernel("overlay", monkeypatch)
    write({"train.sh": f"{PREPARE}cd job; python train.py {argument} 2>../log\necho AFTER\n"})

    done = stallwatch("run", "--steps", "20", "sh", "train.sh")

    assert done.returncode == status and words in done.stderr and "AFTER" not in done.stdout, done.stderr


@pytest.mark.parametrize("means", ["landlock", "overlay"])
def test_a_write_that_no_overlay_covers_is_refused_and_explained(means, monkeypatch):
    use_kernel(means, monkeypatch)
    monkeypatch.setattr(kernel, "_trees_around", lambda *_: [str(Path("job").resolve())])

    with pytest.raises(TrialFailed, match=r"cannot create log.* refuses a shell's own writes"):
        trial("python job/train.py 9 > log\n")
    assert Path("log").read_text() == "old"


@pytest.mark.parametrize("command", [["run", "--steps", "5"], ["tune"]], ids=" ".join)
def test_a_shell_is_never_started_where_nothing_can_contain_it(command, monkeypatch, capsys):
    monkeypatch.setenv(kernel.SWITCH, "none")
    write({"train.sh": "touch started\n"})

    assert main([*command, "sh", "train.sh"]) == 2
    assert "neither an overlay nor Landlock" in capsys.readouterr().err and not Path("started").exists()
    cut_run.remove_own(cut_run.new_aside(cut_run.private_folder(), ["env", "A=1", "python", "job/train.py"]).folder)


def test_a_job_is_not_handed_to_a_scheduler(monkeypatch):
    use_kernel("landlock", monkeypatch)
    write({"bin/sbatch": "#!/bin/sh\n"})
    Path("bin/sbatch").chmod(0o755)

    with pytest.raises(TrialFailed, match="it runs sbatch, which can't be contained"):
        trial("sbatch job.sh\n")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import time, torch; time.sleep(600)", "has loaded torch with no StallWatch in it"),
        (
            "import socket; own = socket.create_server(('127.0.0.1', 0)); socket.create_connection(own.getsockname())",
            "uses the network, and has no StallWatch in it",
        ),
    ],
    ids=["torch", "network"],
)
def test_a_python_that_lacks_us_neither_trains_nor_publishes(code, words, monkeypatch):
    use_kernel("landlock", monkeypatch)
    other_environment(has_us=False)
    packages = Path(pytest.importorskip("torch").__file__).parents[1]
    write({"other.py": f"import sys; sys.path.append({str(packages)!a})\n{code}"})

    with pytest.raises(TrialFailed, match=f"other/bin/python {words}"):
        trial("other/bin/python other.py\n")


def test_verify_judges_a_change_of_the_shell_script(monkeypatch, capsys):
    use_kernel("overlay", monkeypatch)
    monkeypatch.setattr(judge, "_MOST_PAIRS", 1)
    commit({"train.sh": f"{PREPARE}cd job; python train.py 400 > ../log\n"})
    write({"train.sh": f"{PREPARE}cd job; python train.py 350 > ../log\n"})

    assert main(["verify", "--json", "sh", "train.sh"]) == 1

    found = json.loads(capsys.readouterr().out)
    assert found["files"] == ["train.sh"] and "it plans 350 steps in place of 400" in found["why"]
