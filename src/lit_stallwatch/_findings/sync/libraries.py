"""Syncs in a library's own code. Their cost is no saving, as no advice of ours delivers it."""

from collections import defaultdict
from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.stall_groups import without
from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._findings.sync.wording import fixes_of
from lit_stallwatch._fixes.syncs.choose import library_of
from lit_stallwatch._fixes.syncs.sites import site_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._replay.changes import READY_FETCHES
from lit_stallwatch._words import counted, file_name, listed, percent, rate, sentence


def find_in_libraries(evidence: Evidence) -> Iterator[Finding]:
    """One finding for each library, with the lines that a window traced and those that were only counted."""
    replay, all_fixed = evidence.traced.replay, evidence.traced.groups.all_removed | READY_FETCHES
    stalls = [stall for stall in evidence.traced.stalls if replay or stall.drains]
    syncs: dict[str | None, list[Sync]] = defaultdict(list)
    for stall in stalls:
        syncs[library_of(stall.ranked[0])] += stall.ranked
    for sync in (each.as_sync(evidence.code) for each in evidence.untraced_syncs):
        syncs[library_of(sync)].append(sync)
    for library in filter(None, syncs):
        # What would be left of them once the user has done all that they can.
        its_own = without(stall for stall in stalls if library_of(stall.ranked[0]) == library)
        cost = replay.gain_ms(all_fixed | its_own, all_fixed) / replay.step_ms() if replay and its_own else None
        yield _describe(library, syncs[library], cost, any(each.simulated for each in evidence.untraced_syncs))


def _describe(library: str, syncs: list[Sync], cost: float | None, simulated: bool) -> Finding:
    sites = [site_of(sync) for sync in syncs]
    lines, times = len({site.place for site in sites}), sum(site.per_step or 0 for site in sites)
    callers = [f"{file_name(at.file)}:{at.line}" for sync in syncs if (at := sync.location) and at.in_step]
    message = f"{sentence(rate(times))}, {library}" if times else library
    message += f" {'would make' if simulated else 'makes'} the host wait, at {counted(lines, 'line')} of its own"
    message += f", reached from {listed(list(dict.fromkeys(callers)))}." if callers else "."
    title = f"{library} {'would sync' if simulated else 'syncs'} in its own code"
    if cost is not None:
        title += f", which costs {percent(cost)} of a step"
        message += " That cost is no part of any saving here."
    return Finding(kind="sync", subject=library, title=title, sites=sites, message=message, fix=fixes_of(sites))
