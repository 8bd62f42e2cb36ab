"""Puts syncs, blocking copies and allocator calls into words."""

from msgspec.structs import replace

from lit_stallwatch._advice.choose import Sync, advise
from lit_stallwatch._advice.sites import loader_site, site_of
from lit_stallwatch._model.report import Basis, Finding, Kind, Site, StepDiagram, most_changed
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait
from lit_stallwatch._words import counted, duration, file_name, listed, percent, rate, sentence

_QUEUED = ("transfer", "forward", "backward", "optimizer")
_MOST_FIXES = 3


def kind_of(sync: Sync) -> Kind:
    if sync.wait in ALLOCATIONS or "empty_cache" in (sync.op or ""):
        return "allocator"
    return "blocking_copy" if sync.wait == Wait.UPLOAD or advise(sync).copy else "sync"


def place_of(site: Site) -> str:
    return file_name(site.place) if site.file else site.place


def describe(
    syncs: list[Sync],
    saved_ms: float | None,
    basis: Basis | None,
    notes: list[str],
    timeline: StepDiagram | None = None,
    *,
    simulated: bool = False,
) -> Finding:
    """The first cause is the main one."""
    main, sites = syncs[0], [site_of(sync) for sync in syncs]
    places = list(dict.fromkeys(map(place_of, [site for site in sites if site.file] or sites)))
    kinds = [kind_of(sync) for sync in syncs]
    one = len(places) == 1
    if simulated:
        title = f"{listed(places)} would sync on a GPU"
    else:
        title = (
            f"{listed(places)} make{'s' * one} the GPU wait"
            if main.blocked_ms is not None
            else f"{listed(places)} sync{'s' * one}"
        )
    loaders = {site.place: site for sync in syncs if (site := loader_site(sync))}
    fixed = [*(sites[:1] if one else sites), *loaders.values()]
    return Finding(
        kind="sync" if "sync" in kinds and kinds[0] != "allocator" else kinds[0],
        saved_ms=saved_ms,
        basis=basis,
        title=title,
        sites=[*sites, *loaders.values()],
        message=" ".join([_what_happens(main, simulated), *notes]),
        fix=_fixes_of(fixed),
        changes=most_changed(site.changes for site in fixed),
        timeline=timeline,
    )


def describe_library(library: str, syncs: list[Sync], cost: float | None, *, simulated: bool = False) -> Finding:
    """A library's own syncs, which take `cost` of a step. That is no saving, as no advice of ours delivers it."""
    sites = [site_of(sync) for sync in syncs]
    lines, times = len({site.place for site in sites}), sum(site.per_step or 0 for site in sites)
    callers = [f"{file_name(at.file)}:{at.line}" for sync in syncs if (at := sync.location) and at.in_step]
    message = f"{sentence(rate(times))}, {library}" if times else library
    message += f" {'would make' if simulated else 'makes'} the host wait, at {counted(lines, 'line')} of its own"
    message += f", reached from {listed(list(dict.fromkeys(callers)))}." if callers else "."
    title = f"{library} {'would sync' if simulated else 'syncs'} in its own code"
    if cost is not None:
        title += f", which costs {percent(cost)} of a step and is not yours to fix"
        message += " That cost is no part of any saving here."
    return Finding(kind="sync", subject=library, title=title, sites=sites, message=message, fix=_fixes_of(sites))


def one_for_each_library(findings: list[Finding]) -> list[Finding]:
    """The lines of a library that no window traced join those that one did."""
    joined: dict[object, Finding] = {}
    for finding in findings:
        key = finding.subject if finding.in_library else id(finding)
        first = joined.get(key)
        joined[key] = replace(first, sites=[*first.sites, *finding.sites]) if first else finding
    return list(joined.values())


def _fixes_of(sites: list[Site]) -> str:
    return " ".join(list(dict.fromkeys(site.fix for site in sites))[:_MOST_FIXES])


def _what_happens(sync: Sync, simulated: bool) -> str:
    region = sync.location.region if sync.location else None
    where = f"in {region}, " if region else ""
    when = f"{rate(sync.per_step)}, " if sync.per_step else ""
    text = sentence(f"{when}{where}{advise(sync).what}")
    if simulated:
        return f"{text}: on a GPU that would sync, so that the host waits for all queued work."
    if sync.blocked_ms is None:
        return f"{text}."
    for_what = f" for {sync.waited_for} to finish" if sync.waited_for in _QUEUED else ""
    text += f". The host waits there{for_what}, {duration(sync.blocked_ms)} a step."
    if sync.in_a_loop and sync.longest_ms and sync.longest_ms > sync.blocked_ms / 2:
        text += (
            f" The first pass takes {duration(sync.longest_ms)} of that, which belongs to the "
            "work queued before it and "
            "would be spent anyway."
        )
    return text
