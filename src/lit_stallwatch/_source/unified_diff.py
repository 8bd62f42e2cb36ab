"""Applies a unified diff to copies of the user's files, with no other program."""

import codecs
import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._source.variant import StandIns

_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_EMPTY_FILE = re.compile(rb"diff --git a/(.+) b/\1\r?\n(new|deleted) file mode")


class _DoesNotApply(Exception):
    pass


@dataclass
class _FileDiff:
    old: str | None
    new: str | None
    hunks: list[tuple[int, list[bytes], list[bytes]]] = field(default_factory=list)  # the lines before it, old, new


def files_with(patch: Path, staging: Path) -> StandIns:
    """Its paths start in the current folder or in one above, as those of `git diff` and of `tune` may."""
    if not patch.exists():
        raise StallWatchError(f"There is no patch {patch}.")
    try:
        diffs = list(_parse(io.BytesIO(patch.read_bytes()).readlines()))
        if not diffs:
            raise _DoesNotApply("it is no unified diff")
        here = Path.cwd().resolve()
        fits = (top for top in (here, *here.parents) if all((top / each.old).exists() for each in diffs if each.old))
        return _apply(diffs, next(fits, here), staging)
    except _DoesNotApply as reason:
        raise StallWatchError(f"{patch} does not apply: {reason}.") from None


def _apply(diffs: list[_FileDiff], top: Path, staging: Path) -> StandIns:
    found: StandIns = {}
    for number, diff in enumerate(diffs):
        old, new = (name and os.path.realpath(top / name) for name in (diff.old, diff.new))
        source = found.get(old, Path(old)) if old else None
        if old and not (source and source.is_file()):
            raise _DoesNotApply(f"there is no {diff.old}")
        if new and new != old and found.get(new, os.path.lexists(new)):
            raise _DoesNotApply(f"{diff.new} is there already")
        (copy := staging / f"patched-{number}").write_bytes(_patched(source.read_bytes() if source else b"", diff))
        if old and source:
            shutil.copymode(source, copy)
            found[old] = None
        if new:
            found[new] = copy
    return found


def _patched(content: bytes, diff: _FileDiff) -> bytes:
    """A hunk may have moved, and its lines may end in another way, but they must match."""
    lines, result, done = io.BytesIO(content).readlines(), list[bytes](), 0
    bare = [line.rstrip(b"\r\n") for line in lines]
    for start, old, new in diff.hunks:
        wanted = [line.rstrip(b"\r\n") for line in old]
        places = [at for at in range(done, len(lines) - len(old) + 1) if bare[at : at + len(old)] == wanted]
        if not places:
            raise _DoesNotApply(f"{diff.old} has other lines than it expects at line {start + 1}")
        at = min((abs(at - start), at) for at in places)[1]
        result, done = result + lines[done:at] + new, at + len(old)
    return b"".join(result + lines[done:])


def _parse(lines: list[bytes]) -> Iterator[_FileDiff]:
    """It adds hunks to a diff after it has given that."""
    diff, at = None, 0
    while at < len(lines):
        line, following, at = lines[at], b"".join(lines[at + 1 : at + 2]), at + 1
        if line.startswith((b"Binary files ", b"GIT binary patch")):
            raise _DoesNotApply("it changes a binary file")
        if line.startswith(b"diff "):
            diff = None
            if empty := _EMPTY_FILE.match(line + following):
                yield (diff := _FileDiff(*((None, _name(empty[1])) if empty[2] == b"new" else (_name(empty[1]), None))))
        elif line.startswith(b"rename from ") and following.startswith(b"rename to "):
            yield (diff := _FileDiff(_name(line.split(b" ", 2)[2]), _name(following.split(b" ", 2)[2])))
        elif line.startswith(b"--- ") and following.startswith(b"+++ ") and not (diff and not diff.hunks):
            yield (diff := _file_diff(_name(line[4:]), _name(following[4:])))
        elif diff and (header := _HUNK.match(line)):
            old_count, new_count = int(header[2] or 1), int(header[3] or 1)
            old, new, at = _hunk_lines(lines, at, old_count, new_count)
            diff.hunks.append((int(header[1]) - bool(old_count), old, new))


def _hunk_lines(lines: list[bytes], at: int, old_count: int, new_count: int) -> tuple[list[bytes], list[bytes], int]:
    old: list[bytes] = []
    new: list[bytes] = []
    while len(old) < old_count or len(new) < new_count:
        if at == len(lines) or lines[at][:1] not in b" +-\r\n":
            raise _DoesNotApply(f"a hunk is cut short at its line {at + 1}")
        sign, text, at = lines[at][:1], lines[at][1:] or b"\n", at + 1  # editors strip the space of an empty line
        if lines[at:] and lines[at].startswith(b"\\"):  # "No newline at end of file"
            text, at = text.removesuffix(b"\n"), at + 1
        old += [] if sign == b"+" else [text]
        new += [] if sign == b"-" else [text]
    return old, new, at


def _file_diff(old: str | None, new: str | None) -> _FileDiff:
    if (old or "a/").startswith("a/") and (new or "b/").startswith("b/"):
        old, new = old and old[2:], new and new[2:]
    if old and new:  # as from `diff -u train.py.orig train.py`
        old = new = min(old, new, key=lambda name: (not Path(name).exists(), len(name)))
    return _FileDiff(old, new)


def _name(text: bytes) -> str | None:
    text = text.rstrip(b"\r\n").partition(b"\t")[0]
    with suppress(ValueError):
        text = codecs.decode(text[1:-1], "unicode_escape").encode("latin-1") if text.startswith(b'"') else text
    return None if text == b"/dev/null" else os.fsdecode(text)
