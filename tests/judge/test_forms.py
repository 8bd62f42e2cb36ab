"""What each form of a project sees. These scripts import no torch: each ends at once, with what it has seen."""

import os
import py_compile
import shutil
from pathlib import Path

import pytest
from contained import KERNELS, tree, use_kernel
from repositories import commit, git, write

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._judge import forms, verify
from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.trials import Trials

LIMIT_S = 600  # only there to end a run that hangs
LOOKS = """
import importlib.util, os, own, sys
seen = [own.VALUE, open("../config.yaml").read(), open("../data/rows").read(), *sorted(os.listdir("../extra"))]
sys.exit(" ".join([*seen, str(importlib.util.find_spec("added") is not None)]))
"""
SAYS = "import sys\nsys.exit({})\n"


@pytest.fixture
def two_forms(tmp_path_factory):
    return lambda script=("train.py",), change="HEAD": verify._forms(
        list(script), change, tmp_path_factory.mktemp("staging")
    )


def seen_by(form, watched=()):
    trials, seen = Trials(list(form.script), form.name, watched=watched), set()
    for _ in range(2):
        with pytest.raises(TrialFailed) as ending:
            trials.run(form, 1, LIMIT_S)
        seen.add(str(ending.value).removeprefix("failed: ").rsplit(" (", 1)[0])
    trials.discard()
    (said,) = seen
    return (said, {Path(path).name for path in trials.read}) if watched else said


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_form_sees_its_own_files_and_nothing_of_the_users_is_touched(kernel, two_forms, monkeypatch):
    use_kernel(kernel, monkeypatch)
    first = {"job/train.py": LOOKS, "src/own/__init__.py": "VALUE = 'old'", "config.yaml": "old", "README": "old"}
    commit(first | {".gitignore": "data\n", "data/rows": "rows", "extra/kept": "", "extra/deleted": ""})
    write({"README": "stashed"})
    git("stash")
    write({"src/own/__init__.py": "VALUE = 'new'", "config.yaml": "new", "README": "new", "extra/staged": ""})
    git("add", "extra/staged")
    write({"extra/deleted": None, "extra/untracked": "", "src/added/__init__.py": ""})
    os.utime("extra/kept", (1, 1))  # which a plain `git diff` would note in the index
    # Python would use this bytecode whatever the source says.
    py_compile.compile("src/own/__init__.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    monkeypatch.setenv("PYTHONPATH", str(Path("src").resolve()), prepend=os.pathsep)  # as an editable install does
    top = Path.cwd()
    as_it_was = tree(top)
    monkeypatch.chdir("job")

    before, after, changed = two_forms()

    assert seen_by(before, changed) == ("old old rows deleted kept False", {"__init__.py", "config.yaml"})
    assert seen_by(after) == "new new rows kept staged untracked True"
    assert tree(top) == as_it_was


@pytest.mark.parametrize("kernel", ["overlay", "none"])
def test_a_script_that_has_moved_is_run_where_it_was(kernel, two_forms, monkeypatch):
    use_kernel(kernel, monkeypatch)
    code = "import os, beside\n" + SAYS.format("beside.NAME + ' ' + os.path.relpath(__file__) + ' ' + sys.argv[1]")
    commit({"old/main.py": code, "old/beside.py": "NAME = 'old'"})
    shutil.rmtree("old")
    write({"train.py": code, "beside.py": "NAME = 'new'"})

    assert [seen_by(form) for form in two_forms(["train.py", "-v"])[:2]] == ["old old/main.py -v", "new train.py -v"]


@pytest.mark.parametrize("kernel", ["overlay", "none"])
def test_a_module_may_have_become_a_package_and_a_file_a_folder(kernel, two_forms, monkeypatch):
    use_kernel(kernel, monkeypatch)
    says = "import os\n" + SAYS.format("f\"{os.path.basename(__file__)} {os.path.isdir('a')} {os.path.isdir('b')}\"")
    commit({"job.py": says, "a": "", "b/inner": ""})
    shutil.rmtree("b")
    write({"job.py": None, "job/__init__.py": "", "job/__main__.py": says, "a": None, "a/inner": "", "b": ""})

    assert [seen_by(form) for form in two_forms(["-m", "job"])[:2]] == ["job.py False True", "__main__.py True False"]


def test_line_ends_that_git_converts_are_no_change_and_a_mark_of_encoding_is_no_harm(two_forms):
    code = "\ufeff" + SAYS.replace("\n", "\r\n")
    commit({".gitattributes": "* text eol=crlf\r\n", "train.py": code.format("'é'"), "config": "a\r\n"})
    write({"train.py": code.format("'ü'"), "config": "a\r\n"})

    before, after, changed = two_forms()

    assert (seen_by(before), seen_by(after), [Path(path).name for path in changed]) == ("é", "ü", ["train.py"])


def test_a_link_and_a_submodules_file_are_as_the_commit_has_them(two_forms, tmp_path_factory, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(library := tmp_path_factory.mktemp("library"))
        commit({"value": "old"})
    git("init")
    git("submodule", "add", str(library), "library")
    Path("config").symlink_to("small")
    commit(
        {"train.py": SAYS.format("open('config').read() + open('library/value').read()"), "small": "s ", "large": "l "}
    )
    write({"config": None, "library/value": "new"})
    Path("config").symlink_to("large")

    assert [seen_by(form) for form in two_forms()[:2]] == ["s old", "l new"]


def test_a_virtual_environment_that_git_does_not_ignore_is_there_for_both(two_forms, monkeypatch):
    commit({"train.py": ""})
    write(
        dict.fromkeys(["env/bin/python", "env/pyvenv.cfg", "env/lib/python3/site-packages/torch.py", "lib/own.py"], "")
    )
    monkeypatch.setattr("sys.prefix", str(Path("env").resolve()))

    assert two_forms()[2] == [str(Path("lib/own.py").resolve())]


def test_without_an_overlay_both_forms_read_through_pythons_view(two_forms, monkeypatch):
    use_kernel("none", monkeypatch)
    in_use = "os.path.exists(json.loads(os.environ['STALLWATCH_RUN'])['aside']['folder'] + '/in-use')"
    commit({"train.py": "import json, os\n" + SAYS.format(f"str({in_use})")})
    write({"new": ""})

    assert [seen_by(form) for form in two_forms()[:2]] == ["True", "True"]


def test_a_patch_needs_no_git(two_forms, monkeypatch):
    write({"train.py": SAYS.format("'old'")})
    write({"a.patch": "--- a/train.py\n+++ b/train.py\n@@ -2 +2 @@\n-sys.exit('old')\n+sys.exit('new')\n"})
    monkeypatch.setenv("PATH", "")

    assert [seen_by(form) for form in two_forms(change=Path("a.patch"))[:2]] == ["old", "new"]
    with pytest.raises(StallWatchError, match=r"git is not installed\. With --patch"):
        two_forms()


@pytest.mark.parametrize(
    ("text", "place"), [("a\nfor x in y:\n", 2), ("new\nnew\na\n  for x in y:\n", 4), ("a\nfor z in y:\n", None)]
)
def test_the_loops_line_is_followed_only_while_it_is_the_same_line(two_forms, text, place):
    commit({"train.py": "a\nfor x in y:\n", "other": ""})
    write({"train.py": text, "other": "changed"})
    path = str(Path("train.py").resolve())

    assert forms.same_place((path, 2), *two_forms()[:2]) == (place and (path, place))
