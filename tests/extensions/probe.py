"""A new probe. Such a file goes in `_record/probes/`, and its class in `PROBES` there.

A rule reads its entries with `evidence.journal.entries(Threads)`, so the struct itself belongs in `_model`, which
imports no torch. A reader that doesn't know an entry skips it.
"""

import threading

from msgspec import Struct

from lit_stallwatch._record.probe import NextCall, Probe


class Threads(Struct, tag=True):
    step: int
    count: int


class ThreadCounter(Probe):
    def step(self, loop):
        if loop.steps % 100 == 0:
            self.stage.output.add(Threads(loop.steps, threading.active_count()))
        return NextCall(next_step=(loop.steps // 100 + 1) * 100)
