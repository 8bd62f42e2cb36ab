"""The latest steps, in memory that outlives the job's process. The journal gets them only about once a second."""

import mmap
import os
import struct
import tempfile

import numpy as np

from lit_stallwatch._model.steps import DEVICE, FLAGS, HOST, LOOP, NUMBER, PROFILED, WIDTH, Array, Part

_COUNT = struct.Struct("=q")  # of the run's steps so far
_STEP = struct.Struct("=3d")  # its loop, its place on the logger's step axis, and its seconds
_RING_STEPS = 4096  # four times the most that wait for the journal
_BYTES = _COUNT.size + _RING_STEPS * _STEP.size


class LastSteps:
    """A ring, in a file that has no name. Another process is given `file`."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file = os.memfd_create("stallwatch")
        else:
            with tempfile.TemporaryFile() as file:
                self.file = os.dup(file.fileno())
        os.write(self.file, bytes(_BYTES))  # a mapped page for which there is no room would kill the job
        self._memory, self._count = mmap.mmap(self.file, _BYTES), 0

    def count_from(self, steps: int) -> None:
        """The journal has that many already."""
        self._count = steps
        _COUNT.pack_into(self._memory, 0, steps)

    def add(self, loop: int, axis: int, seconds: float) -> None:
        _STEP.pack_into(self._memory, _COUNT.size + self._count % _RING_STEPS * _STEP.size, loop, axis, seconds)
        self._count += 1
        _COUNT.pack_into(self._memory, 0, self._count)


def rows_after(file: int, steps: int) -> Array:
    """Rows for the steps that followed the run's first `steps`. Their parts are not known, so no mean has them."""
    data = os.pread(file, _BYTES, 0)
    (count,) = _COUNT.unpack_from(data)
    ring = np.frombuffer(data, np.float64, offset=_COUNT.size).reshape(_RING_STEPS, -1)
    loops, axis, seconds = ring[np.arange(max(steps, count - _RING_STEPS), count) % _RING_STEPS].T
    rows = np.zeros((len(loops), WIDTH), np.float32)
    rows[:, LOOP], rows[:, FLAGS], rows[:, NUMBER] = loops, PROFILED, axis + 1
    rows[:, DEVICE + Part.OTHER] = rows[:, HOST + Part.OTHER] = seconds * 1e3
    return rows
