"""Makes the sites of findings that are not syncs."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from lit_stallwatch._evidence.spots import Spot, total_ms
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.report import Site
from lit_stallwatch._model.samples import Line
from lit_stallwatch._words import file_name

_MAX_SITES = 6
_MIN_SHARE = 0.03  # about the noise of a share


def sites_of(spots: list[Spot], advise: Callable[[Spot], Advice], whole_ms: float | None = None) -> list[Site]:
    """Shares are of `whole_ms`, or else of all the spots."""
    whole_ms = max(whole_ms or 0, total_ms(spots), 1e-9)
    shown = [spot for spot in spots[:_MAX_SITES] if spot.ms >= _MIN_SHARE * whole_ms]
    return [_site(spot, advise(spot), spot.ms / whole_ms) for spot in shown]


def site_at(line: Line, fix: str, **fields: Any) -> Site:
    return Site(file=line.file, line=line.number, text=line.text, function=line.function or None, fix=fix, **fields)


def site_of(at: CallSite, advice: Advice, **fields: Any) -> Site:
    site = Site(fix=advice.fix, example=advice.example, changes=advice.changes, **fields)
    return replace(site, file=at.file, line=at.line, text=at.text, function=at.function)


def place_of(line: Line) -> str:
    return f"{file_name(line.file)}:{line.number}"


def _site(spot: Spot, advice: Advice, share: float) -> Site:
    line, stack = spot.line, spot.stack
    called = stack.called if line and line == stack.user else []
    inner = next((each for each in called if each.package != "lit_stallwatch"), None)
    if stack.transform and stack.user != line and stack.user and stack.user.function in ("__call__", "forward"):
        inner = stack.user  # of a transform of the user's own
    return Site(
        file=line.file if line else None,
        line=line.number if line else None,
        text=line.text if line else None,
        function=line.function or None if line else None,
        library_frame=inner.library_frame if inner else None,
        op=spot.name,
        share=share,
        cpu_ms=spot.cpu_ms,
        waiting_ms=spot.waiting_ms,
        fix=advice.fix,
        example=advice.example,
        changes=advice.changes,
    )
