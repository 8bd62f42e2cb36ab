"""What `stallwatch compare` finds."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from lit_stallwatch._model.report import Finding, Results


@dataclass(frozen=True, slots=True)
class ComparedRun:
    """One of the two runs that are compared, as it was read."""

    path: Path
    results: Results
    doubt: str | None = None  # a reason why this may not be the run that the user meant


class BeforeAfter(Struct, frozen=True):
    before: float | None
    after: float | None


class LoopChange(Struct, frozen=True):
    step_ms: BeforeAfter
    # In the time for a sample, or for a step where a run's samples are not known. Above 0 means slower.
    change: float | None
    noise: float | None  # the change that the runs' own spread could explain
    breakdown_ms: dict[str, BeforeAfter]
    samples_per_step: BeforeAfter = BeforeAfter(None, None)
    samples_per_s: BeforeAfter = BeforeAfter(None, None)
    tokens_per_s: BeforeAfter = BeforeAfter(None, None)
    flops_utilization: BeforeAfter = BeforeAfter(None, None)


class Side(Struct, frozen=True):
    path: str  # the path of the run, report or trace that was read
    caveats: list[str]


class Comparison(Struct, frozen=True, kw_only=True):
    schema: int = 1  # the version of this JSON format
    loops: dict[str, LoopChange]
    gone: list[Finding]
    new: list[Finding]
    kept: list[Finding]
    predicted_saving: float | None  # the saving that was predicted for what has been fixed, in whole or in part
    measured_saving: float | None
    differences: list[str]
    before: Side
    after: Side
    not_predicted: list[str] = []  # for the text only: the titles of the findings that `predicted_saving` leaves out
