"""The report. It is a stored format: add fields only with a default. Unknown is None."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from lit_stallwatch._model.steps import StepsFrom
from lit_stallwatch._words import plain

SCHEMA = 1  # the version of the stored format
_LITTLE_OF_PEAK = 0.15  # well-fed large models use a third to a half
TRACE_LOOP = "trace"  # the name of a trace file's one loop

Verdict = Literal[
    "compute_bound", "data_bound", "sync_bound", "launch_bound", "host_bound", "communication_bound", "unknown"
]
HEADLINES: dict[Verdict, str] = {
    "compute_bound": "Compute sets the pace",
    "data_bound": "Data loading sets the pace",
    "sync_bound": "Syncs leave the GPU idle",
    "launch_bound": "The GPU waits for Python to give it work",
    "host_bound": "Work on the host sets the pace",
    "communication_bound": "The ranks spend their time waiting for each other",
    "unknown": "No stall was found, but what sets the pace is not known",
}
# For a verdict whose cause takes only a small part of the step.
LESSER_HEADLINES: dict[Verdict, str] = {
    "data_bound": "Some time is lost to data loading",
    "sync_bound": "Some time is lost to syncs",
    "host_bound": "Some time is lost to work on the host",
}
Basis = Literal["replay", "measured", "rough", "bound"]
# What a fix does to the results: none; rounding or random numbers; or what is trained, logged or saved.
Effect = Literal["nothing", "numerics", "training"]
Breakdown = dict[str, float | None]


class Site(Struct, frozen=True, kw_only=True):
    file: str | None = None
    line: int | None = None
    text: str | None = None
    function: str | None = None
    library_frame: str | None = None
    op: str | None = None
    per_step: float | None = None
    blocked_ms: float | None = None
    waited_for: str | None = None
    # The next three are None for a sync.
    share: float | None = None  # of its finding's time
    cpu_ms: float | None = None
    waiting_ms: float | None = None
    fix: str
    replacement: str | None = None  # a drop-in for `text`
    example: str | None = None  # a pattern to adapt, where there is no drop-in
    changes: Effect | None = None  # None where there is nothing to do

    @property
    def place(self) -> str:
        if self.file is None:
            return " in ".join(filter(None, [self.op, self.function])) or "an unknown line"
        return f"{self.file}:{self.line}"


class Lanes(Struct, frozen=True):
    """One step as the replay runs it: (start, end, what) in milliseconds from its start.

    `what` is a part, or on the host "wait" for one of the finding's own waits and "other_wait" for any other.
    """

    step_ms: float
    host: list[tuple[float, float, str]]
    device: list[tuple[float, float, str]]


class StepDiagram(Struct, frozen=True):
    now: Lanes
    fixed: Lanes
    after_others: bool = False  # `now` already has other findings fixed


class Finding(Struct, frozen=True, kw_only=True):
    kind: str  # each has its rule in `_findings`
    severity: Literal["warning", "note"] = "note"
    loop: str = ""
    rank: int | None = None
    saving: float | None = None
    basis: Basis | None = None
    saved_ms: float | None = None  # per step of its loop
    subject: str | None = None  # the callback, logger, function, setting, part or library that it is about
    title: str
    sites: list[Site] = []
    message: str
    why: str | None = None  # one sentence for the log, where `message` has more
    fix: str
    example: str | None = None  # a pattern to adapt, for a fix that has no site
    changes: Effect | None = None  # the most that its fixes change
    advised: dict[str, bool | int] = {}  # the values that `fix` names, such as {"num_workers": 4}
    timeline: StepDiagram | None = None  # for the page only

    @property
    def own_sites(self) -> list[Site]:
        """The sites that make it this very finding, as a sync's do. The others only show where its time goes."""
        return [site for site in self.sites if site.share is None]

    @property
    def expected_saving(self) -> float | None:
        """None for a ceiling, which no fix is expected to reach."""
        return None if self.basis == "bound" else self.saving

    @property
    def in_library(self) -> bool:
        """Whether its sites are lines of the library that `subject` names."""
        return self.kind == "sync" and bool(self.sites and self.subject)

    @property
    def identity(self) -> tuple[object, ...]:
        """A key that is equal for the same finding in a later analysis of the run, or on another rank."""
        return self.kind, self.loop, self.subject, frozenset(site.place for site in self.own_sites)


def most_changed(changes: Iterable[Effect | None]) -> Effect | None:
    return max(filter(None, changes), key=get_args(Effect).index, default=None)


class SlowStep(Struct, frozen=True):
    step: int
    step_ms: float
    cause: str


class Call(Struct, frozen=True):
    """A runtime call that stands high in a profile."""

    name: str
    per_step: float
    host_ms: float
    ops: list[str]
    meaning: str


class ComputeRow(Struct, frozen=True, kw_only=True):
    """The device's time for one module or operator at one line, forward and backward together, in each step."""

    name: str
    file: str | None = None
    line: int | None = None
    text: str | None = None
    ms: float
    backward_ms: float
    share: float  # of all operators' time
    flops_per_s: float | None = None  # where most of its work can be counted


class Series(Struct, frozen=True):
    """Every step, in buckets of `stride`. Arrays are base64 of little-endian float32."""

    stride: int
    mean: str  # per bucket: the parts, then hidden data wait
    worst: str  # per bucket: the slowest step's number, then the same columns
    windows: list[tuple[int, int]]
    pauses: list[tuple[int, float, str]]  # (before which step, milliseconds, what ran)
    # Steps are counted from 0 above. These are the numbers that the user knows them by.
    numbers: str = ""  # per bucket: of its first step, its slowest and its last
    causes: list[tuple[int, str]] = []  # of the slowest steps
    memory: list[tuple[int, float, float]] = []  # (step's number, MiB on the device, MiB on the host); 0 is unknown
    start_up: int = 0  # how many of the first steps are start-up


class RankFigures(Struct, frozen=True, kw_only=True):
    rank: int
    steps: int
    step_ms: float | None
    verdict: Verdict
    hidden_data_wait_ms: float | None
    breakdown_ms: Breakdown
    exposed_communication_ms: float | None = None
    communication_ms: dict[str, float] = {}


class Loop(Struct, frozen=True, kw_only=True):
    steps: int
    step_ms: float | None
    verdict: Verdict
    summary: str = ""
    steps_from: StepsFrom | None = None
    hidden_data_wait_ms: float | None
    breakdown_ms: Breakdown
    run_share: float | None = None  # of its stage's wall time
    step_error_ms: float | None = None  # standard error of step_ms
    latency_ms: dict[str, float] | None = None
    device_busy: float | None = None  # share of the step in which the device works
    exposed_communication_ms: float | None = None
    communication_ms: dict[str, float] = {}  # that time, by the parts of `breakdown_ms` that hold it
    host_times_only: bool = False  # its device was not timed, so a part's time may be launching, or waiting for another
    # Of all ranks together. Those that have the same batches count once.
    samples_per_step: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None  # without padding
    flops_utilization: float | None = None  # the share of a GPU's peak arithmetic that the loop uses
    peak_precision: str | None = None  # of most of that: "float32", "tf32" or "half"
    fixed_step_ms: float | None = None
    slowest_steps: list[SlowStep] = []
    calls: list[Call] = []
    modules: list[ComputeRow] = []
    operators: list[ComputeRow] = []
    settings_in_use: list[str] = []  # the subjects of the opportunities that the job has taken already
    # Why a setting, by its subject or as "cuda_graphs", would break the job as it is, or override the user's choice.
    unsafe_settings: dict[str, str] = {}
    ranks: list[RankFigures] | None = None
    series: Series | None = None  # for the page only
    # For the page only: the two parts of `summary`.
    headline: str | None = None
    detail: str | None = None

    @property
    def uses_little_of_peak(self) -> bool:
        return self.flops_utilization is not None and self.flops_utilization < _LITTLE_OF_PEAK


class Run(Struct, frozen=True):
    torch: str | None = None
    device: str | None = None
    world_size: int | None = None
    batch_size: int | None = None
    precision: str | None = None
    peak_memory_bytes: int | None = None  # that torch has allocated on the GPU
    device_memory_bytes: int | None = None


class Window(Struct, frozen=True):
    path: str
    rank: int | None
    steps: int | None
    device_busy_ms: float | None
    device_span_ms: float | None
    loop: str | None = None


class Results(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    run: Run = Run()
    loops: dict[str, Loop] = {}
    windows: list[Window] = []
    findings: list[Finding] = []
    saving_if_all_fixed: float | None = None
    run_time_ms: dict[str, float] | None = None  # where the whole of a live run went
    caveats: list[str] = []
    skipped: list[str] = []  # for the command only: the caveats that say that input could not be read

    @property
    def first_stage(self) -> list[str]:
        """The loops that `saving_if_all_fixed` covers."""
        first = list(self.loops)[:1]
        return ["train", "validate"] if first == ["train"] else first

    def with_caveats(self, *more: str) -> "Results":
        return replace(self, caveats=list(dict.fromkeys([*self.caveats, *map(plain, more)])))


class RankResults(Struct, frozen=True):
    """What one rank found by itself."""

    rank: int
    results: Results
    journal_size: int = 0  # how much of its journal that covers
    framework: str | None = None
    collected: dict[str, dict[str, Any]] = {}  # for the rules across ranks, by rule and loop
    batch_checksums: dict[str, int] = {}  # by loop, where known. They are equal on ranks that have the same batches
