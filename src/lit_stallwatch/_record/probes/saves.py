"""Times each `torch.save` as a checkpoint, and notes its line."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lit_stallwatch._model.samples import Line, SavedAt
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.probe import Probe, Stage
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.patches import Patches

# Saving inside these is already counted as a checkpoint, or is a dataset's own caching.
_LEFT_ALONE = (Part.CHECKPOINT, Part.DATA_WAIT)


class SaveTimer(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._thread, self._patches = threading.get_ident(), Patches()
        self._ms: dict[Line, float] = defaultdict(float)
        self._region = stage.region(Part.CHECKPOINT)
        self._patches.wrap(*torch_internals.SAVE_WRITER, lambda open_writer: partial(self._open, open_writer))

    def save(self) -> None:
        for line, ms in self._ms.items():
            if (line := self.stage.sites.complete(line)).is_users:
                self.stage.output.add(SavedAt(line, ms))

    def close(self) -> None:
        self._patches.close()

    after_fork = close

    def _open(self, open_writer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        writer = open_writer(*args, **kwargs)
        is_the_loops = threading.get_ident() == self._thread and self.stage.timer.running[0] not in _LEFT_ALONE
        return self._timed(writer) if is_the_loops else writer

    @contextmanager
    def _timed(self, writer: Any) -> Iterator[Any]:
        began = time.perf_counter()
        with self._region, writer as opened:
            yield opened
        try:
            sites, ms = self.stage.sites, (time.perf_counter() - began) * 1e3
            if line := next((each for each in stack_of(self._thread) if sites.is_users(each.module, each.file)), None):
                self._ms[line] += ms
        except Exception as error:
            self.stage.fail(error)
