"""Results as plain text, for a log or a terminal."""

import os
import shlex
import textwrap
from difflib import SequenceMatcher
from pathlib import Path

from lit_stallwatch._advice.switches import ADVICE
from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import TRACE_LOOP, ComputeRow, Finding, Loop, Results, Run, Site
from lit_stallwatch._model.steps import MIB
from lit_stallwatch._words import counted, duration, file_name, gibibytes, listed, nearby, number, percent, plain, rate

_WIDTH, _BAR = 110, 30  # choices, in characters: a line of the log, and the bar of a whole step
_MAX_SITES, _MAX_NOTES = 4, 8  # choices: what a reader takes in at a glance. The report has the rest
_MAX_COMPUTE_ROWS = 3
_CHANGES: dict[str | None, str] = {
    "numerics": " This can change rounding or random numbers.",
    "training": " This can change what is trained, logged or saved.",
}
_STEPS_FROM: dict[str | None, str] = {
    "loader": "A step is one batch from the DataLoader.",
    "optimizer": "A step ends at each step of the optimizer.",
    "module": "A step begins at each call of the model.",
}


def gain(finding: Finding, results: Results | None) -> str:
    """What fixing it is worth, as a sentence."""
    if finding.saving is None or not results:
        return ""
    loop, share = results.loops[finding.loop], percent(finding.saving)
    hedge = {"rough": "roughly ", "bound": "up to "}.get(finding.basis or "", "")
    step_ms, it = loop.step_ms or 0, "It" if rule_of(finding).is_opportunity else "Fixing it"
    if (loop.run_share or 0) < 0.98 or not rule_of(finding).shortens_steps:
        return f"{it} would cut the run's time by {hedge}{share}."
    if finding.loop == TRACE_LOOP and finding.saved_ms and finding.saving:
        step_ms = finding.saved_ms / finding.saving  # the saving is a share of the step with no profiler
    figures = "" if finding.basis == "bound" else f" ({number(step_ms)} -> {number(step_ms * (1 - finding.saving))} ms)"
    return f"{it} would cut step time by {hedge}{share}{figures}."


def short_gain(finding: Finding) -> str:
    if finding.saving is None:
        return "cost unknown" if finding.own_sites and rule_of(finding).has_saving and not finding.in_library else ""
    return {"rough": "about ", "bound": "up to "}.get(finding.basis or "", "") + percent(finding.saving)


def where(finding: Finding, results: Results | None = None) -> str:
    """The loop and rank, where there is more than one that it could be."""
    many_ranks = bool(results and results.loops[finding.loop].ranks) and not rule_of(finding).names_rank
    names = [finding.loop] * (finding.loop not in ("train", TRACE_LOOP))
    names += [f"rank {finding.rank}"] * (many_ranks and finding.rank is not None)
    return f" [{', '.join(names)}]" if names else ""


def site_facts(site: Site) -> str:
    facts = [site.file and site.op, site.per_step and rate(site.per_step)]
    facts += [f"{percent(site.share)} of the time{_computing_and_waiting(site)}" if site.share is not None else None]
    facts += [f"waits {duration(site.blocked_ms)}" if site.blocked_ms else None]
    facts += [f"through {site.library_frame}" if site.library_frame else None]
    return ", ".join(str(fact) for fact in facts if fact)


def _computing_and_waiting(site: Site) -> str:
    times = {"computing": site.cpu_ms or 0, "waiting": site.waiting_ms or 0}
    shown = [f"{duration(ms)} {what}" for what, ms in times.items() if ms > 0.1 * sum(times.values())]
    return f" ({', '.join(shown)})" if shown else ""


def site_lines(site: Site) -> list[str]:
    lines = [f"{nearby(site.place)}: {site.op or 'sync'}", *_indented(first_line(site), 4)]
    return list(
        map(plain, [*lines, *wrapped(f"Fix: {fix_words(site)}", 2), *(f"    {line}" for line in fix_code(site))])
    )


def first_line(site: Site) -> str | None:
    return site.text and site.text.split("\n")[0]


def fix_words(of: Site | Finding) -> str:
    return of.fix + _CHANGES.get(of.changes, "")


def example_code(of: Site | Finding) -> list[str]:
    return ["# for example:", *of.example.split("\n")] if of.example else []


def fix_code(site: Site) -> list[str]:
    """The edited line, or the lines that a longer edit takes out and puts in, or else an example."""
    if not site.replacement:
        return example_code(site)
    before, after = ([line.strip() for line in code.split("\n")] for code in (site.text or "", site.replacement))
    if len(before) == len(after) == 1:
        return after
    lines = []
    for change, old_start, old_end, start, end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if change != "equal":
            number = (site.line or 1) + old_start
            lines += [f"{number + at} - {line}" for at, line in enumerate(before[old_start:old_end])]
            lines += [f"{number + at} + {line}" for at, line in enumerate(after[start:end])]
    return lines


def warning(finding: Finding, results: Results) -> str:
    return "StallWatch: " + "\n".join(_finding_lines(finding, results))


def live_finding(finding: Finding) -> str:
    """One that is said before any analysis."""
    return "StallWatch: " + "\n".join(_finding_lines(finding, None))


def step_time(loop: Loop) -> str:
    return "an unknown time" if loop.step_ms is None else duration(loop.step_ms)


def steps_from(loop: Loop) -> str:
    """How steps were told, where the user has not marked them."""
    return _STEPS_FROM.get(loop.steps_from, "")


def run_time(results: Results) -> str:
    """Where the whole run's time went."""
    split = results.run_time_ms or {}
    whole_ms = sum(split.values())
    shown = [f"{run_part(name)} {ms / whole_ms:.0%}" for name, ms in split.items() if ms > 0.005 * whole_ms]
    return f"The run took {duration(whole_ms)}: {', '.join(shown)}." if shown else ""


def memory(run: Run) -> str:
    if not (run.peak_memory_bytes and run.device_memory_bytes):
        return ""
    return (
        f"GPU memory peaked at {gibibytes(run.peak_memory_bytes / MIB)} of {gibibytes(run.device_memory_bytes / MIB)}."
    )


def settings_in_use(loop: Loop) -> str:
    names = [ADVICE[subject].what if subject in ADVICE else subject for subject in loop.settings_in_use]
    return f"Already in use: {listed(names, len(names))}." if names else ""


def speed(flops_per_s: float) -> str:
    return f"{number(flops_per_s / 1e12)} TFLOP/s" if flops_per_s >= 1e12 else f"{number(flops_per_s / 1e9)} GFLOP/s"


def run_part(name: str) -> str:
    return "start-up" if name == "start_up" else name.replace("_", " ")


def closing_summary(results: Results, loops: list[str], folder: str, logdir: str) -> str:
    lines = ["StallWatch summary", *_body(results, loops, in_full=False)]
    lines.append(f"Report: {nearby(folder)}/report.html")
    lines.append(f"Open with: tensorboard --logdir {shlex.quote(nearby(logdir))}")
    return "\n".join(map(plain, lines))


def to_text(results: Results) -> str:
    return "\n".join(map(plain, _body(results, list(results.loops), in_full=True)))


def unanalysed(problem: str, folder: str) -> str:
    command = f"stallwatch analyze {shlex.quote(nearby(folder))}"
    return plain(f"StallWatch could not finish its report ({problem}). What was measured is kept: run `{command}`.")


def common_folder(folder: str, logdir: str | None) -> str:
    """The one to give TensorBoard, so that it shows both the scalars and the traces."""
    if not logdir or "://" in folder or "://" in logdir:
        return logdir or folder
    return os.path.commonpath([folder, Path(logdir).absolute()])


def _body(results: Results, loops: list[str], *, in_full: bool) -> list[str]:
    lines = []
    for name in loops:
        lines += _loop_lines(name, results.loops[name], brief=not in_full and name == "validate" and len(loops) > 1)
    lines += [*wrapped(run_time(results), 0, 2), *wrapped(memory(results.run), 0)]
    findings = [finding for finding in results.findings if finding.loop in loops]
    warnings = [finding for finding in findings if finding.severity == "warning"]
    for finding in warnings:
        brief = [f"  {short_gain(finding):>10}  {finding.title}{where(finding, results)}"]
        lines += (
            ["", *_finding_lines(finding, results)] if in_full else ["Worth fixing:"] * (finding is warnings[0]) + brief
        )
    if warnings and results.saving_if_all_fixed and sum(f.basis != "bound" for f in warnings) > 1:
        lines.append(f"With all of them fixed: {percent(results.saving_if_all_fixed)} less time.")
    lines += _opportunity_lines([each for each in findings if rule_of(each).is_opportunity], results, in_full)
    notes = [finding for finding in findings if finding.severity == "note" and not rule_of(finding).is_opportunity]
    notes = [finding for finding in notes if in_full or rule_of(finding).in_summary]
    lines += [""] * in_full + ["Notes:"] if notes else []
    for finding in notes[:_MAX_NOTES]:
        lines += _note_lines(finding, results, in_full)
    lines += [f"  and {len(notes) - _MAX_NOTES} more, in the report"] * (len(notes) > _MAX_NOTES)
    for name in loops if in_full else ():
        lines += _call_lines(results.loops[name])
    lines += [""] * in_full + ["Caveats:"] if results.caveats else []
    return lines + [line for caveat in results.caveats for line in wrapped(f"- {caveat}", 2, 4)]


def _loop_lines(name: str, loop: Loop, *, brief: bool) -> list[str]:
    lines = wrapped(f"{name}: {counted(loop.steps, 'step')} of {step_time(loop)}. {loop.summary}", 0, 2)
    lines += wrapped(steps_from(loop), 2)
    for part, ms in loop.breakdown_ms.items() if loop.step_ms and not brief else ():
        if ms is not None and loop.step_ms and (ms >= 0.005 * loop.step_ms or part == "data_wait"):
            hidden = loop.hidden_data_wait_ms if part == "data_wait" else None
            aside = f"  (and {duration(hidden)} hidden)" if hidden and hidden >= 0.01 * loop.step_ms else ""
            bar = "#" * round(_BAR * min(ms / loop.step_ms, 1))
            lines.append(
                f"  {part.replace('_', ' '):<11}{bar:<{_BAR}} {number(ms):>7} ms {ms / loop.step_ms:>4.0%}{aside}"
            )
    if not brief:
        lines += [*_compute_lines("module", loop.modules), *_compute_lines("operator", loop.operators)]
        lines += wrapped(settings_in_use(loop), 2, 4)
    if loop.exposed_communication_ms:
        lines.append(f"  Communication that nothing overlaps: {duration(loop.exposed_communication_ms)} a step.")
    if not loop.breakdown_ms.get("backward") and not brief and loop.latency_ms and loop.steps > 2:
        lines.append("  Latency: " + ", ".join(f"{key} {duration(ms)}" for key, ms in loop.latency_ms.items()))
    if loop.slowest_steps and not brief and loop.slowest_steps[0].step_ms > 2 * (loop.step_ms or 0):
        slowest = (f"{each.step} ({duration(each.step_ms)}, {each.cause})" for each in loop.slowest_steps[:3])
        lines += wrapped(f"Slowest steps: {', '.join(slowest)}", 2, 4)
    return lines


def _compute_lines(what: str, rows: list[ComputeRow]) -> list[str]:
    shown = []
    for row in rows[:_MAX_COMPUTE_ROWS]:
        facts = [row.file and f"{file_name(row.file)}:{row.line}", row.flops_per_s and speed(row.flops_per_s)]
        shown.append(f"{row.name} {row.share:.0%}" + f" ({', '.join(map(str, filter(None, facts)))})" * any(facts))
    return wrapped(f"Compute by {what}: {', '.join(shown)}", 2, 4) if shown else []


def _opportunity_lines(findings: list[Finding], results: Results, in_full: bool) -> list[str]:
    lines = [""] * in_full + ["Opportunities, each by itself:"] if findings else []
    for finding in findings:
        if in_full:
            lines += [f"  {line}" for line in _finding_lines(finding, results)]
            continue
        site = finding.sites[0] if finding.sites else None
        place = f" at {nearby(site.place)}" if site else ""
        lines.append(
            f"  {short_gain(finding):>10}  {finding.title}{where(finding, results)}{place}, changes {finding.changes}"
        )
        code = fix_code(site) if site and site.replacement else [(site or finding).example or ""]
        lines += [f"{'':14}{line}" for line in code if line and "\n" not in line]
    return lines


def _finding_lines(finding: Finding, results: Results | None) -> list[str]:
    lines = [f"{finding.title}{where(finding, results)}. {gain(finding, results)}".rstrip()]
    if finding.sites and not (finding.own_sites and rule_of(finding).has_fix):
        return list(map(plain, [*lines, *_time_lines(finding)]))
    sites = list({site.place: site for site in reversed(finding.sites)}.values())[::-1]
    placed = [site for site in finding.sites if site.file] or finding.sites
    sites = [site for site in sites if site.file] or sites
    for site in sites[:_MAX_SITES]:
        if (site.file or site.op) and (len(sites) > 1 or not site.text or not site.per_step):
            lines += _indented(f"{nearby(site.place)}: {site_facts(site)}".removesuffix(": "), 2)
        lines += _indented(first_line(site), 4)
        if site.text and len(sites) == 1 and _other_library(site):
            lines += _indented(f"(through {site.library_frame})", 4)
    lines += [f"  and {len(sites) - _MAX_SITES} more, in the report"] * (len(sites) > _MAX_SITES)
    lines += wrapped(finding.message, 2)
    # The saving is that of all the fixes, so each is given, also for the lines that aren't listed above.
    fixes: dict[str, dict[tuple[str, ...], None]] = {fix_words(site): {} for site in placed} or {fix_words(finding): {}}
    if finding.example:
        fixes[fix_words(finding)][tuple(example_code(finding))] = None
    for site in placed:
        fixes[fix_words(site)][tuple(fix_code(site))] = None
    for fix, blocks in fixes.items():
        lines += [*wrapped(f"Fix: {fix}", 2), *(f"    {line}" for block in blocks for line in block)]
    return list(map(plain, lines))


def _time_lines(finding: Finding) -> list[str]:
    """For a finding whose sites show where its time goes. It has one fix, which speaks of the first of them."""
    lines = []
    for site in finding.sites[:_MAX_SITES]:
        lines += [f"  {nearby(site.place)}: {site_facts(site)}", *_indented(first_line(site), 4)]
    lines += [*wrapped(finding.message, 2), *wrapped(f"Fix: {fix_words(finding)}", 2)]
    return lines + [f"    {line}" for line in fix_code(finding.sites[0])]


def _note_lines(finding: Finding, results: Results, in_full: bool) -> list[str]:
    if finding.in_library:
        return _library_lines(finding, results, in_full)
    if in_full and finding.sites and finding.saving is None and not finding.own_sites:
        return [plain(f"  {line}") for line in _finding_lines(finding, results)]
    site = finding.own_sites[0] if finding.own_sites else None
    facts = [
        site and site.per_step and rate(site.per_step),
        finding.saving is not None and f"a fix saves {short_gain(finding)}",
    ]
    line = f"  {finding.title}{where(finding, results)}"
    line += f" ({', '.join(map(str, filter(None, facts)))})" if any(facts) else ""
    line += f": {first_line(site)}" if site and site.text else ""
    line += f" (through {frame.partition(':')[0]})" if (frame := site and _other_library(site)) else ""
    lines = [line, *wrapped(finding.message, 4) * in_full]
    if in_full and site and finding.saving is None:  # it may well matter, so it gets its fix
        lines += [*wrapped(f"Fix: {fix_words(finding)}", 4), *(f"      {code}" for code in fix_code(site))]
    return lines


def _library_lines(finding: Finding, results: Results, in_full: bool) -> list[str]:
    lines = [f"  {finding.title}{where(finding, results)}", *wrapped(finding.message, 4) * in_full]
    for site in finding.sites[: _MAX_SITES * in_full]:
        lines += [f"    {site.place.rpartition('site-packages/')[2]}: {site.text or site.function}"]
    return lines + wrapped(finding.fix, 4)


def _call_lines(loop: Loop) -> list[str]:
    lines = ["", "Runtime calls that take the most host time in the trace:"] if loop.calls else []
    for call in loop.calls:
        behind = f", from {', '.join(call.ops)}" if call.ops else ""
        lines.append(f"  {call.name}: {duration(call.host_ms)} a step, {rate(call.per_step)}{behind}")
        lines += wrapped(call.meaning, 4)
    return lines


def _other_library(site: Site) -> str | None:
    """torch's own wrappers say nothing that the line doesn't."""
    return None if (site.library_frame or "").startswith("torch/") else site.library_frame


def _indented(text: str | None, by: int) -> list[str]:
    return [" " * by + str(text)] if text else []


def wrapped(text: str, indent: int, later: int | None = None) -> list[str]:
    first, rest = " " * indent, " " * (indent if later is None else later)
    wrapper = textwrap.TextWrapper(_WIDTH, first, rest, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(plain(text))
