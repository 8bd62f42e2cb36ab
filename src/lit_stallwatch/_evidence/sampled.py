"""What samples of Python show of one loop."""

from dataclasses import dataclass, field, replace

import numpy as np

from lit_stallwatch._evidence.batch_profile import BatchProfile, profile_batches
from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.host_lines import HostWork, find_host_work, trace_times
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.op_loops import OpLoop, UntracedLoop, find_op_loops, find_untraced_loops
from lit_stallwatch._evidence.rare_lines import RareWork, find_rare_work
from lit_stallwatch._evidence.spots import Sample, read_samples, total_ms
from lit_stallwatch._evidence.traced_window import TracedWindow
from lit_stallwatch._model.journal import RankJournal
from lit_stallwatch._model.samples import LoaderProfile, LoopSamples, SpikeSamples
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._model.trace import Trace
from lit_stallwatch._replay.host import EVENT_US_RANGE
from lit_stallwatch._replay.replay import Replay


@dataclass(frozen=True, slots=True)
class Sampled:
    """Empty for a trace file, and for a loop that had no window."""

    samples: list[Sample] = field(default_factory=list)  # of the loop's own thread, in its latest window
    steps: int = 1  # that those cover
    crowding: float = 1.0  # how much longer that thread's work took, for want of a core
    batches: BatchProfile | None = None
    host_work: list[HostWork] = field(default_factory=list)
    op_loops: list[OpLoop] = field(default_factory=list)
    untraced_loops: list[UntracedLoop] = field(default_factory=list)
    # Where the steps keep growing, `samples` are the first window's. These are the last one's, scaled to one step.
    grown: list[Sample] = field(default_factory=list)
    in_spikes: list[Sample] = field(default_factory=list)  # from the slow parts of unusually slow steps
    rare_work: list[RareWork] = field(default_factory=list)


def read_sampled(
    journal: RankJournal,
    loop: LoopTimes,
    fetches: FetchTimes,
    traced: TracedWindow | None,
    replay: Replay | None,
    compute: Compute,
) -> Sampled:
    name, found = loop.entry.name, _in_slow_steps(journal, loop)
    windows = [each for each in journal.entries(LoopSamples) if each.loop == name and each.steps > 0]
    if not windows:
        return found
    window = windows[0 if loop.growth else -1]
    if loop.growth and len(windows) > 1:
        found = replace(found, grown=[each.scaled(1 / windows[-1].steps) for each in read_samples(windows[-1].samples)])
    samples, facts = read_samples(window.samples), journal.latest(LoaderProfile, name)
    found = replace(found, samples=samples, steps=window.steps, crowding=window.samples.crowding)
    if not (traced and traced.entry.first_step == window.first_step and traced.steps and samples):
        untraced = find_untraced_loops(journal, loop, samples, found.crowding)
        return replace(found, batches=profile_batches(window, samples, facts, fetches), untraced_loops=untraced)
    times = trace_times(traced.entry, traced.layout, samples)
    unprofiled = _fetches_without_profiler(samples, times, traced.trace, fetches.host_ms * window.steps)
    found = replace(found, batches=profile_batches(window, unprofiled, facts, fetches))
    work = find_host_work(traced.trace, traced.layout, traced.steps, samples, times, on_cpu=loop.entry.device == "cpu")
    loops = find_op_loops(journal, compute, replay, samples, times)
    work, rare = _each_line_once(loop, work, found.rare_work)
    return replace(found, host_work=work, rare_work=rare, op_loops=loops)


def _in_slow_steps(journal: RankJournal, loop: LoopTimes) -> Sampled:
    stretches = {each.stretch: each for each in journal.entries(SpikeSamples) if each.loop == loop.entry.name}.values()
    slow = [sample for each in stretches for sample in read_samples(each.samples)]
    usual = [sample for each in stretches for sample in read_samples(each.usual)]
    parts = {part for each in stretches for part in each.excess_ms}
    excess_ms = {part: sum(each.excess_ms.get(part, 0) for each in stretches) for part in parts}
    spikes = [spike for each in stretches for spike in each.spikes]
    counted = {count.location for each in journal.sync_counts if not each.simulated for count in each.counts}
    syncs = [journal.call_sites[number] for number in counted]
    return Sampled(in_spikes=slow, rare_work=find_rare_work(loop, slow, usual, excess_ms, spikes, syncs))


def _each_line_once(
    loop: LoopTimes, in_window: list[HostWork], in_spikes: list[RareWork]
) -> tuple[list[HostWork], list[RareWork]]:
    """A rare line may fall in the window, and a line of every step is slower in some. The larger cost is kept."""
    every_step_ms = {work.spots[0].line: work.every_step_ms for work in in_window}
    rare = [work for work in in_spikes if loop.mean(work.lost_ms) >= every_step_ms.get(work.spots[0].line, 0)]
    rare_lines = [work.spots[0].line for work in rare] + [
        spot.line
        for work in rare
        for spot in work.spots[1:]
        if loop.mean(work.lost_ms) * spot.ms / total_ms(work.spots) >= every_step_ms.get(spot.line, 0)
    ]
    return [work for work in in_window if work.spots[0].line not in rare_lines], rare


def _fetches_without_profiler(samples: list[Sample], times: Array, trace: Trace, measured_ms: float) -> list[Sample]:
    """The profiler slows a dataset's tiny tensor operations, and nothing else. What it has added is taken off those."""
    fetching, ms = np.array([[each.stack.part == Part.DATA_WAIT, each.ms] for each in samples]).T
    events = fetching * (np.searchsorted(trace.start, times) - np.searchsorted(trace.start, times - ms * 1e3))
    event_ms = np.clip(((ms * fetching).sum() - measured_ms) / max(events.sum(), 1), 0, EVENT_US_RANGE[1] / 1e3)
    shares = np.maximum(1 - event_ms * events / np.maximum(ms, 1e-9), 0)
    return [each.scaled(share) for each, share in zip(samples, shares.tolist(), strict=True)]
