"""Samples of Python stacks, and what else is found out about a loader or a stuck step.

The tagged structs are journal entries, and so a stored format: add fields only with a default. Times are milliseconds.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from lit_stallwatch._model.journal import Loader


class Line(Struct, frozen=True, array_like=True):
    """One frame of a stack."""

    file: str
    number: int
    function: str
    module: str
    is_users: bool = False
    text: str | None = None
    loop_line: int | None = None  # of the `for` or `while` that it is in, within its function

    @property
    def library_frame(self) -> str:
        """As a report's site gives it."""
        path = self.module.replace(".", "/") + ("/__init__" if self.file.endswith("__init__.py") else "")
        return f"{path}.py:{self.number} in {self.function}"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


class Transform(Struct, frozen=True):
    """One step of a pipeline, such as torchvision's `Compose`."""

    name: str
    pipeline: tuple[str, ...]  # the names of all its steps
    position: int


class Stack(Struct, frozen=True, array_like=True):
    lines: tuple[int, ...]  # places in `Samples.lines`, innermost first
    part: int
    region: str | None = None  # the callback or hook that was running
    transform: Transform | None = None
    image_size: tuple[int, int] | None = None  # the width and height of the transform's input
    frees: bool = False  # its innermost line is letting go of a value, such as a tensor


class Tick(NamedTuple):
    """One sample, which stands for the time since the one before it."""

    at_s: float  # by `time.monotonic`
    stack: int  # its place in `Samples.stacks`
    ms: float
    cpu_ms: float  # that the sampled thread used
    process_cpu_ms: float  # that all threads used, but for the sampler's own


class Samples(Struct, frozen=True):
    lines: list[Line] = []
    stacks: list[Stack] = []
    ticks: list[Tick] = []
    # How much longer computing took because the thread had to wait for a core: 2 where it got half of one.
    crowding: float = 1.0
    built_at: dict[str, Line] = {}  # the user's line that makes each transform, by its name


class LoopSamples(Struct, frozen=True, tag=True):
    """The loop's own thread, during one window."""

    loop: str
    first_step: int  # as in its `WindowEntry`
    steps: int  # that were sampled, which may include some of the warm-up
    samples: Samples


class WorkerSamples(Struct, frozen=True):
    """What one worker did for some batches. Times are totals."""

    batches: int
    sending_ms: float  # processor time of the thread that hands batches over
    cores: list[int]  # that it may run on
    samples: Samples


class Machine(Struct, frozen=True):
    """What limits the number of a rank's workers."""

    cores: float  # its share, counting a hyperthread as the fraction of a core that it adds
    unpinned_cores: float  # the same, were its affinity mask as wide as it may be
    allowed: int  # the hardware threads in its affinity mask
    free_bytes: int  # its share of the memory that is available
    free_shared_bytes: int | None  # the same for shared memory, through which batches are handed over
    worker_bytes: int | None = None  # that a worker has to itself


class LoaderProfile(Struct, frozen=True, tag=True):
    """The DataLoader that took the most of a window's time. A later entry for the window replaces an earlier one."""

    loop: str
    first_step: int
    loader: Loader
    prefetch: int | None
    batches: int | None  # in an epoch
    batch_bytes: int
    tensor_rows: bool  # it fetches the rows of a TensorDataset one by one
    machine: Machine
    per_step: float  # batches that a step takes from it
    workers: list[WorkerSamples] = []
    affinity_lines: list[Line] = []  # the user's lines that set an affinity mask, where that is narrow
    whole_dataset: int | None = None  # with several ranks: a checksum of its dataset, if each epoch takes all of that


StateKind = Literal[
    "generator",  # of random numbers
    "file",
    "cache",
    "disk_cache",
    "overwritten",  # something small that fetches replace, such as a scaler that is fitted to each sample
    "value",  # anything else that fetching changes, such as a counter
    "stream",  # an IterableDataset that doesn't split its work
    "device",
    "unguarded",  # workers that are not forked would run the script again
    "unpicklable",  # likewise, they could not be sent it
    "changed_in_steps",
    "changed_between_epochs",
    "unread_source",  # there was too much of it to search for what the loop changes
]


class State(Struct, frozen=True):
    """Something in a dataset that a loader's workers would copy, share or lose."""

    kind: StateKind
    name: str  # as the source has it, such as `self.rng`. Empty where it is no variable
    line: Line | None = None  # that changes or uses it
    made_at: Line | None = None


class DatasetStates(Struct, frozen=True, tag=True):
    """Of the loaders that feed one loop. A later entry for the loop replaces an earlier one."""

    loop: str
    states: list[State]


class Spike(NamedTuple):
    """A part of one step that took far longer than usual."""

    part: int
    end_s: float  # of the step. The ticks of its samples have this as their time
    excess_ms: float


class SpikeSamples(Struct, frozen=True, tag=True):
    """The loop's own thread, in the parts of some steps that took far longer than usual.

    A later entry for the loop replaces an earlier one of the same `stretch`.
    """

    loop: str
    excess_ms: dict[int, float]  # by part: what those took beyond their usual time
    samples: Samples
    usual: Samples  # of the same parts in the other steps, scaled to as many steps
    stretch: int = 0  # the number of the spell of sampling
    spikes: list[Spike] = []  # that make up `excess_ms`, in order


class SavedAt(Struct, frozen=True, tag=True):
    """A line of the user's that calls `torch.save`. A later entry for the line replaces an earlier one."""

    line: Line
    ms: float  # in all


class Hang(Struct, frozen=True, tag=True):
    """A step that has gone on for far too long. A later entry with the same `number` replaces an earlier one."""

    number: int
    loop: str
    step: int | None  # None between two steps
    waited_ms: float
    usual_ms: float | None
    part: int
    stack: list[Line]  # innermost first
    workers: list[list[Line] | None]  # the stack of each worker that is at work, or None if it gave no answer
    ended: bool = False  # after `waited_ms`


class SetUp(Struct, frozen=True, tag=True):
    """What a stage took before it could be timed, as for preparing its data and its model."""

    ms: float
