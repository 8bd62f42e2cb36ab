"""The summary that ends a run: one screen, in the order in which to act."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from lit_stallwatch._analysis.verdict import fix_first
from lit_stallwatch._findings import rule_of
from lit_stallwatch._fixes import fix_named
from lit_stallwatch._model.report import Finding, Loop, Results
from lit_stallwatch._report import phrases
from lit_stallwatch._report.finding_text import first_line
from lit_stallwatch._report.phrases import WIDTH, place, short_gain, where, wrapped
from lit_stallwatch._statistics import MIN_NOTED_SAVING
from lit_stallwatch._words import nearby, percent, plain

_HEIGHT = 24  # the lines of a terminal
_GAIN_WIDTH = 13  # "up to 12%" and "about 4.6%" line up within it
_MIN_CHANGE_OF_SAVING = 0.02  # since its warning, for the summary to say so
# Priorities. Where the screen is full, the last is left out first.
_ALWAYS, _FIRST_FEW, _CAVEATS, _FIGURES, _THE_REST, _ASIDE = range(6)


class Whereabouts(NamedTuple):
    folder: str  # of the run's files
    logdir: str  # to give TensorBoard
    script: str | None  # the arguments with which `stallwatch tune` would run this job, if it can


class _Block(NamedTuple):
    priority: int
    lines: list[str]
    heading: str | None = None


def closing_summary(results: Results, loops: list[str], files: Whereabouts, logged: dict[object, Finding]) -> str:
    """`logged` has the warnings as they were when the log gave them, by identity."""
    findings = [finding for finding in results.findings if finding.loop in loops]
    first = fix_first(findings)
    findings.sort(key=lambda finding: finding not in first)
    warnings = [finding for finding in findings if finding.severity == "warning"]
    opportunities = [finding for finding in findings if rule_of(finding).is_opportunity]
    notes = [each for each in findings if each not in warnings and each not in opportunities and _is_notable(each)]
    blocks = [_Block(_ALWAYS, ["StallWatch summary"])]
    for name in loops:
        blocks.append(_Block(_ALWAYS, _verdict_lines(name, results.loops[name])))
        if rates := wrapped(phrases.throughput(results.loops[name]), 2, 4):
            blocks.append(_Block(_FIRST_FEW if name == loops[0] else _ASIDE, rates))
    lists = [("Worth fixing", warnings, 3), ("Opportunities, each by itself", opportunities, 2)]
    ending = ", with the share of the run's time that it saves:"
    for heading, listed, few in lists if first and first[0] in warnings else lists[::-1]:
        blocks += _listed(heading + ending, listed, few, results, logged)
        ending = ":" if listed else ending
        if listed is warnings and len(warnings) > 1 and (joint := phrases.saving_together(results)):
            blocks.append(_Block(_FIRST_FEW, _row(joint[0], f"for {joint[1]} together")))
    blocks += _listed("Notes:", notes, 1, results, logged)
    for key, old in logged.items():
        if old.loop in loops and old.saving and key not in {each.identity for each in (*warnings, *notes)}:
            blocks.append(_Block(_CAVEATS, _row("", f"No longer worth fixing by itself: {old.title}"), "Notes:"))
    blocks += _figures(results, results.loops[loops[0]])
    caveats = filter(None, [phrases.small_print(findings, logged.values()), *results.caveats])
    blocks += [_Block(_CAVEATS, wrapped(f"Caveat: {caveat}", 0, 2)) for caveat in caveats]
    return "\n".join(map(plain, _fitted(blocks, _last_lines(files, [*warnings, *opportunities]))))


def unanalysed(problem: str, folder: str) -> str:
    command = f"stallwatch analyze {shlex.quote(nearby(folder))}"
    return plain(f"StallWatch could not finish its report ({problem}). What was measured is kept: run `{command}`.")


def _is_notable(note: Finding) -> bool:
    return rule_of(note).in_summary and (note.saving is None or note.saving >= MIN_NOTED_SAVING)


def _verdict_lines(name: str, loop: Loop) -> list[str]:
    verdict = f"{loop.headline}." if loop.headline and loop.verdict != "host_bound" else phrases.verdict(loop)
    what_a_step_is = "" if name == "validate" else phrases.steps_from(loop)
    return wrapped(f"{name}: {phrases.steps(loop)}. {verdict} {what_a_step_is}", 0, 2)


def _listed(
    heading: str, findings: list[Finding], few: int, results: Results, logged: dict[object, Finding]
) -> Iterable[_Block]:
    for at, finding in enumerate(findings):
        site, words = next(iter(finding.sites), None), finding.title + where(finding, results)
        if site and site.file and (finding.kind in ("setting", "data_wait")):  # the others' titles name their lines
            words += f", at {place(site)}"
        earlier = logged.get(finding.identity, finding)
        if earlier.saving is not None and abs(earlier.saving - (finding.saving or 0)) >= _MIN_CHANGE_OF_SAVING:
            words += f" (its warning said {percent(earlier.saving)}; the run has changed since)"
        for name, value in finding.advised.items():
            if earlier.advised.get(name, value) != value:
                words += f". Over the whole run, {name}={value} is advised in place of {earlier.advised[name]}"
        lines = _row(short_gain(finding), words)
        if (code := _one_line_of_code(finding)) and len(line := f"{'':{_GAIN_WIDTH + 2}}{code}") <= WIDTH:
            lines.append(line)
        yield _Block(_FIRST_FEW if at < few else _THE_REST, lines, heading)


def _one_line_of_code(finding: Finding) -> str | None:
    """A warning has had its lines in the log. An opportunity shows its edit, and a note on a sync its line."""
    site = next(iter(finding.sites), None)
    if rule_of(finding).is_opportunity:
        example = (site or finding).example  # its names and values are not the user's
        code = (site and site.replacement) or (f"for example: {example}" if example else "")
        return None if "\n" in code else code
    is_sync_note = finding.severity == "note" and site and site.per_step and not finding.in_library
    return f"| {first_line(site)}" if is_sync_note and site and site.text else None


def _row(worth: str, words: str) -> list[str]:
    first, *rest = wrapped(words, _GAIN_WIDTH + 2)
    return [f"{worth:>{_GAIN_WIDTH}}{first[_GAIN_WIDTH:]}", *rest]


def _figures(results: Results, loop: Loop) -> Iterable[_Block]:
    whole_ms = loop.step_ms or 0
    shown = [
        f"{part.replace('_', ' ')} {ms / whole_ms:.0%}"
        for part, ms in loop.breakdown_ms.items()
        if ms is not None and whole_ms and (ms >= 0.01 * whole_ms or part == "data_wait")
    ]
    computing = [phrases.compute_row(row) for row in (loop.modules or loop.operators)[: phrases.SHOWN_COMPUTE_ROWS]]
    while len(computing) > 1 and len(", ".join(computing)) > WIDTH - len("  Profiled operators: ."):
        computing.pop()
    for priority, text in (
        (_FIGURES, phrases.run_time(results)),
        (_FIGURES, f"A step: {', '.join(shown)}." if shown else ""),
        (_FIGURES, f"Profiled operators: {', '.join(computing)}." if computing else ""),
        (_FIGURES, phrases.communication(loop)),
        (_ASIDE, phrases.latency(loop)),
        (_THE_REST, phrases.memory(results.run)),
        (_THE_REST, phrases.settings_in_use(loop)),
    ):
        if text:
            yield _Block(priority, wrapped(text, 2, 4), "Where the time goes:")


def _last_lines(files: Whereabouts, to_act_on: list[Finding]) -> list[str]:
    report, folder = f"Report: {nearby(files.folder)}/report.html", shlex.quote(nearby(files.folder))
    board = f"tensorboard --logdir {shlex.quote(nearby(files.logdir))}"
    if files.script and any(map(_can_be_tried, to_act_on)):
        purpose, command = "to try these fixes and get a patch", f"tune {files.script}"
    elif to_act_on and "://" not in files.folder:
        purpose, command = "to read each fix in full", f"analyze {folder}"
    else:
        return [report, "Next, for the charts:", f"  {board}"]
    by_hand = [f"After a fix by hand, check it: stallwatch verify {files.script}"] if files.script else []
    return [report, f"Charts: {board}", *by_hand, f"Next, {purpose}:", f"  stallwatch {command}"]


def _can_be_tried(finding: Finding) -> bool:
    has_edit = finding.advised or any(site.replacement for site in finding.sites)
    needs_no_edit = (fix := fix_named(finding.subject)) and (fix.compiles or not fix.needs_fresh_process)
    return bool(has_edit or needs_no_edit) and finding.loop == "train" and finding.changes != "training"


def _fitted(blocks: list[_Block], last_lines: list[str]) -> list[str]:
    """Leaves out what matters least, from the end, until the screen holds it all."""
    kept = list(range(len(blocks)))
    while True:
        lines, heading = [], None
        for block in (blocks[at] for at in kept):
            lines += [block.heading] if block.heading and block.heading != heading else []
            lines, heading = lines + block.lines, block.heading or heading
        if any(at not in kept and each.priority < _ASIDE for at, each in enumerate(blocks)):
            lines.append("The report has more.")
        least = max(kept, key=lambda at: (blocks[at].priority, at))
        if len(lines) + len(last_lines) <= _HEIGHT or blocks[least].priority == _ALWAYS:
            return lines + last_lines
        kept.remove(least)
