"""Puts syncs, blocking copies and allocator calls into words."""

import math

from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._fixes.syncs.choose import advise
from lit_stallwatch._fixes.syncs.sites import loader_site, site_of
from lit_stallwatch._model.report import Basis, Finding, Site, StepDiagram, most_changed
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait
from lit_stallwatch._words import duration, file_name, listed, rate, sentence

_QUEUED = ("transfer", "forward", "backward", "optimizer")
_WAITS = "Python has to wait for the GPU, which then stands idle until Python catches up, because {}."
_WOULD_WAIT = "On a GPU, Python would have to wait until all its work is done, because {}."
_MAX_FIXES_IN_A_PARAGRAPH = 3  # each site has its own fix too


def kind_of(sync: Sync) -> str:
    if sync.wait in ALLOCATIONS or "empty_cache" in (sync.op or ""):
        return "allocator"
    return "blocking_copy" if sync.wait == Wait.UPLOAD or advise(sync).copy else "sync"


def place_of(site: Site) -> str:
    return file_name(site.place) if site.file else site.place


def describe(
    syncs: list[Sync],
    notes: list[str],
    saved_ms: float | None = None,
    basis: Basis | None = None,
    timeline: StepDiagram | None = None,
    *,
    simulated: bool = False,
    warn_ms: float = math.inf,
) -> Finding:
    """The first sync is the main one. Only a saving of `warn_ms` or more is said to make the GPU wait."""
    main, sites = syncs[0], [site_of(sync) for sync in syncs]
    places = list(dict.fromkeys(map(place_of, [site for site in sites if site.file] or sites)))
    kinds = [kind_of(sync) for sync in syncs]
    one = len(places) == 1
    if simulated:
        title = f"{listed(places)} would sync on a GPU"
    elif saved_ms and saved_ms >= warn_ms:
        title = f"{listed(places)} {'makes' if one else 'make'} the GPU wait"
    else:
        title = f"{listed(places)} {'syncs' if one else 'sync'}"
    loaders = {site.place: site for sync in syncs if (site := loader_site(sync))}
    fixed = [*(sites[:1] if one else sites), *loaders.values()]
    return Finding(
        kind="sync" if "sync" in kinds and kinds[0] != "allocator" else kinds[0],
        saved_ms=saved_ms,
        basis=basis,
        title=title,
        sites=[*sites, *loaders.values()],
        message=" ".join([_what_happens(main, simulated), *notes]),
        why=(_WOULD_WAIT if simulated else _WAITS).format(advise(main).what),
        fix=fixes_of(fixed),
        changes=most_changed(site.changes for site in fixed),
        timeline=timeline,
    )


def fixes_of(sites: list[Site]) -> str:
    return " ".join(list(dict.fromkeys(site.fix for site in sites))[:_MAX_FIXES_IN_A_PARAGRAPH])


def _what_happens(sync: Sync, simulated: bool) -> str:
    region = sync.location.region if sync.location else None
    where = f"in {region}, " if region else ""
    when = f"{rate(sync.per_step)}, " if sync.per_step else ""
    text = sentence(f"{when}{where}{advise(sync).what}")
    if simulated:
        return f"{text}: on a GPU, Python would wait there until the GPU has finished all its work."
    if sync.blocked_ms is None:
        return f"{text}."
    for_what = f" for {sync.waited_for} to finish" if sync.waited_for in _QUEUED else ""
    text += f". Python waits there{for_what}, {duration(sync.blocked_ms)} a step."
    if sync.in_a_loop and sync.longest_ms and sync.longest_ms > sync.blocked_ms / 2:
        text += f" The first pass takes {duration(sync.longest_ms)} of that, which belongs to the GPU's earlier work"
        text += " and would be spent anyway."
    return text
