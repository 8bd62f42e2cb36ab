"""A profiler trace as columns, one row per span. Times are in microseconds."""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from lit_stallwatch._model.steps import Array

# The spans that a live run adds to its own windows.
STEP_MARK = "ProfilerStep#"
FETCH_MARK = "enumerate(DataLoader)#StallWatch.__next__"
OWN_MARK = "stallwatch::"
PART_MARK = OWN_MARK + "part#"
CORRECTS_LAST_MARK = 100  # added to a part's number: the mark before this one should have named this part
SITE_MARK = OWN_MARK + "site#"
LOOKUP_MARK = OWN_MARK + "lookup"  # time spent finding a line, which the job doesn't otherwise spend

# An upload from pageable memory is staged: one that fits the driver's buffer returns without waiting.
STAGED_BYTES = 2 << 20
# A launch that takes this long, while the device is this far behind, was waiting for room in the queue.
SLOW_CALL_US, BACKLOG_US = 40.0, 200.0


class Role(IntEnum):
    IGNORED = 0
    # On the host.
    STEP = auto()
    FETCH = auto()
    WORKER_FETCH = auto()
    OPTIMIZER = auto()
    ANNOTATION = auto()
    HOST_COLLECTIVE = auto()
    PART_MARK = auto()
    SITE_MARK = auto()
    LOOKUP = auto()
    OP = auto()
    BACKWARD = auto()
    PYTHON = auto()
    MODULE = auto()
    # Calls into the device's runtime.
    CALL = auto()
    LAUNCH = auto()
    GRAPH_LAUNCH = auto()
    COPY = auto()
    BLOCKING_COPY = auto()
    STREAM_SYNC = auto()
    DEVICE_SYNC = auto()
    EVENT_SYNC = auto()
    EVENT_RECORD = auto()
    STREAM_WAIT = auto()
    MALLOC = auto()
    FREE = auto()
    HOST_ALLOC = auto()
    HOST_FREE = auto()
    # Work on the device.
    KERNEL = auto()
    COLLECTIVE = auto()
    DEVICE_COPY = auto()
    UPLOAD = auto()
    PAGEABLE_UPLOAD = auto()
    DOWNLOAD = auto()
    PAGEABLE_DOWNLOAD = auto()
    # Neither.
    SYNC_RECORD = auto()
    KERNEL_LOADING = auto()


HOST_ROLES = (Role.STEP, Role.HOST_FREE)
CALL_ROLES = (Role.CALL, Role.HOST_FREE)
DEVICE_ROLES = (Role.KERNEL, Role.PAGEABLE_DOWNLOAD)
SYNC_ROLES = (Role.STREAM_SYNC, Role.DEVICE_SYNC, Role.EVENT_SYNC)
ALLOCATOR_ROLES = (Role.MALLOC, Role.FREE, Role.HOST_ALLOC, Role.HOST_FREE)


@dataclass(frozen=True, slots=True)
class Frame:
    """A Python function as the profiler names it: its line is where it is defined."""

    file: str
    line: int
    function: str


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    role: Role
    number: int | None = None  # of a step, part or site
    frame: Frame | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    """Spans sorted by start, enclosing ones first."""

    labels: list[Label]
    stacks: list[tuple[Frame, ...]]  # innermost frame first
    label: Array
    role: Array
    lane: Array  # a host thread, or a device's stream
    start: Array
    end: Array
    link: Array  # a call's or device span's correlation, an operation's sequence number, or -1
    detail: Array  # a copy's bytes, an operation's stack, the recording call of an awaited event, or -1
    lane_process: list[int | str]  # by lane: its host process, or the GPU that a stream is on
    device: str | None = None
    compute_major: int | None = None
    rank: int | None = None
    world_size: int | None = None
    caveats: tuple[str, ...] = ()

    def rows(self, first: Role, last: Role | None = None) -> Array:
        """The rows with that role, or with a role from `first` to `last`."""
        return np.flatnonzero((self.role >= first) & (self.role <= (last or first)))

    def name(self, row: int) -> str:
        return self.labels[int(self.label[row])].name


def merge_spans(start: Array, end: Array) -> tuple[Array, Array]:
    """The union of spans that are sorted by start."""
    if not len(start):
        return start, end
    reach = np.maximum.accumulate(end)
    opens = np.flatnonzero(np.r_[True, start[1:] > reach[:-1]])
    return start[opens], reach[np.r_[opens[1:] - 1, len(start) - 1]]


def covered_until(start: Array, end: Array, times: Array) -> Array:
    """For each time, how much of what came before it the spans cover."""
    start, end = merge_spans(start, end)
    if not len(start):
        return np.zeros(len(times))
    last = np.maximum(np.searchsorted(start, times, side="right") - 1, 0)
    before = np.r_[0.0, np.cumsum(end - start)]
    return np.asarray(before[last] + np.clip(times - start[last], 0, (end - start)[last]))
