"""A run that has been asked for, and its processes once it has started."""

import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from lit_stallwatch._script.contain.cut_run import CutRun
from lit_stallwatch._script.trial import edited_source, record
from lit_stallwatch._script.trial.record import Plan
from lit_stallwatch._source.variant import Variant


@dataclass(frozen=True)
class Asked:
    variant: Variant
    steps: int
    plan: Plan
    resumes: bool  # it finds the outputs that have been set apart
    step_files: tuple[str, ...]  # whose periodic tests a rehearsal that hurries makes come true sooner
    may_fork: bool

    @classmethod
    def of(
        cls,
        variant: Variant,
        steps: int,
        *,
        resumes: bool = False,
        step_files: Iterable[str] = (),
        may_fork: bool = True,
        **plan: Any,
    ) -> "Asked":
        return cls(variant, steps, Plan(**plan), resumes, tuple(step_files), may_fork)

    @property
    def needs_quiet(self) -> bool:
        """As the time of its steps counts."""
        return not (self.plan.check or self.plan.rehearsal)


class Running(ExitStack):
    """Closing it ends its processes. One that `waits` stops before its training, until it is let go."""

    def __init__(self, asked: Asked, run: CutRun, *, waits: bool, spared_imports_ms: float, others_s: float) -> None:
        super().__init__()
        self.asked, self.run, self.waits, self.spared_imports_ms = asked, run, waits, spared_imports_ms
        self.others_processor_s = others_s  # as it began
        self.has_had_company = False
        self._began_s = time.monotonic()
        self._idle_since_s: float | None = None
        self._processor_s_until_idle = 0.0

    @property
    def took_s(self) -> float:
        """Without the time for which it has stood idle."""
        return time.monotonic() - self._began_s

    @property
    def is_idle(self) -> bool:
        """It was seen to wait, or to be over."""
        return self._idle_since_s is not None

    @property
    def is_waiting(self) -> bool:
        return self.run.request.is_marked(record.WAITING) and not self.run.is_over

    @property
    def has_waited(self) -> bool:
        """Otherwise its steps may have shared the machine."""
        return self.run.request.is_marked(record.WAITING)

    @property
    def until_waiting_ms(self) -> float:
        return (self.marked_ns(record.WAITING) - self.marked_ns(edited_source.FILE)) / 1e6 + self.spared_imports_ms

    @property
    def cores_while_waiting(self) -> float:
        if not (self._idle_since_s and self.is_waiting):
            return 0.0
        return (self._processor_s() - self._processor_s_until_idle) / (time.monotonic() - self._idle_since_s)

    @property
    def waited_ms(self) -> float:
        if not self.run.request.is_marked(record.WAITING):
            return 0.0
        return max(self.marked_ns(record.LET_GO) - self.marked_ns(record.WAITING), 0) / 1e6

    def marked_ns(self, name: str) -> int:
        """0 if its scratch folder has no such file."""
        return Path(self.run.request.scratch, name).stat().st_mtime_ns if self.run.request.is_marked(name) else 0

    def look(self) -> None:
        """Notes whether it has come to be idle. Any processes that outlive it are ended."""
        if is_over := self.run.is_over:
            self.run.end()
        if (is_over or self.is_waiting) and not self.is_idle:
            self._idle_since_s, self._processor_s_until_idle = time.monotonic(), self._processor_s()

    def take_its_turn(self) -> None:
        self._began_s += time.monotonic() - (self._idle_since_s or time.monotonic())
        if self.waits:
            self.run.request.mark(record.LET_GO)

    def _processor_s(self) -> float:
        with suppress(psutil.Error):
            root = psutil.Process(self.run.process.pid)
            return sum(sum(each.cpu_times()[:4]) for each in (root, *root.children(recursive=True)))
        return 0.0
