"""What `stallwatch tune` finds. Its JSON is a stored format: add fields only with a default."""

from msgspec import Struct

from lit_stallwatch._model.report import Effect
from lit_stallwatch._model.whole_run import WholeRun


class Trial(Struct, frozen=True, kw_only=True):
    """One fix that was tried, on top of those that had been kept."""

    title: str
    changes: Effect
    predicted: float | None  # the share of a step that it was expected to save
    measured: float | None  # None if it didn't run to the end
    kept: bool
    why: str
    place: str | None = None  # in the source as it is without the patch
    step_ms: float | None = None
    to_set: str | None = None  # the flag, key or variable that it takes, where that is outside the source
    pays_after_steps: int | None = None  # where it costs time once, as compiling does
    unchecked: bool = False  # it paid, but the search ended before its training was checked

    @property
    def verdict(self) -> str:
        return "kept" if self.kept else "to set" if self.to_set else "not yet" if self.unchecked else "dropped"


class Left(Struct, frozen=True, kw_only=True):
    """What is left for a person."""

    title: str
    place: str | None
    saving: float | None  # of the run with the patch
    is_ceiling: bool = False
    fix: str


class Tuning(Struct, frozen=True, kw_only=True):
    schema: int = 1  # the version of this JSON format
    saving: float = 0.0
    before_ms: float | None = None
    after_ms: float | None = None
    patch: str | None = None  # its path
    apply_with: str | None = None  # a command
    arguments: list[str] = []  # the script's own, in full, as they should now be
    run_with: str | None = None  # the whole command, if its arguments have changed
    confirmed: bool = False  # the two times are from fresh runs, after the trials
    whole_run: WholeRun | None = None  # where its length is known
    trials: list[Trial] = []
    left: list[Left] = []
    checked: list[str] = []  # what was found to agree with the unchanged script
    ranks: int | None = None
    steps: int | None = None  # in each trial. The last runs may have more
    notes: list[str] = []
    rehearsed: list[str] = []  # the stages that the patch has been run through
    not_rehearsed: list[str] = []
