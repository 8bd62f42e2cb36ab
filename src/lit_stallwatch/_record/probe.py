"""What a session keeps of each loop while it runs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from lit_stallwatch._model.journal import LoopEntry, SyncCount, SyncCounts
from lit_stallwatch._record.probes.profiler.schedule import LoopPlan, Schedule, SlowdownAlarm


@dataclass(slots=True)
class Tally:
    """Syncs by (location, part) and step, from `first_step` up to `end`."""

    first_step: int
    end: int
    simulated: bool
    steps: int = 0
    crowded: bool = False
    counts: dict[tuple[int, int], Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def census(self, loop: str) -> SyncCounts:
        counts = [SyncCount(*key, list(times), list(times.values())) for key, times in list(self.counts.items())]
        return SyncCounts(loop, self.first_step, self.steps, counts, self.simulated)


@dataclass(slots=True, eq=False)
class LoopState:
    number: int
    entry: LoopEntry
    schedule: Schedule
    plan: LoopPlan = field(default_factory=LoopPlan)
    alarm: SlowdownAlarm = field(default_factory=SlowdownAlarm)
    tally: Tally | None = None
    steps: int = 0  # begun so far
    windows: int = 0
    settled_from: int = 0  # the steps just after a window are not typical either
    wake_at: int = 0  # until this step, only the timer has work to do
    fresh: bool = True  # the next step is the first of an epoch

    @property
    def starts_workers(self) -> bool:
        """The wait for an epoch's first batch from workers is their start-up, and no part of a step."""
        return self.fresh and self.entry.workers > 0
