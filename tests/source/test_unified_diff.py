import os
import subprocess
from pathlib import Path

import pytest
from repositories import commit, git, write

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._source.unified_diff import files_with

LINES = "".join(f"line {number}\n" for number in range(30))


@pytest.fixture
def applied(tmp_path_factory):
    top = Path.cwd().resolve()

    def apply(patch):
        (file := tmp_path_factory.mktemp("staging") / "a.patch").write_bytes(patch)
        return {
            os.path.relpath(path, top): copy and copy.read_bytes()
            for path, copy in files_with(file, file.parent).items()
        }

    return apply


def diff_of(before, after, *options):
    commit(before)
    write(after)
    git("add", "-A")
    patch = git("diff", "--cached", *options)
    git("reset", "--hard")
    return patch


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": LINES}, {"a": LINES.replace("line 2\n", "").replace("line 25\n", "x\ny\n")}),
        ({"a": "x\n", "b": "y\n"}, {"a": None, "b": "z\n", "new/c": "w\n"}),
        ({"a": LINES, "b": "x\n"}, {"a": None, "moved": LINES, "b": "y\n"}),
        ({"a": LINES}, {"a": None, "moved": LINES + "more\n"}),
        ({"empty": "", "a": "x\n"}, {"empty": None, "a": ""}),
        ({"a": "x\n"}, {"new/__init__.py": "", "z": "x"}),
        ({"a": "x\ny"}, {"a": "x\ny\nz"}),
        ({"a": "\ufeffx\r\ny\r\n"}, {"a": "\ufeffw\r\ny\r\n"}),
        ({"a b": "x\n", "né": "x\n"}, {"a b": "y\n", "né": "y\n", "ü": "z\n"}),
        ({"a": "-- x\n\n"}, {"a": "++ y\n\n"}),
    ],
    ids=["hunks", "new and deleted", "moved", "moved and changed", "emptied", "new and empty", "no last line end",
         "CRLF and BOM", "odd names", "lines like headers"],
)  # fmt: skip
@pytest.mark.parametrize("context", ["-U3", "-U0"])
def test_a_patch_from_git_gives_the_files_that_it_was_made_from(applied, before, after, context):
    found = applied(diff_of(before, after, context))

    assert found == {name: text if text is None else text.encode() for name, text in after.items()}
    assert not git("status", "--porcelain")


def test_a_patch_from_diff_applies_where_its_lines_have_moved(applied):
    write({"train.py.orig": LINES, "train.py": LINES.replace("line 9", "fast")})
    patch = subprocess.run(["diff", "-u", "train.py.orig", "train.py"], capture_output=True).stdout
    write({"train.py": "first\n" + LINES})

    assert applied(patch) == {"train.py": f"first\n{LINES}".replace("line 9", "fast").encode()}


def test_its_paths_may_start_in_a_folder_above(applied, monkeypatch):
    patch = diff_of({"job/a": "x\n"}, {"job/a": "y\n"})
    monkeypatch.chdir("job")

    assert applied(patch) == {"job/a": b"y\n"}


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ("hello\n", "it is no unified diff"),
        ("--- a/a\n+++ b/a\n@@ -1 +1 @@\n-other\n+y\n", "a has other lines than it expects at line 1"),
        ("--- a/none.txt\n+++ b/none.txt\n@@ -1 +1 @@\n-x\n+y\n", "there is no none.txt"),
        ("--- /dev/null\n+++ b/a\n@@ -0,0 +1 @@\n+y\n", "a is there already"),
        ("--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n-x\n", "a hunk is cut short"),
        ("Binary files a/a and b/a differ\n", "it changes a binary file"),
    ],
)
def test_a_patch_that_does_not_apply_says_why(applied, patch, reason):
    write({"a": "x\n"})

    with pytest.raises(StallWatchError, match=f"a.patch does not apply: {reason}"):
        applied(patch.encode())
