"""The always-on record: one row per step, or per gap between steps."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MIB = 1 << 20  # bytes
# What told a loop's steps: a Trainer's hooks; `watch.steps()` or `watch.step()`; or, under `stallwatch run`, batches
# from a DataLoader, an optimizer's steps, or the calls of the outermost module.
StepsFrom = Literal["trainer", "watcher", "loader", "optimizer", "module"]


class Part(IntEnum):
    DATA_WAIT = 0
    TRANSFER = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4
    CALLBACKS = 5
    LOGGING = 6
    CHECKPOINT = 7
    OTHER = 8

    @property
    def key(self) -> str:
        return self.name.lower()


PART_KEYS = tuple(part.key for part in Part)
COMPUTE = (Part.FORWARD, Part.BACKWARD, Part.OPTIMIZER)

# A row's columns, all float32, times in milliseconds. They are a stored format: only ever add at the end.
LOOP = 0  # the loop's number
FLAGS = 1  # the bits below
DEVICE = 2  # one column per part, on the device's clock; a copy of the host's where there is none
HOST = DEVICE + len(Part)  # one column per part, on the host's clock
RETRIES = HOST + len(Part)  # allocator retries
POWER = RETRIES + 1  # as a share of the GPU's limit; 0 where it was not read
TIMING = POWER + 1  # what timing the step took of the host's time, spread over its parts; 0 with no device clock
# Memory as the step began, in MiB; 0 where it was not read: the device's in use, its peak so far, and the host's.
ALLOCATED, PEAK, RESIDENT = TIMING + 1, TIMING + 2, TIMING + 3
NUMBER = RESIDENT + 1  # the step's place on the logger's step axis, plus 1; 0 where that is not known
WIDTH = NUMBER + 1

# Bits of FLAGS.
GAP = 1  # no step: the time between two epochs or loops. Its loop is the one that follows.
PROFILED = 2  # left out of the means: slowed by a window or by looking for lines, or not timed whole
PAUSE = 4  # a gap that is not the job's steady cost: start-up, shut-down, or our own work
FIRST = 8  # the first step of an epoch
OURS = 16  # a pause for our own work

# A row of the sparse cost table is (row, name, part, milliseconds). A named region's time is on the device's
# clock. These three names are pauses of the host, and their time is on the host's.
GC = "garbage collection"
COMPILE = "torch.compile"
OWN = "StallWatch"
HOST_PAUSES = (GC, COMPILE, OWN)
NAMED_FLOOR_MS = 0.25  # a named region is stored only in the rows where it takes this long
NOT_A_PAUSE = "\0"  # stored before the name of a region that the user has given one of those names


@dataclass(frozen=True, slots=True)
class Cost:
    """Time that went to one named cause, in the rows where there was any."""

    name: str
    part: Part
    rows: Array
    ms: Array
    is_pause: bool = False


@dataclass(frozen=True, slots=True)
class StepTable:
    values: Array
    costs: tuple[Cost, ...]

    @property
    def device_ms(self) -> Array:
        return self.values[:, DEVICE : DEVICE + len(Part)]

    @property
    def host_ms(self) -> Array:
        return self.values[:, HOST : HOST + len(Part)]

    def flagged(self, flags: int) -> Array:
        return np.asarray(self.values[:, FLAGS].astype(np.int32) & flags != 0)
