"""All that is known of one loop. A journal and a trace file each give one, and the rules read nothing else."""

from dataclasses import dataclass, field

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.sampled import Sampled
from lit_stallwatch._evidence.sync_rates import SyncRate
from lit_stallwatch._evidence.trace_analysis import TraceAnalysis
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._model.journal import RankJournal
from lit_stallwatch._model.report import Loop
from lit_stallwatch._model.steps import Array


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    times: LoopTimes
    fetches: FetchTimes
    traced: TraceAnalysis  # empty where the loop has no trace of GPU work
    figures: Loop  # as the report shows them, with no verdict yet
    min_saving: float
    # What a millisecond in each step comes to: as a share of the whole run, and of this loop's own time.
    run_share_per_ms: float
    loop_share_per_ms: float
    caveats: list[str]
    window_share: float = 1.0  # of the steps, those that the window stands for: only the later ones after a slowdown
    sound: bool = True  # the step times can be trusted
    complete: bool = True  # the cost of every stall that was seen is known
    threads_lack_cores: bool = False  # on a CPU, so that any operator may be slow
    journal: RankJournal | None = None  # for the process's facts, and any probe's own entries. A trace file has none
    untraced_syncs: list[SyncRate] = field(default_factory=list)  # counted, but in no window
    code: UserCode = field(default_factory=UserCode)
    sampled: Sampled = field(default_factory=Sampled)
    compute: Compute = field(default_factory=Compute)
    communication_ms: Array | None = None  # in a step, by part: collectives that nothing overlaps
    shared_workers: int | None = None  # advised for another loop, whose loader has the same setting as this one's
    first_use_ms: dict[str, float] = field(default_factory=dict)  # slow runtime calls during start-up, by purpose

    @property
    def warn_ms(self) -> float:
        """The saving in each step that is worth a warning."""
        return self.min_saving / max(self.run_share_per_ms, 1e-12)
