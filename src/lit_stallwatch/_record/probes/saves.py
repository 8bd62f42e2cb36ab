"""Times each `torch.save` as a checkpoint, and notes its line."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lit_stallwatch._model.samples import Line, SavedAt
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.probe import Probe, Stage
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._torch import torch_internals

# Saving inside these is already counted as a checkpoint, or is a dataset's own caching.
_LEFT_ALONE = (Part.CHECKPOINT, Part.DATA_WAIT)


class SaveTimer(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._ms: dict[Line, float] = defaultdict(float)
        self._region = stage.region(Part.CHECKPOINT)
        stage.patches.around(*torch_internals.SAVE_WRITER, self._open)

    def save(self) -> None:
        for line, ms in self._ms.items():
            if (line := self.stage.sites.complete(line)).is_users:
                self.stage.output.add(SavedAt(line, ms))

    def _open(self, open_writer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        writer = open_writer(*args, **kwargs)
        is_the_loops = threading.get_ident() == self.stage.thread and self.stage.timer.running[0] not in _LEFT_ALONE
        return self._timed(writer) if is_the_loops else writer

    @contextmanager
    def _timed(self, writer: Any) -> Iterator[Any]:
        began = time.perf_counter()
        with self._region, writer as opened:
            yield opened
        self.stage.safely(self._note_line, (time.perf_counter() - began) * 1e3)

    def _note_line(self, ms: float) -> None:
        if lines := self.stage.sites.users_lines(stack_of(self.stage.thread)):
            self._ms[lines[0]] += ms
