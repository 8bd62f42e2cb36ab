"""The user's files, as they are and as a trial sees them. Texts have "\\n" for each line's end."""

import codecs
import io
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from lit_stallwatch._installed import is_installed
from lit_stallwatch._model.edit import Edit, apply_edits
from lit_stallwatch._model.script_layout import Layout

StandIns = dict[str, Path | None]  # by real path: the file that a run finds there, or None if it finds nothing


class Originals(dict[str, str]):
    """By real path. Each is read once, so that the patch is of what was tried."""

    def __init__(self) -> None:
        self.saved: dict[str, bytes] = {}

    def __missing__(self, path: str) -> str:
        self.saved[path] = Path(path).read_bytes()
        with tokenize.open(path) as file:
            self[path] = file.read()
        return self[path]


def is_editable(path: str) -> bool:
    return path.endswith(".py") and not is_installed(path) and Path(path).is_file()


@dataclass(frozen=True)
class Variant:
    """One form of the script."""

    originals: Originals = field(default_factory=Originals, compare=False)
    edited: dict[str, str] = field(default_factory=dict)
    configs: frozenset[str] = frozenset()  # those of the edited files that the script reads, and doesn't import
    arguments: tuple[str, ...] = ()  # added to the command
    replaced_words: dict[int, str] = field(default_factory=dict)  # of the command, by their index
    unset: tuple[str, ...] = ()  # variables that are taken out of the environment
    # What its edits should give the training's loader. A value may not be set where it seemed to be.
    loader_settings: dict[str, bool | int] = field(default_factory=dict, compare=False)
    # What a shell script should now give the Python script, such as ("--workers", "4").
    script_words: tuple[tuple[str, ...], ...] = field(default=(), compare=False)
    warms_up_slowly: bool = False  # over many steps
    # For a form that is a whole project, as a commit is.
    name: str = ""
    stand_ins: StandIns = field(default_factory=dict)
    script: tuple[str, ...] = ()  # Python's arguments

    @property
    def differs(self) -> bool:
        """From the script as written, in its files or its command."""
        return bool(self.edited or self.arguments or self.replaced_words)

    def has_missed(self, seen: Layout, as_written: Layout) -> bool:
        """Whether those values have failed to reach the script or its training's loader, or have reached another."""
        wanted = {words[0].partition("=")[0]: words for words in self.script_words}  # the latest for each flag
        if any(words not in {*pairwise(seen.argv), *zip(seen.argv)} for words in wanted.values()):
            return True
        before, after = as_written.other_loaders, seen.other_loaders
        return bool(self.loader_settings and seen.loader_settings) and (
            any(seen.loader_settings.get(name) != value for name, value in self.loader_settings.items())
            or any(not set(after[name]) <= set(before[name]) for name in before.keys() & after.keys())
        )

    def command(self, given: list[str]) -> list[str]:
        """The whole command of this form, where the user has `given` that one."""
        return [self.replaced_words.get(index, word) for index, word in enumerate([*given, *self.arguments])]

    def text(self, path: str) -> str:
        return self.edited[path] if path in self.edited else self.originals[path]

    def saved(self, path: str) -> bytes:
        """An edited file. Lines that don't change keep their bytes, and new ones get the file's encoding and ends."""
        return _as_saved(self.originals.saved[path], self.edited[path])

    def with_edits(self, edits: Iterable[tuple[str, Edit]]) -> "Variant":
        edits = list(edits)
        texts = {
            path: apply_edits(self.text(path).split("\n"), [edit for its, edit in edits if its == path])
            for path, _ in edits
        }
        return replace(self, edited=self.edited | {path: new for path, new in texts.items() if new != self.text(path)})

    def line_here(self, path: str, original_line: int) -> int:
        return same_line(self.originals[path], self.text(path), original_line)

    def original_line(self, path: str, line: int) -> int:
        return same_line(self.edited[path], self.originals[path], line) if path in self.edited else line


@lru_cache(maxsize=16)  # each place in a file asks, and a long file takes many milliseconds
def _matching_lines(text: str, other: str) -> list[tuple[int, int, int, int]]:
    lines, others = ([each.strip() for each in whole.split("\n")] for whole in (text, other))
    return [each[1:] for each in SequenceMatcher(None, lines, others, autojunk=False).get_opcodes()]


def same_line(text: str, other: str, line: int) -> int:
    for start, end, other_start, other_end in _matching_lines(text, other):
        if start < line <= end:
            return max(min(other_start + line - start, other_end), 1)
    return line


def _as_saved(saved: bytes, text: str) -> bytes:
    mark = codecs.BOM_UTF8 if saved.startswith(codecs.BOM_UTF8) else b""
    encoding = tokenize.detect_encoding(io.BytesIO(saved).readline)[0].removesuffix("-sig")
    old, new = saved.removeprefix(mark).splitlines(keepends=True), text.encode(encoding).splitlines(keepends=True)
    was, now = ([line.rstrip(b"\r\n") for line in lines] for lines in (old, new))
    result = []
    for change, start, end, new_start, new_end in SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        near = old[max(min(start, len(old) - 2), 0)]  # not the last line, which may have no end
        line_end = near[len(near.rstrip(b"\r\n")) :] or b"\n"
        written = [line.replace(b"\n", line_end) for line in new[new_start:new_end]]
        is_same = change == "equal" and (end < len(old) or new_end == len(new))
        result += old[start:end] if is_same else written
    return mark + b"".join(result)
