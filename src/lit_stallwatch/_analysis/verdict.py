"""Ranks findings, and says in a word and a sentence what bounds a loop."""

from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import HEADLINES, LESSER_HEADLINES, Finding, Loop, Verdict
from lit_stallwatch._model.steps import COMPUTE
from lit_stallwatch._words import duration, percent

# Shares of a step, from which each is said to set the pace.
_DEVICE_BUSY_SHARE, _COMMUNICATION_SHARE, _OTHER_SHARE, _STALL_SHARE = 0.7, 0.2, 0.25, 0.2
MOST_SAVED = 0.99  # no fix makes a job take no time

Record = TypeVar("Record", bound=msgspec.Struct)


def storable(record: Record) -> Record:
    """A rule may give NumPy's numbers, which can't be stored."""
    return msgspec.convert(msgspec.to_builtins(record, enc_hook=np.generic.item), type(record))


def with_saving(finding: Finding, loop: str, share_per_ms: float, min_saving: float) -> Finding:
    """Adds the saving and severity. `share_per_ms` is the share of the run that a millisecond in each step is."""
    saving = None if finding.saved_ms is None else min(max(finding.saved_ms * share_per_ms, 0.0), MOST_SAVED)
    rule = rule_of(finding)
    is_large = bool(saving and saving >= min_saving)
    warns = is_large and not rule.is_opportunity if rule.has_saving else finding.severity == "warning"
    return replace(finding, loop=loop, saving=saving, severity="warning" if warns else "note")


def of_shown_step(finding: Finding, loop: Loop) -> Finding:
    """A saving is a share, which may have been found on another step: one rank's, or a trace's with no profiler."""
    if not (finding.saving and loop.step_ms):
        return finding
    return replace(finding, saved_ms=finding.saving * loop.step_ms / (loop.run_share or 1))


def counts_in_all(finding: Finding) -> bool:
    """Whether fixing everything saves at least as much as it does. Opportunities are each by itself."""
    return finding.basis != "bound" and rule_of(finding).has_fix and not rule_of(finding).is_opportunity


def is_additive(finding: Finding) -> bool:
    """Whether its saving can be added to those of others. A ceiling can't."""
    return finding.basis != "bound" and rule_of(finding).adds_up


def ranked(findings: list[Finding]) -> list[Finding]:
    """A warning with no saving is of something worse than lost time, and comes first."""

    def order(finding: Finding) -> tuple[bool, bool, bool, float]:
        rule, warns = rule_of(finding), finding.severity == "warning"
        unreachable = finding.basis == "bound" and rule.bound_ranks_last
        saving = rule.ranks_as if finding.saving is None else finding.saving
        return not warns, unreachable, (saving is None) != warns, -_weight(finding, saving)

    return sorted(findings, key=order)


def is_offered(finding: Finding) -> bool:
    """Whether a reader is asked to act on it."""
    return finding.severity == "warning" or rule_of(finding).is_opportunity


def fix_first(findings: list[Finding]) -> list[Finding]:
    """The largest saving that is no ceiling, or else the first warning. What is worse than lost time comes before."""
    warnings = [each for each in findings if each.severity == "warning"]
    priced = [each for each in findings if is_offered(each) and each.expected_saving]
    harms = [each for each in warnings if each.saving is None]
    return [*harms[:1], max(priced, key=lambda each: each.saving or 0)] if priced else warnings[:1]


def _weight(finding: Finding, saving: float | None) -> float:
    """A ceiling, or a symptom whose cause may be another finding, leads only where it is far above the rest."""
    is_symptom = not (rule_of(finding).adds_up or rule_of(finding).is_opportunity)
    return (saving or 0) / (2 if finding.basis == "bound" or is_symptom else 1)


def judged(loop: Loop, findings: list[Finding], *, on_gpu: bool) -> Loop:
    warnings = [finding for finding in findings if finding.severity == "warning"]
    verdict = _verdict(loop, warnings, on_gpu)
    if verdict == "host_bound" and (loop.breakdown_ms.get("data_wait") or 0) > (loop.step_ms or 0) / 2:
        verdict = "data_bound"
    headline = _headline(loop, verdict, warnings)
    details = []
    if verdict in ("compute_bound", "unknown") and loop.uses_little_of_peak and not warnings:
        headline = f"It uses only {percent(loop.flops_utilization or 0)} of the GPU's peak, and no stall explains that"
        details.append("Small layers, and operators that mostly move memory, keep a GPU busy far below its peak.")
    if verdict == "host_bound" and _mostly_other(loop) and not warnings:
        other = percent((loop.breakdown_ms["other"] or 0) / (loop.step_ms or 1))
        details.append(f"{other} of a step is in no known part. In a loop of your own, watch.part() can name it.")
    if verdict == "compute_bound":
        details += [] if loop.device_busy is None else [f"The GPU is {percent(loop.device_busy)} busy."]
        if (hidden := loop.hidden_data_wait_ms or 0) > 0.02 * (loop.step_ms or 0):  # less is not worth a sentence
            fetch = hidden + (loop.breakdown_ms.get("data_wait") or 0)
            details.append(
                f"Of the loader's {duration(fetch)} a step, {percent(hidden / fetch)} is hidden behind its work."
            )
        if not loop.operators:
            details.append("With no trace of its operators, what could be gained inside compute is not known.")
    summary = " ".join([f"{headline}.", *_best_opportunity(findings, always=verdict == "compute_bound"), *details])
    return replace(loop, verdict=verdict, summary=summary, headline=headline, detail=" ".join(details))


def _headline(loop: Loop, verdict: Verdict, warnings: list[Finding]) -> str:
    """Only a cause that takes much of the step is said to set the pace."""
    leading = max(warnings, key=lambda each: _weight(each, each.saved_ms), default=None)
    if leading and (headline := rule_of(leading).headline):
        return headline
    costs_ms = [each.saved_ms or 0 for each in warnings if rule_of(each).verdict == verdict]
    waits_ms = (loop.breakdown_ms.get("data_wait") or 0) if verdict == "data_bound" else 0
    is_lesser = costs_ms and max(sum(costs_ms), waits_ms) < _STALL_SHARE * (loop.step_ms or 0)
    return LESSER_HEADLINES.get(verdict, HEADLINES[verdict]) if is_lesser else HEADLINES[verdict]


def _best_opportunity(findings: list[Finding], *, always: bool) -> list[str]:
    """Where compute doesn't set the pace, only one that is expected to gain more than any warning's fix."""
    best = next((each for each in ranked(findings) if rule_of(each).is_opportunity), None)
    if not (best and best.saving):
        return []
    fixes = [each.saving or 0 for each in findings if each.severity == "warning"]
    if not always and (best.basis == "bound" or best.saving <= max(fixes, default=0)):
        return []
    hedge = "up to" if best.basis == "bound" else "about"
    return [f"{best.title} would cut the run's time by {hedge} {percent(best.saving)}."]


def _mostly_other(loop: Loop) -> bool:
    return (loop.breakdown_ms.get("other") or 0) > max(_OTHER_SHARE * (loop.step_ms or 0), 1.0)


def _verdict(loop: Loop, warnings: list[Finding], on_gpu: bool) -> Verdict:
    communication_ms = loop.exposed_communication_ms or 0
    communicates = communication_ms > _COMMUNICATION_SHARE * (loop.step_ms or 0)
    for finding in sorted(warnings, key=lambda each: -_weight(each, each.saved_ms)):
        if verdict := rule_of(finding).verdict:
            is_smaller = communicates and 0 < _weight(finding, finding.saved_ms) < communication_ms
            return "communication_bound" if is_smaller else verdict
    if not loop.step_ms:
        return "unknown"
    if communicates:
        return "communication_bound"
    if loop.device_busy is not None:
        return "compute_bound" if loop.device_busy >= _DEVICE_BUSY_SHARE else "host_bound"
    compute = [loop.breakdown_ms.get(part.key) for part in COMPUTE]
    if loop.host_times_only or all(ms is None for ms in compute):
        return "unknown"
    if sum(ms or 0 for ms in compute) < loop.step_ms / 2 or _mostly_other(loop):
        return "host_bound"
    # With no trace, only a fetch that was hidden shows that the device had a backlog.
    ahead = (loop.hidden_data_wait_ms or 0) > 2 * (loop.breakdown_ms.get("data_wait") or 0)
    return "compute_bound" if ahead or not on_gpu else "unknown"
