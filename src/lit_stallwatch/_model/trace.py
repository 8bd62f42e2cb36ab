"""A profiler trace as columns, one row per span. Times are in microseconds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal

import numpy as np

from lit_stallwatch._model.steps import Array, Part

# The spans that a live run adds to its own windows.
STEP_MARK = "ProfilerStep#"
FETCH_MARK = "enumerate(DataLoader)#StallWatch.__next__"
OWN_MARK = "stallwatch::"
PART_MARK = OWN_MARK + "part#"
# Added to a part's number to say that the previous mark should have named this part. Saved traces contain it.
CORRECTS_LAST_MARK = 100
SITE_MARK = OWN_MARK + "site#"
LOOKUP_MARK = OWN_MARK + "lookup"  # time spent finding a line, which the job doesn't otherwise spend

# CUDA copies an upload from pageable memory through a buffer in the driver, and returns without waiting if it fits.
# This is an estimate of that buffer's size.
STAGED_BYTES = 2 << 20
# A launch that takes SLOW_CALL_US, while the device is BACKLOG_US behind, was waiting for room in the launch queue.
SLOW_CALL_US, BACKLOG_US = 40.0, 200.0


class Role(IntEnum):
    """What a span is. The order matters, as roles are selected by range."""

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
    # Spans that are neither host time nor device work.
    SYNC_RECORD = auto()
    KERNEL_LOADING = auto()


# These three are ranges: the first and the last role, as `Trace.rows` takes them.
HOST_ROLES = (Role.STEP, Role.HOST_FREE)
CALL_ROLES = (Role.CALL, Role.HOST_FREE)
DEVICE_ROLES = (Role.KERNEL, Role.PAGEABLE_DOWNLOAD)
# These two list every role.
SYNC_ROLES = (Role.STREAM_SYNC, Role.DEVICE_SYNC, Role.EVENT_SYNC)
ALLOCATOR_ROLES = (Role.MALLOC, Role.FREE, Role.HOST_ALLOC, Role.HOST_FREE)


@dataclass(frozen=True, slots=True)
class Frame:
    """A Python function as the profiler names it. `line` is where the function is defined, not where it was running."""

    file: str
    line: int
    function: str


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    role: Role
    number: int | None = None  # the number of a step, a part or a call site, for the spans that mark one
    frame: Frame | None = None
    owner: str | None = None  # the class of an optimizer
    part: Part | None = None  # that the user's own range is named for
    needs_gpu: bool = False  # no job on a CPU has such a span
    # Of torch.compile: a function that it has rewritten, the backward pass of a graph, or the call of a graph's code.
    compiled: Literal["region", "backward", "graph"] | None = None


@dataclass(frozen=True, slots=True)
class Inputs:
    """The arguments of an operator, as `record_shapes=True` gives them."""

    sizes: tuple[tuple[int, ...], ...]  # empty for what is no tensor
    dtypes: tuple[str | None, ...]  # such as "float32"; None for what is no tensor
    values: tuple[tuple[int, ...], ...]  # of a whole number, a bool or a list of them; empty for anything else
    listed: int = 0  # the elements of the tensors in its lists, such as those that `cat` joins


@dataclass(frozen=True, slots=True)
class Trace:
    """A trace's spans, as one array per field. They are sorted by start, with an enclosing span before those in it."""

    labels: list[Label]
    stacks: list[tuple[Frame, ...]]  # innermost frame first
    label: Array
    role: Array
    lane: Array  # a host thread, or a device's stream
    start: Array
    end: Array
    link: Array  # the correlation id of a call or device span, the sequence number of an operation, or -1
    # For a copy, its bytes. For an operation, its index in `stacks`. For a wait on an event, the correlation id of the
    # call that recorded the event. Otherwise -1.
    detail: Array
    lane_process: list[int | str]  # for each lane, its host process, or the GPU that the stream is on
    device: str | None = None
    compute_major: int | None = None
    compute_minor: int | None = None
    multiprocessors: int | None = None
    inputs: Array | None = None  # for each row, the number to give `read_inputs`
    read_inputs: Callable[[int], Inputs | None] = lambda _: None
    rank: int | None = None
    world_size: int | None = None
    caveats: tuple[str, ...] = ()
    is_cut_short: bool = False

    def rows(self, first: Role, last: Role | None = None) -> Array:
        """Returns the rows whose role is `first`, or lies between `first` and `last` inclusive."""
        return np.flatnonzero((self.role >= first) & (self.role <= (last or first)))

    def inputs_of(self, row: int) -> Inputs | None:
        return None if self.inputs is None else self.read_inputs(int(self.inputs[row]))

    def name(self, row: int) -> str:
        return self.labels[int(self.label[row])].name
