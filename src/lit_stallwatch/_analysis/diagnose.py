"""Runs the rules on each loop's evidence, for one rank of a live run or for one trace file."""

import dataclasses
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lit_stallwatch._analysis.small_findings import join_small
from lit_stallwatch._analysis.verdict import (
    MOST_SAVED,
    counts_in_all,
    is_additive,
    judged,
    of_shown_step,
    ranked,
    storable,
    with_saving,
)
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.from_journal import evidence_of
from lit_stallwatch._evidence.from_trace import evidence_in
from lit_stallwatch._evidence.run_time import split_run
from lit_stallwatch._evidence.traced_window import read_windows
from lit_stallwatch._findings import RULES, rule_of
from lit_stallwatch._findings.data_wait.shared_workers import workers_for_all
from lit_stallwatch._findings.rule import Replayed, Rule
from lit_stallwatch._findings.setting import settings_in_use, unsafe_settings
from lit_stallwatch._fixes.syncs.choose import SYNC_FIXES
from lit_stallwatch._model.batches import SeenBatches
from lit_stallwatch._model.journal import LoopEntry, RankJournal
from lit_stallwatch._model.report import Finding, Loop, RankResults, Results, Run, Window
from lit_stallwatch._model.steps import MIB, PART_KEYS, PEAK
from lit_stallwatch._model.trace import Trace
from lit_stallwatch._replay.changes import AS_IT_IS
from lit_stallwatch._replay.layout import lay_out
from lit_stallwatch._replay.traced_times import device_totals
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._words import duration, encodable

_UNTIMED = Loop(
    steps=0,
    step_ms=None,
    verdict="unknown",
    summary="No step has been timed.",
    hidden_data_wait_ms=None,
    breakdown_ms=dict.fromkeys(PART_KEYS),
)


def analyse_journal(journal: RankJournal, folder: RunFolder, known: list[Window]) -> RankResults:
    """`known` has windows from an earlier analysis, which need not be read again."""
    return analyse_with_evidence(journal, folder, known)[0]


def analyse_with_evidence(
    journal: RankJournal, folder: RunFolder, known: list[Window]
) -> tuple[RankResults, list[Evidence]]:
    header, main, caveats = journal.header, (journal.loops or [LoopEntry("", "", "", False)])[0], list(journal.caveats)
    windows, latest = read_windows(journal, folder, known, caveats)
    loops = evidence_of(journal, latest, SYNC_FIXES)
    run = Run(
        header.torch,
        main.device or None,
        header.world_size,
        main.batch_size,
        main.precision,
        peak_memory_bytes=int(float(journal.table.values[:, PEAK].max(initial=0)) * MIB) or None,
        device_memory_bytes=int((main.device_mib or 0) * MIB) or None,
    )
    skipped = [caveat for window in latest.values() for caveat in window.trace.caveats]
    results = _results(loops, run, windows, caveats, skipped)
    found = [finding for rule in RULES for finding in rule.find_in_journal(journal)]
    results = replace(
        results,
        loops=results.loops | {each.loop: _UNTIMED for each in found if each.loop not in results.loops},
        findings=ranked([*found, *results.findings]),
        run_time_ms=split_run(journal, loops),
    )
    seen = journal.entries(SeenBatches)
    checksums = {each.loop: value for each in seen if (value := each.batches_checksum or each.inputs_checksum)}
    own = RankResults(header.rank, results, journal.size, main.framework, _collect(loops, run), checksums)
    return storable(own), loops


def analyse_trace(trace: Trace, path: Path, step_ms: float | None) -> RankResults:
    layout = lay_out(trace)
    steps = None if layout.source == "whole" else len(layout.start)
    window = Window(encodable(str(path)), trace.rank, steps, *device_totals(trace, layout))
    run = Run(device=trace.device if len(layout.work) else None, world_size=trace.world_size)
    loops = [evidence_in(trace, layout, step_ms, SYNC_FIXES)]
    results = _results(loops, run, [window], [*trace.caveats], [*trace.caveats])
    return storable(RankResults(trace.rank or 0, results, collected=_collect(loops, run)))


def _collect(loops: list[Evidence], run: Run) -> dict[str, dict[str, Any]]:
    return {
        rule.name: {evidence.times.entry.name: rule.collect(evidence) for evidence in loops}
        for rule in RULES
        if rule.collect and (run.world_size or 1) > 1
    }


def _results(loops: list[Evidence], run: Run, windows: list[Window], caveats: list[str], skipped: list[str]) -> Results:
    diagnoses = list(map(_diagnose, loops))
    if workers := workers_for_all(loops, [finding for _, found, _ in diagnoses for finding in found]):
        diagnoses = [_diagnose(dataclasses.replace(evidence, shared_workers=workers)) for evidence in loops]
    figures, findings, savings = {}, [], []
    for evidence, diagnosis in zip(loops, diagnoses, strict=True):
        times, name = evidence.times, evidence.times.entry.name
        figures[name], found, saving = diagnosis
        findings += found
        if saving is not None and times.entry.stage == loops[0].times.entry.stage:
            savings.append(saving)
        caveats += evidence.traced.caveats
        if times.lone_pause is not None:
            caveats.append(
                f"Step {times.numbers[times.lone_pause]} of the {name} loop took "
                f"{duration(times.measured[times.lone_pause].sum())}, far longer than any other. It is taken for a "
                "pause, and is left out of the means."
            )
        caveats += evidence.caveats
    return Results(
        run=run,
        loops=figures,
        windows=windows,
        findings=ranked(findings),
        saving_if_all_fixed=min(sum(savings), MOST_SAVED) if savings else None,
        caveats=list(dict.fromkeys(map(encodable, caveats if loops else [*caveats, "No step was found."]))),
        skipped=list(map(encodable, skipped)),
    )


def _diagnose(evidence: Evidence) -> tuple[Loop, list[Finding], float | None]:
    """The loop with its verdict, its findings, and the share of the run that fixing them all would save."""
    entry, loop, findings, changes, saved_ms = evidence.times.entry, evidence.figures, [], AS_IT_IS, 0.0
    distorted = False
    for rule in (rule for rule in RULES if not (distorted and rule.needs_true_step)):
        for found in rule.find(evidence):
            if isinstance(found, Replayed):
                findings.append(found.finding if found.is_of_all_steps else _over_all_steps(found.finding, evidence))
                changes, saved_ms = changes | found.changes, saved_ms + found.beyond_replay_ms
            elif evidence.sound or not _rests_on_step_times(found, rule):
                if rule.needs_trace and evidence.traced.replay and found.basis != "measured":
                    found = _over_all_steps(found, evidence)
                findings.append(_beside_communication(found, loop))
                saved_ms += (found.saved_ms or 0) if is_additive(found) else 0
        are_large = (each.saved_ms is None or each.saved_ms >= evidence.warn_ms for each in findings)
        distorted |= rule.distorts_step and any(are_large)
    replayed_ms = evidence.traced.replay.gain_ms(changes) * evidence.window_share if evidence.traced.replay else 0
    saved_ms += replayed_ms
    # A finding may have a saving from outside the replay. All fixes together never save less than one.
    saved_ms = max([saved_ms, *(each.saved_ms or 0 for each in findings if counts_in_all(each))])
    saving = None
    if saved_ms or (evidence.sound and evidence.complete):
        saving = saved_ms * evidence.run_share_per_ms
        between_ms = sum(each.saved_ms or 0 for each in findings if rule_of(each).is_between_steps)
        of_a_step = (saved_ms - between_ms) / max(1 / max(evidence.loop_share_per_ms, 1e-12) - between_ms, 1e-9)
        of_a_step = max(of_a_step, replayed_ms / max(loop.step_ms or 0, 1e-9) if evidence.journal else 0)
        loop = replace(loop, fixed_step_ms=(loop.step_ms or 0) * (1 - min(of_a_step, MOST_SAVED)))
    findings = [with_saving(each, entry.name, evidence.run_share_per_ms, evidence.min_saving) for each in findings]
    findings = join_small(findings, saving, evidence.min_saving)
    findings = findings if evidence.journal else [of_shown_step(each, loop) for each in findings]
    loop = replace(loop, settings_in_use=settings_in_use(evidence), unsafe_settings=unsafe_settings(evidence))
    return judged(loop, findings, on_gpu=entry.device != "cpu"), findings, saving


def _rests_on_step_times(finding: Finding, rule: Rule) -> bool:
    return rule.has_fix and (rule.is_opportunity or not finding.own_sites)


def _beside_communication(finding: Finding, loop: Loop) -> Finding:
    """The replay takes a wait for gloo for the host's work. Only a change to the training can make that rarer."""
    if not (loop.exposed_communication_ms and finding.saved_ms and finding.basis == "bound"):
        return finding
    rest_ms = max((loop.step_ms or 0) - loop.exposed_communication_ms, 0)
    return finding if finding.changes == "training" else replace(finding, saved_ms=min(finding.saved_ms, rest_ms))


def _over_all_steps(finding: Finding, evidence: Evidence) -> Finding:
    """Turns the saving in a step like the window's into a mean over the loop."""
    return replace(finding, saved_ms=finding.saved_ms and finding.saved_ms * evidence.window_share)
