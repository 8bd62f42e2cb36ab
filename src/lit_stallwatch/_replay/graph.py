"""The replay's input: one host timeline of actions, the device work that they queue, and what each waits for.

host     --launch--launch--[sync.........]--fetch------launch--
stream 7     [kernel][kernel...........]                 [kernel]
stream 9                 [all-reduce]    <- `after` the first kernel
"""

from dataclasses import dataclass, field
from enum import Enum

from lit_stallwatch._replay.context import Context


class Wait(Enum):
    """Why the host can't go on."""

    READ = "read"  # a value is read back from the device
    UPLOAD = "upload"
    EXPLICIT = "explicit"
    DEVICE_MEMORY = "device memory"
    PINNED_MEMORY = "pinned memory"


ALLOCATIONS = (Wait.DEVICE_MEMORY, Wait.PINNED_MEMORY)


@dataclass(slots=True)
class Work:
    """A kernel, a copy or a whole CUDA graph, as it runs on one stream."""

    index: int
    stream: int
    us: float
    gap_us: float  # the idle time before it starts, if it is already queued when the work that it waits for ends
    pinned_us: float  # its duration once the copy uses pinned memory; equal to `us` for any other work
    after: tuple[int, ...] = ()  # the work on other streams that must end first


@dataclass(slots=True)
class Action:
    """A stretch of host time, which may be followed by a launch, and then by a wait."""

    step: int
    part: int
    host_us: float
    events: float  # how many events the profiler recorded in `host_us`, each of which slowed the host
    context: Context | None = None
    call: str | None = None
    work: Work | None = None
    wait: Wait | None = None
    streams: tuple[int, ...] = ()  # the streams whose queued work it waits for
    awaited: tuple[int, ...] = ()  # the single pieces of work that it waits for
    tail_us: float = 0.0  # the time that the call still takes after the awaited work has ended
    traced_wait_us: float = 0.0
    bytes: int = 0
    pageable: bool = False
    row: int = -1  # of its call, in the trace
    end_us: float = 0.0  # when its host time ended, in the trace
    stall: int = -1  # the stall that it belongs to, or -1; the actions of one stall are fixed together


@dataclass(slots=True)
class Graph:
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    works: int = 0
    streams: int = 0
    main_stream: int = 0
    latency_us: float = 0.0  # from a launch's return to its kernel's start on an idle stream
    looped: bool = True  # False for a trace with no steps, which is run once
