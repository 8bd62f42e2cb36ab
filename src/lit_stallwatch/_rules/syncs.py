"""Puts syncs, blocking copies and allocator calls into words."""

from lit_stallwatch._model.report import Basis, Finding, Kind, Timeline
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait
from lit_stallwatch._rules.advice import Cause, advise, site_of
from lit_stallwatch._words import duration, file_name, listed, rate, sentence

_QUEUED = ("transfer", "forward", "backward", "optimizer")


def kind_of(cause: Cause) -> Kind:
    if cause.wait in ALLOCATIONS or "empty_cache" in (cause.op or ""):
        return "allocator"
    return "blocking_copy" if cause.wait == Wait.UPLOAD or advise(cause).copy else "sync"


def place_of(cause: Cause) -> str:
    return file_name(site_of(cause).place) if cause.location else site_of(cause).place


def describe(
    causes: list[Cause],
    saved_ms: float | None,
    basis: Basis | None,
    notes: list[str],
    timeline: Timeline | None = None,
    *,
    simulated: bool = False,
) -> Finding:
    """The first cause is the main one."""
    main = causes[0]
    places = list(dict.fromkeys(map(place_of, [cause for cause in causes if cause.location] or causes)))
    kinds = [kind_of(cause) for cause in causes]
    one = len(places) == 1
    if simulated:
        title = f"{listed(places)} would sync on a GPU"
    else:
        title = (
            f"{listed(places)} make{'s' * one} the GPU wait"
            if main.blocked_ms is not None
            else f"{listed(places)} sync{'s' * one}"
        )
    sites = [site_of(cause) for cause in causes]
    fixes = list(dict.fromkeys(site.fix for site in sites if not (one and site is not sites[0])))
    return Finding(
        kind="sync" if "sync" in kinds and kinds[0] != "allocator" else kinds[0],
        saved_ms=saved_ms,
        basis=basis,
        title=title,
        sites=sites,
        message=" ".join([_what_happens(main, simulated), *notes]),
        fix=" ".join(fixes[:3]),
        timeline=timeline,
    )


def _what_happens(cause: Cause, simulated: bool) -> str:
    region = cause.location.region if cause.location else None
    where = f"in {region}, " if region else ""
    when = f"{rate(cause.per_step)}, " if cause.per_step else ""
    text = sentence(f"{when}{where}{advise(cause).what}")
    if simulated:
        return f"{text}: on a GPU that would sync, so that the host waits for all queued work."
    if cause.blocked_ms is None:
        return f"{text}."
    for_what = f" for {cause.waited_for} to finish" if cause.waited_for in _QUEUED else ""
    text += f". The host waits there{for_what}, {duration(cause.blocked_ms)} a step."
    if cause.in_a_loop and cause.longest_ms and cause.longest_ms > cause.blocked_ms / 2:
        text += (
            f" The first pass takes {duration(cause.longest_ms)} of that, which belongs to the "
            "work queued before it and "
            "would be spent anyway."
        )
    return text
