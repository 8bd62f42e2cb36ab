"""A flag's value in a shell script. Each edited script is run, to see what it hands on."""

import subprocess
from pathlib import Path

import pytest
from projects import project_of

from lit_stallwatch._model.script_layout import Flag, Layout
from lit_stallwatch._source.variant import Variant

FLAGS = {"bf16": Flag(["--bf16"], True)}
PYTHON = 'python() { printf "%s " "$@"; }\n'


def handed_on(command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def changed(script, *arguments):
    Path("job.sh").write_text(PYTHON + script)
    command = ["bash", "job.sh", *arguments]
    argv = handed_on(command)
    argv = argv[argv.index("train.py") :]
    change = project_of("", framework="transformers", command=command, argv=argv, flags=FLAGS).set_on_trainer(
        "bf16", True
    )
    if not change:
        return None
    variant = change.applied_to(Variant())
    Path("job.sh").write_text(variant.text(str(Path("job.sh").resolve())))
    after = handed_on(variant.command(command))
    assert variant.has_missed(Layout(argv=argv), Layout()) and not variant.has_missed(Layout(argv=after), Layout())
    return " ".join(after)


@pytest.mark.parametrize(
    ("script", "after"),
    [
        ("python train.py --bf16 False --lr 1", "train.py --bf16 True --lr 1"),
        ("# python train.py --bf16 no\npython train.py \\\n  --bf16 \\\n False|cat", "train.py --bf16 True"),
        ('python train.py --bf16="${HALF:-False}"; true', "train.py --bf16=True"),
        ("python data.py --bf16 no\npython train.py --bf16 $(echo no)", "data.py --bf16 no train.py --bf16 True"),
        ("ARGS=(\n  --bf16 no)\npython train.py ${ARGS[@]}", "train.py --bf16 True"),
        ("A=( --bf16 no)\nB=( --bf16 no)\npython train.py ${B[@]}", None),
        ("half=no\npython train.py --bf16 $half", "train.py --bf16 True"),
        ("for half in no yes; do python train.py --bf16 $half; done", None),
        ("half=no\npython train.py --bf16 $half\nhalf=yes", None),
        ('run() { python train.py --bf16 "$1"; }\nrun no; run yes', None),
        ("ALL=(no yes)\npython train.py --bf16 ${ALL[${TASK:-0}]}", None),
    ],
)
def test_the_value_that_the_script_is_given_changes_and_no_other(script, after):
    assert changed(script) == after


def test_a_flag_that_is_handed_on_changes_in_the_command():
    assert changed('python train.py --bf16 no "$@"', "--bf16", "0") == "train.py --bf16 no --bf16 True"
