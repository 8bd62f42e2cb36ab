"""Spots as the sites of a finding."""

from collections.abc import Callable

from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._evidence.spots import Spot, total_ms
from lit_stallwatch._model.report import Site
from lit_stallwatch._model.samples import Line
from lit_stallwatch._words import file_name

_MOST_SITES, _LEAST_SHARE = 6, 0.03  # choices: what a reader will look at, and about the noise of a share


def sites_of(spots: list[Spot], advise: Callable[[Spot], Advice], whole_ms: float | None = None) -> list[Site]:
    """Shares are of `whole_ms`, or else of all the spots."""
    whole_ms = max(whole_ms or 0, total_ms(spots), 1e-9)
    shown = [spot for spot in spots[:_MOST_SITES] if spot.ms >= _LEAST_SHARE * whole_ms]
    return [_site(spot, advise(spot), spot.ms / whole_ms) for spot in shown]


def site_at(line: Line, fix: str, **fields: object) -> Site:
    return Site(file=line.file, line=line.number, text=line.text, function=line.function or None, fix=fix, **fields)  # type: ignore[arg-type]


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
