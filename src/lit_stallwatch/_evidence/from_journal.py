"""The results for one rank of a live run, from its journal and its windows."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lit_stallwatch._advice.choose import SyncKey, key_of
from lit_stallwatch._advice.user_code import UserCode
from lit_stallwatch._analysis.small_findings import join_small
from lit_stallwatch._analysis.verdict import MOST_SAVED, judged, priced, ranked
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._evidence.loop_times import LoopTimes, pause_caveat
from lit_stallwatch._evidence.series import series_of
from lit_stallwatch._evidence.stalls import WindowLines
from lit_stallwatch._evidence.sync_rates import SyncRate, count_syncs, find_untraced
from lit_stallwatch._evidence.window import Studied, study
from lit_stallwatch._findings import callback, slowdown
from lit_stallwatch._findings.data_wait import FetchTimes, fetching_of, find_data_wait
from lit_stallwatch._findings.sync.wording import one_for_each_library
from lit_stallwatch._model.journal import LoopEntry, RankJournal, WindowEntry
from lit_stallwatch._model.report import Finding, Loop, RankResults, Results, Run, Window
from lit_stallwatch._model.steps import GAP, PART_KEYS, PAUSE, Array, Part
from lit_stallwatch._model.trace import Trace
from lit_stallwatch._replay.layout import Layout, lay_out
from lit_stallwatch._replay.replay import UnprofiledTimes
from lit_stallwatch._replay.traced_times import device_totals, observe
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._traces.reader import read_trace
from lit_stallwatch._words import encodable

_NEARBY_STEPS = 200
_METERED_MS = 200.0
_MUCH_BUSIER = 0.1  # a saving, as a share of the step


@dataclass(frozen=True, slots=True)
class _Traced:
    entry: WindowEntry
    trace: Trace
    layout: Layout


def analyse_record(record: RankJournal, folder: RunFolder, known: list[Window]) -> RankResults:
    """`known` has windows from an earlier analysis, which need not be read again."""
    caveats = list(record.caveats)
    windows, latest = _read_windows(record, folder, known, caveats)
    is_step = ~record.table.flagged(GAP)
    present = set(record.table.values[is_step, 0].astype(int).tolist())
    timings = [LoopTimes(record.table, number, entry) for number, entry in enumerate(record.loops) if number in present]
    wall_ms: dict[str, float] = defaultdict(float)
    for timing in timings:
        wall_ms[timing.entry.stage] += timing.wall_ms

    loops, findings = {}, []
    all_fixed: dict[str, float | None] = {}
    for timing in timings:
        entry = timing.entry
        share_per_ms = timing.steps / max(wall_ms[entry.stage], 1e-9)
        min_saving = record.header.min_saving
        warn_share = min_saving / max(share_per_ms * timing.step_ms, 1e-9)
        found, saved_ms = _find_all(record, timing, latest.get(entry.name), warn_share, caveats)
        mine = [priced(finding, entry.name, share_per_ms, min_saving) for finding in found.findings]
        mine = join_small(mine, saved_ms and saved_ms * share_per_ms, min_saving)
        loop = _summarise(record, timing, found, saved_ms, share_per_ms)
        loops[entry.name] = judged(loop, mine, on_gpu=entry.device != "cpu")
        findings += mine
        if saved_ms is not None:
            all_fixed[entry.stage] = min((all_fixed.get(entry.stage) or 0) + saved_ms * share_per_ms, MOST_SAVED)

    header, main = record.header, record.loops[0] if record.loops else LoopEntry("", "", "", False)
    if not loops:
        caveats.append("No step was measured.")
    results = Results(
        run=Run(header.torch, main.device or None, header.world_size, main.batch_size, main.precision),
        loops=loops,
        windows=windows,
        findings=ranked(findings),
        saving_if_all_fixed=all_fixed.get(timings[0].entry.stage) if timings else None,
        caveats=list(dict.fromkeys(map(encodable, caveats))),
    )
    compared = timings if header.world_size > 1 else []
    hiccups = {each.entry.name: dict(zip(PART_KEYS, each.hiccup_ms.tolist(), strict=True)) for each in compared}
    return RankResults(header.rank, results, record.size, main.framework, hiccups)


def _read_windows(
    record: RankJournal, folder: RunFolder, known: list[Window], caveats: list[str]
) -> tuple[list[Window], dict[str, _Traced]]:
    """All windows, and the trace of each loop's latest."""
    rank, earlier = record.header.rank, {window.path: window for window in known}
    windows: list[Window] = []
    latest: dict[str, _Traced] = {}
    for entry in reversed(record.windows):
        packed, exported = folder.raw(entry.name, rank), folder.exported(entry.name, rank)
        path = exported if not packed.exists() and exported.exists() else packed
        name = path.relative_to(folder.path).as_posix()
        if entry.reason:
            caveats.append(
                f"A window opened at step {entry.first_step} of the {entry.loop} loop, because {entry.reason}."
            )
        if entry.loop in latest and name in earlier:
            windows.append(earlier[name])
            continue
        try:
            trace = read_trace(_inside(path, folder))
        except (OSError, StallWatchError) as error:
            caveats.append(f"Window {entry.name} could not be read: {error}")
            continue
        layout = lay_out(trace)
        caveats += trace.caveats
        latest.setdefault(entry.loop, _Traced(entry, trace, layout))
        windows.append(Window(name, rank, len(entry.sequence_starts), *device_totals(trace, layout), entry.loop))
    return windows[::-1], latest


def _inside(path: Path, folder: RunFolder) -> Path:
    if not path.resolve().is_relative_to(folder.path.resolve()):
        raise StallWatchError("its file is outside the run's folder.")
    return path


def _find_all(
    record: RankJournal, loop: LoopTimes, traced: _Traced | None, warn_share: float, caveats: list[str]
) -> tuple[Studied, float | None]:
    """The findings, and what a step would gain with all of them fixed."""
    entry = loop.entry
    censuses = [census for census in record.censuses if census.loop == entry.name]
    counts = count_syncs(censuses, record.locations)
    synced = [record.locations[count.location] for census in censuses for count in census.counts]
    synced = [each for each in dict.fromkeys(synced) if (key_of(each), each.deferred) in counts]
    code = UserCode(record.sources, synced, entry, record.header.versions)
    fetching = fetching_of(loop, record.header.cores, [each for each in record.windows if each.loop == entry.name])
    shift, found = slowdown.find_shift(loop), Studied()
    if traced and entry.device_clock:
        found = _study(record, loop, traced, counts, code, fetching, shift, warn_share)
    caveats += found.caveats
    if loop.lone_pause is not None:
        caveats.append(pause_caveat(loop.lone_pause, entry.name, float(loop.measured[loop.lone_pause].sum())))
    if not loop.trusted:
        caveats.append(
            f"Every step of the {entry.name} loop was start-up or was being traced, so its times are too long."
        )
    elif entry.device_clock and not (len(traced.layout.work) if traced else record.header.rank):
        what = "loop's window holds no GPU work" if traced else "loop had no window"
        caveats.append(f"The {entry.name} {what}, so its syncs are not priced and the GPU's idle time is not known.")

    untraced = [
        each for (key, deferred), each in counts.items() if not (found.seen_backward if deferred else key in found.seen)
    ]
    measured: list[Finding] = [
        *([] if found.replay else find_data_wait(fetching)),
        *callback.find_collections(loop),
        *callback.find_recompiles(loop),
        *([] if any(f.kind == "allocator" and f.saved_ms for f in found.findings) else callback.find_retries(loop)),
        *callback.find_slow_hooks(loop, found.still_exposed),
        *callback.find_checkpoints(loop, record.header.versions),
        *callback.find_epoch_starts(loop),
        *find_untraced(untraced, loop, code),
    ]
    if not loop.trusted:
        measured = [finding for finding in measured if finding.sites]
    saved_ms = found.saved_ms + sum(finding.saved_ms or 0 for finding in measured)
    found.findings = one_for_each_library(found.findings + measured) + slowdown.find_slowdown(loop, shift)
    found.findings += slowdown.find_live_warm_up(loop) if entry.name != "validate" else []
    unpriced = entry.device_clock and not found.replay and any(not each.rare for each in counts.values())
    return found, None if (unpriced or not loop.trusted) and not saved_ms else saved_ms


def _study(
    record: RankJournal,
    loop: LoopTimes,
    traced: _Traced,
    counts: dict[tuple[SyncKey, bool], SyncRate],
    code: UserCode,
    fetching: FetchTimes,
    shift: int | None,
    warn_share: float,
) -> Studied:
    entry, trace, layout = traced.entry, traced.trace, traced.layout
    whole = min(len(entry.sequence_starts), len(layout.start))
    observed = observe(trace, layout)
    steps = list(range(int(entry.first_step == 0 and whole > 1), whole))  # the first step of a loop is start-up
    # The replay is checked against steps like the window's: near it, and with nothing else going on.
    rare = [each.steps(loop) for each in counts.values() if each.rare_for(len(steps))]
    like: Array = loop.calm(np.any(rare, axis=0) if rare else None)
    if (
        shift is not None
        and (same_side := like & ((np.arange(loop.steps) >= shift) == (entry.first_step >= shift))).any()
    ):
        like = same_side
    near = np.flatnonzero(like)
    near = near[np.argsort(np.abs(near - entry.first_step), kind="stable")[:_NEARBY_STEPS]]
    timed = _timed(loop, near, fetching, entry.workers_ms) if loop.trusted and len(near) >= 2 else None
    step_ms = float(loop.base[near].sum(axis=1).mean()) if timed else None
    lines = WindowLines(record.locations, entry, counts, steps, code)
    found = study(
        trace, layout, observed, steps, fetching, step_ms=step_ms, timed=timed, lines=lines, warn_share=warn_share
    )
    if timed and timed.power is None and found.saved_ms > _MUCH_BUSIER * loop.step_ms:
        found.caveats.append(
            "The GPU's power draw is not known. If a fix takes it to its power limit, the saving will be smaller."
        )
    return found


def _timed(loop: LoopTimes, steps: Array, fetching: FetchTimes, workers_ms: float | None) -> UnprofiledTimes:
    metered = steps[loop.power[steps] > 0]
    metered_ms = loop.base[metered].sum(axis=1)
    power = float(np.average(loop.power[metered], weights=metered_ms)) if metered_ms.sum() > _METERED_MS else None
    host_ms, device_ms = (ms[steps].mean(axis=0, dtype=np.float64) for ms in (loop.host, loop.base))
    # Where workers set the pace, the timer's time would only be spent waiting for them.
    timing_ms = 0.0 if fetching.starved else float(loop.timing_ms[steps].mean())
    return UnprofiledTimes(host_ms, device_ms, power, calm=True, timing_ms=timing_ms, workers_ms=workers_ms)


def _summarise(
    record: RankJournal, loop: LoopTimes, found: Studied, saved_ms: float | None, share_per_ms: float
) -> Loop:
    entry, parts, step_ms = loop.entry, loop.mean(loop.measured), loop.measured.sum(axis=1)
    hidden = np.maximum(loop.host[:, Part.DATA_WAIT] - loop.base[:, Part.DATA_WAIT], 0)
    windows = [_with_warm_up(each, loop) for each in record.windows if each.loop == entry.name]
    fixed_ms = (
        None
        if saved_ms is None
        else loop.step_ms * max(1 - saved_ms * loop.steps / max(loop.wall_ms, 1e-9), 1 - MOST_SAVED)
    )
    return Loop(
        steps=loop.steps,
        step_ms=loop.step_ms,
        verdict="unknown",
        hidden_data_wait_ms=float(loop.mean(hidden)) if entry.device_clock or entry.device == "cpu" else None,
        breakdown_ms={
            key: None if key in entry.unmarked and not parts[part] else float(parts[part])
            for part, key in enumerate(PART_KEYS)
        },
        run_share=min(loop.step_ms * share_per_ms, 1.0),
        step_error_ms=slowdown.standard_error(step_ms[loop.steady]),
        latency_ms=slowdown.spread(step_ms[loop.timed], float(step_ms[0])),
        device_busy=found.busy,
        fixed_step_ms=fixed_ms,
        slowest_steps=slowdown.slowest_steps(loop),
        calls=found.calls,
        series=series_of(loop.measured, hidden, windows, _pauses(record, loop)),
    )


def _with_warm_up(window: WindowEntry, loop: LoopTimes) -> tuple[int, int]:
    unslowed = np.flatnonzero(~loop.profiled[: window.first_step])
    return int(unslowed[-1]) + 1 if len(unslowed) else 0, window.first_step + len(window.sequence_starts)


def _pauses(record: RankJournal, loop: LoopTimes) -> list[tuple[int, float, str]]:
    """What ran between two of the loop's steps, where anything did."""
    table = record.table
    spent = np.r_[0, np.cumsum(np.where(table.flagged(PAUSE), 0, table.device_ms.sum(axis=1)), dtype=np.float64)]
    others = np.r_[0, np.cumsum(~table.flagged(GAP))]
    before, after = loop.rows[:-1] + 1, loop.rows[1:]
    ms, other_steps = spent[after] - spent[before], others[after] - others[before]
    names = ("epoch boundary", "validation" if loop.entry.name == "train" else "training")
    return [(step + 1, float(ms[step]), names[bool(other_steps[step])]) for step in np.flatnonzero(ms > 0).tolist()]
