"""The words for one cause of lost time, and for what to do about it."""

from dataclasses import dataclass

from lit_stallwatch._model.report import Effect


@dataclass(frozen=True, slots=True)
class Advice:
    what: str  # the cause, or the name of a setting
    fix: str
    changes: Effect | None = None  # what the fix changes; None if the user can't remove the cause
    example: str | None = None
    condition: str | None = None  # what the user must check before making the change, shown if no safe edit was found
    copy: bool = False  # the cause is a blocking copy
    library: str | None = None  # the library's name, if the cause is the library's own doing

    @property
    def with_condition(self) -> str:
        return " ".join(filter(None, [self.fix, self.condition]))

    @property
    def fixable(self) -> bool:
        return self.changes is not None
