"""Stalls that are each too small for a warning, but not together."""

from msgspec.structs import replace

from lit_stallwatch._analysis.verdict import is_additive
from lit_stallwatch._model.report import Finding, most_changed
from lit_stallwatch._statistics import MIN_NOTED_SAVING
from lit_stallwatch._words import listed, percent


def join_small(findings: list[Finding], all_fixed: float | None, min_saving: float) -> list[Finding]:
    """The findings are one loop's, and have their savings. `all_fixed` is their joint saving."""
    small = [each for each in findings if each.severity == "note" and (each.saving or 0) >= MIN_NOTED_SAVING]
    small = list(filter(is_additive, small))
    total = sum(each.saving or 0 for each in small)
    saving = min(total, total if all_fixed is None else all_fixed)
    if len(small) < 2 or saving < min_saving:
        return findings
    small.sort(key=lambda each: -(each.saving or 0))
    largest = next((each for each in small if each.own_sites), small[0])  # so that its kind is one that has sites
    parts = []
    for each in small:
        parts.append(f"{each.title} ({percent(each.saving or 0)}). {each.message}")
        if largest.own_sites and not each.own_sites:  # a finding with sites shows only their fixes
            parts.append(each.fix)
    joined = replace(
        largest,
        severity="warning",
        saving=saving,
        saved_ms=sum(each.saved_ms or 0 for each in small) * saving / total,
        basis="rough" if any(each.basis == "rough" for each in small) else largest.basis,
        subject=None if largest.own_sites else largest.subject,
        title=f"Small stalls add up ({listed([each.title for each in small])})",
        sites=[site for each in small for site in each.own_sites] or largest.sites,
        message=" ".join(parts),
        why="Each is too small for a warning by itself.",
        fix=" ".join(dict.fromkeys(each.fix for each in small)),
        changes=most_changed(each.changes for each in small),
        advised={name: value for each in small for name, value in each.advised.items()},
        timeline=None,
    )
    return [joined, *(each for each in findings if not any(each is other for other in small))]
