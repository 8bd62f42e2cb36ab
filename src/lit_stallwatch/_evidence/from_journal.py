"""The evidence for each loop of one rank of a live run, from its journal and its windows."""

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._evidence.batch_profile import batch_interval_ms
from lit_stallwatch._evidence.communication import communication_by_part
from lit_stallwatch._evidence.compute import Compute, read_compute
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.fetch_times import FetchTimes, measure_fetches
from lit_stallwatch._evidence.figures import figures_of, slowest_steps, with_communication
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.sampled import Sampled, read_sampled
from lit_stallwatch._evidence.stalls import WindowLines
from lit_stallwatch._evidence.sync_rates import count_syncs
from lit_stallwatch._evidence.syncs import SyncFixes
from lit_stallwatch._evidence.throughput import samples_in_step, tokens_in_step, with_rates, with_utilization
from lit_stallwatch._evidence.trace_analysis import TraceAnalysis, analyse_steps
from lit_stallwatch._evidence.traced_window import TracedWindow
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._model.journal import LoopEntry, RankJournal, WindowEntry
from lit_stallwatch._model.samples import LoaderProfile, LoopSamples
from lit_stallwatch._model.settings import Settings, SettingSources
from lit_stallwatch._model.steps import GAP, LOOP, PAUSE, Part
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.changes import READY_FETCHES
from lit_stallwatch._replay.replay import UnprofiledTimes
from lit_stallwatch._replay.traced_times import observe
from lit_stallwatch._statistics import SLOW_RATIO

_STEPS_NEAR_WINDOW, _GROWING_STEPS_NEAR_WINDOW = 200, 16  # against which its replay is checked
_MIN_POWER_READING_MS = 200.0  # ten of the driver's power samples
_MIN_GAIN_TO_RAISE_POWER = 0.1  # of a step


def evidence_of(journal: RankJournal, latest: dict[str, TracedWindow], fixes: SyncFixes) -> list[Evidence]:
    present = set(journal.table.values[~journal.table.flagged(GAP), LOOP].astype(int).tolist())
    entries = [_with_seen_loader(journal, entry) for entry in journal.loops]
    loops = [LoopTimes(journal.table, number, entry) for number, entry in enumerate(entries) if number in present]
    return [_evidence(journal, loop, latest.get(loop.entry.name), loops, fixes) for loop in loops]


def _with_seen_loader(journal: RankJournal, entry: LoopEntry) -> LoopEntry:
    """The DataLoader that the time goes to may be hidden in a generator, or be a second one inside the step."""
    seen = journal.latest(LoaderProfile, entry.name)
    if not seen or (entry.loader and entry.loader.restarts_each_step):
        return entry
    return replace(entry, loader=seen.loader)


def _evidence(
    journal: RankJournal, loop: LoopTimes, window: TracedWindow | None, loops: list[LoopTimes], fixes: SyncFixes
) -> Evidence:
    run_ms = sum(each.wall_ms for each in loops if each.entry.stage == loop.entry.stage)
    entry, header, share_per_ms = loop.entry, journal.header, loop.steps / max(run_ms, 1e-9)
    stretches = [each for each in journal.sync_counts if each.loop == entry.name]
    rates = count_syncs(stretches, journal.call_sites, fixes.key_of)
    synced = dict.fromkeys(journal.call_sites[count.location] for each in stretches for count in each.counts)
    steady = [each for each in synced if (fixes.key_of(each), each.deferred) in rates]
    others = next(reversed(journal.entries(SettingSources)), SettingSources({}))
    code = UserCode(journal.sources, steady, entry, header.versions, others)
    spans = [_with_warm_up(each, loop) for each in journal.windows if each.loop == entry.name]
    # The loop pauses as a window closes, so each worker has a batch waiting afterwards.
    rested = [step for _, end in spans for step in range(end, min(end + entry.workers, loop.steps))]
    fetches = measure_fetches(loop, loop.host[rested, Part.DATA_WAIT], has_workers=entry.workers > 0)

    traced = TraceAnalysis()
    if window and entry.device_clock:
        lines = WindowLines(journal.call_sites, window.entry, rates, window.steps, code, fixes.key_of)
        warn_share = header.min_saving / max(share_per_ms * loop.step_ms, 1e-9)
        traced = _analyse_window(journal, loop, window, lines, fetches, fixes, warn_share)

    compute = Compute()
    if window and (len(window.layout.work) or _computes_on_cpu(entry, window.trace)):
        settings = journal.latest(Settings, entry.name)
        compute = read_compute(window.trace, window.layout, window.steps, window.entry, journal.call_sites, settings)

    figures, caveats = figures_of(loop, traced, compute, spans, _pauses(journal, loop)), []
    communication = communication_by_part(loop, window, compute) if window and header.world_size > 1 else None
    if loop.trusted:
        figures = figures if communication is None else with_communication(figures, communication)
        samples = samples_in_step(journal, entry, compute)
        figures = with_rates(figures, samples, tokens_in_step(journal, entry, samples))
        figures = with_utilization(figures, compute)
    if not loop.trusted:
        caveats.append(
            f"Every step of the {entry.name} loop was start-up or slowed by StallWatch, so its times are too long."
        )
    elif entry.device_clock and not (len(window.layout.work) if window else header.rank):
        what = "loop's window holds no GPU work" if window else "loop had no window"
        caveats.append(f"The {entry.name} {what}, so the cost of its syncs and the GPU's idle time are unknown.")
    window_share = 1.0
    if window and loop.slower_from is not None and window.entry.first_step >= loop.slower_from:
        window_share = float(loop.mean(np.arange(loop.steps) >= loop.slower_from))
        caveats.append(
            f"Savings from the {entry.name} loop's window count only the steps since it became slower, at step "
            f"{loop.numbers[loop.slower_from]}."
        )
    sampled = read_sampled(journal, loop, fetches, window, traced.replay, compute)
    if threads_lack_cores := _threads_lack_cores(journal, entry, compute, sampled):
        caveats.append(
            f"The {entry.name} loop had a core for only {1 / sampled.crowding:.0%} of the time that it wanted one. "
            "Other programs or workers share its cores, which slows every operator: free the cores, or lower "
            "torch.set_num_threads."
        )
    return Evidence(
        times=loop,
        fetches=fetches,
        traced=traced,
        figures=replace(figures, run_share=min(loop.step_ms * share_per_ms, 1.0), slowest_steps=slowest_steps(loop)),
        min_saving=header.min_saving,
        run_share_per_ms=share_per_ms,
        loop_share_per_ms=loop.steps / max(loop.wall_ms, 1e-9),
        caveats=caveats,
        window_share=window_share,
        sound=loop.trusted,
        complete=not entry.device_clock or bool(traced.replay) or all(rate.rare for rate in rates.values()),
        journal=journal,
        untraced_syncs=[
            rate
            for (key, deferred), rate in rates.items()
            if not (traced.seen_backward if deferred else key in traced.seen)
        ],
        code=code,
        compute=compute,
        communication_ms=communication,
        sampled=sampled,
        threads_lack_cores=threads_lack_cores,
    )


def _computes_on_cpu(entry: LoopEntry, trace: Trace) -> bool:
    """Where the profiler has only missed the kernels, as it does on MPS, an operator's host time says nothing."""
    only_our_events = len(trace.rows(Role.EVENT_RECORD)) > 0 and not len(trace.rows(Role.LAUNCH))
    return entry.device == "cpu" or (entry.device_clock and only_our_events)


def _threads_lack_cores(journal: RankJournal, entry: LoopEntry, compute: Compute, sampled: Sampled) -> bool:
    """An operator's threads all wait for the one that has lost its core, which can slow any operator many times."""
    settings = journal.latest(Settings, entry.name)
    on_cpu = not compute.on_gpu if compute.operators else entry.device == "cpu"
    return on_cpu and settings is not None and settings.threads > 1 and sampled.crowding > SLOW_RATIO


def _analyse_window(
    journal: RankJournal,
    loop: LoopTimes,
    window: TracedWindow,
    lines: WindowLines,
    fetches: FetchTimes,
    fixes: SyncFixes,
    warn_share: float,
) -> TraceAnalysis:
    # The replay is checked against steps like the window's: near it, and with nothing else going on.
    rare = [rate.steps(loop) for rate in lines.rates.values() if rate.rare_for(len(lines.steps))]
    like, first = np.flatnonzero(loop.calm(np.any(rare, axis=0) if rare else None)), window.entry.first_step
    same_side = like[(like >= (loop.slower_from or 0)) == (first >= (loop.slower_from or 0))]
    like = same_side if len(same_side) else like
    most = _GROWING_STEPS_NEAR_WINDOW if loop.growth else _STEPS_NEAR_WINDOW
    near = like[np.argsort(np.abs(like - first), kind="stable")[:most]]
    timed = step_ms = None
    if loop.trusted and len(near) >= 2:
        metered_ms = loop.base[near].sum(axis=1) * (loop.power[near] > 0)
        power = (
            float(np.average(loop.power[near], weights=metered_ms))
            if metered_ms.sum() > _MIN_POWER_READING_MS
            else None
        )
        host_ms, device_ms = (ms[near].mean(axis=0, dtype=np.float64) for ms in (loop.host, loop.base))
        # Where workers set the pace, the timer's time would only be spent waiting for them.
        timing_ms = 0.0 if fetches.starved else float(loop.timing_ms[near].mean())
        workers_ms = batch_interval_ms(journal.latest(LoaderProfile, loop.entry.name)) or window.entry.workers_ms
        was_sampled = journal.latest(LoopSamples, loop.entry.name) is not None
        timed = UnprofiledTimes(host_ms, device_ms, power, True, timing_ms, workers_ms, was_sampled)
        step_ms = float(device_ms.sum())
    trace, layout = window.trace, window.layout
    found = analyse_steps(
        trace, layout, observe(trace, layout), lines.steps, fetches, fixes, step_ms, timed, lines, warn_share
    )
    if timed and timed.power is None and found.replay:
        gain_ms = found.replay.gain_ms(found.groups.all_removed | READY_FETCHES) + fetches.burst_ms
        if gain_ms > _MIN_GAIN_TO_RAISE_POWER * loop.step_ms:
            found.caveats.append(
                "The GPU's power draw is not known. If a fix takes it to its power limit, the saving will be smaller."
            )
    return found


def _with_warm_up(window: WindowEntry, loop: LoopTimes) -> tuple[int, int]:
    unslowed = np.flatnonzero(~loop.profiled[: window.first_step])
    return int(unslowed[-1]) + 1 if len(unslowed) else 0, window.first_step + len(window.sequence_starts)


def _pauses(journal: RankJournal, loop: LoopTimes) -> list[tuple[int, float, str]]:
    """What ran between two of the loop's steps, where anything did."""
    table = journal.table
    spent = np.r_[0, np.cumsum(np.where(table.flagged(PAUSE), 0, table.device_ms.sum(axis=1)), dtype=np.float64)]
    others = np.r_[0, np.cumsum(~table.flagged(GAP))]
    before, after = loop.rows[:-1] + 1, loop.rows[1:]
    ms, other_steps = spent[after] - spent[before], others[after] - others[before]
    names = ("epoch boundary", "validation" if loop.entry.name == "train" else "training")
    return [(step + 1, float(ms[step]), names[bool(other_steps[step])]) for step in np.flatnonzero(ms > 0).tolist()]
