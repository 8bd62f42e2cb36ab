"""What turns one form of a script into another."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._source.variant import Variant


@dataclass(frozen=True, slots=True)
class Change:
    edits: list[tuple[str, Edit]] = field(default_factory=list)  # each with its file's real path
    arguments: tuple[str, ...] = ()  # added to the command. Each is one word, such as `--workers=4`
    replaced_words: dict[int, str] = field(default_factory=dict)  # of the command, by their index
    unset: tuple[str, ...] = ()
    to_set: str | None = None  # what the user must do, where no patch can. The rest is then only for a trial
    note: str | None = None
    configs: frozenset[str] = frozenset()  # those of the edited files that the script reads, and doesn't import
    warms_up_slowly: bool = False  # as in a `Variant`
    loader_settings: dict[str, bool | int] = field(default_factory=dict)  # as in a `Variant`
    script_words: tuple[tuple[str, ...], ...] = ()  # as in a `Variant`

    @staticmethod
    def of(path: str, edit: Edit | None) -> Change | None:
        return Change([(path, edit)]) if edit else None

    @staticmethod
    def of_all(changes: list[Change | None]) -> Change | None:
        """None unless each of them can be made."""
        return sum(filter(None, changes), Change()) if changes and all(changes) else None

    def __add__(self, other: Change) -> Change:
        """Two edits that insert at one place are joined."""
        edits = {(path, edit.start, edit.end): edit for path, edit in self.edits}
        for path, edit in other.edits:
            earlier = edits.setdefault(key := (path, edit.start, edit.end), edit)
            if edit.text not in earlier.text:
                edits[key] = edit._replace(text=earlier.text + edit.text)
        return Change(
            [(key[0], edit) for key, edit in edits.items()],
            tuple(dict.fromkeys(self.arguments + other.arguments)),
            self.replaced_words | other.replaced_words,
            self.unset + other.unset,
            _joined(self.to_set, other.to_set),
            _joined(self.note, other.note),
            self.configs | other.configs,
            self.warms_up_slowly or other.warms_up_slowly,
            self.loader_settings | other.loader_settings,
            self.script_words + other.script_words,
        )

    def applied_to(self, variant: Variant) -> Variant:
        return replace(
            variant.with_edits(self.edits),
            arguments=variant.arguments + self.arguments,
            replaced_words=variant.replaced_words | self.replaced_words,
            configs=variant.configs | self.configs,
            warms_up_slowly=variant.warms_up_slowly or self.warms_up_slowly,
            loader_settings=variant.loader_settings | self.loader_settings,
            script_words=variant.script_words + self.script_words,
            unset=variant.unset + self.unset,
        )


def _joined(*texts: str | None) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, texts))) or None
