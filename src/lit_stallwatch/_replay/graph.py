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

    READ = "read"  # a value comes back
    UPLOAD = "upload"
    EXPLICIT = "explicit"
    DEVICE_MEMORY = "device memory"
    PINNED_MEMORY = "pinned memory"


ALLOCATIONS = (Wait.DEVICE_MEMORY, Wait.PINNED_MEMORY)


@dataclass(slots=True)
class Work:
    index: int
    stream: int
    us: float
    gap_us: float  # between the last work that it waits for and it, when it is already queued
    pinned_us: float  # with pinned memory and a fix; otherwise the same as `us`
    after: tuple[int, ...] = ()  # work on other streams


@dataclass(slots=True)
class Action:
    """Host time, then perhaps a launch, then perhaps a wait."""

    step: int
    part: int
    host_us: float
    events: float  # that the profiler recorded in that time, each at a cost
    context: Context | None = None
    call: str | None = None
    work: Work | None = None
    wait: Wait | None = None
    streams: tuple[int, ...] = ()  # waited for, whole
    awaited: tuple[int, ...] = ()  # work waited for
    tail_us: float = 0.0  # the call's own time, once the device has let it go
    traced_wait_us: float = 0.0
    bytes: int = 0
    pageable: bool = False
    stall: int = -1  # the actions of one stall are fixed together


@dataclass(slots=True)
class Graph:
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    works: int = 0
    streams: int = 0
    main_stream: int = 0
    latency_us: float = 0.0  # from a launch's return to its kernel's start on an idle stream
    looped: bool = True  # False for a trace with no steps, which is run once
