"""A change to the user's source."""

from collections.abc import Iterable
from typing import NamedTuple

Position = tuple[int, int]  # a line, counted from 1, and a column in characters, counted from 0


class Edit(NamedTuple):
    start: Position
    end: Position
    text: str

    def overlaps(self, other: "Edit") -> bool:
        return self.start < other.end and other.start < self.end


def apply_edits(lines: list[str], edits: Iterable[Edit], first_line: int = 1) -> str:
    """Returns the lines as one text, with the edits made.

    `lines` have no line endings, and begin at `first_line` of their file. The edits must not overlap.
    """
    text = "\n".join(lines)

    def offset(position: Position) -> int:
        return sum(len(line) + 1 for line in lines[: position[0] - first_line]) + position[1]

    for edit in sorted(set(edits), reverse=True):
        text = text[: offset(edit.start)] + edit.text + text[offset(edit.end) :]
    return text
