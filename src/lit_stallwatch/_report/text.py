"""The whole report as plain text, for a terminal."""

from lit_stallwatch._analysis.verdict import fix_first, is_offered
from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import TRACE_LOOP, Finding, Loop, Results
from lit_stallwatch._report import phrases
from lit_stallwatch._report.finding_text import finding_lines, first_line
from lit_stallwatch._report.phrases import place, short_gain, where, wrapped
from lit_stallwatch._words import duration, number, plain, rate

_BAR_WIDTH = 30  # of a whole step
_MAX_SITES, _MAX_NOTES = 4, 8


def to_text(results: Results) -> str:
    lines = [line for name, loop in results.loops.items() for line in _loop_lines(name, loop)]
    lines += [*wrapped(phrases.run_time(results), 0, 2), *wrapped(phrases.memory(results.run), 0)]
    if first := [f"{each.title}{where(each, results)}." for each in fix_first(results.findings)]:
        is_the_only_one = sum(map(is_offered, results.findings)) == 1
        lines += [] if is_the_only_one else ["", *wrapped(f"Fix first: {' Then: '.join(first)}", 0, 2)]
    warnings = [finding for finding in results.findings if finding.severity == "warning"]
    for finding in warnings:
        lines += ["", *finding_lines(finding, results, in_full=True)]
    if together := phrases.together(results):
        lines += ["", together]
    if opportunities := [finding for finding in results.findings if rule_of(finding).is_opportunity]:
        lines += ["", "Opportunities, each by itself:"]
        lines += [line for finding in opportunities for line in ("", *finding_lines(finding, results, in_full=True))]
    if notes := [finding for finding in results.findings if finding not in warnings and finding not in opportunities]:
        lines += ["", "Notes:", *(line for finding in notes[:_MAX_NOTES] for line in _note_lines(finding, results))]
        lines += [f"  and {len(notes) - _MAX_NOTES} more, in the report"] if len(notes) > _MAX_NOTES else []
    lines += [line for loop in results.loops.values() for line in _call_lines(loop)]
    if caveats := phrases.caveats(results):
        lines += ["", "Caveats:", *(line for caveat in caveats for line in wrapped(f"- {caveat}", 2, 4))]
    return "\n".join(map(plain, lines))


def _loop_lines(name: str, loop: Loop) -> list[str]:
    lines = wrapped(f"{name}: {phrases.steps(loop)}. {phrases.verdict(loop)}", 0, 2)
    lines += wrapped(phrases.steps_from(loop), 2) + wrapped(phrases.throughput(loop), 2, 4)
    for part, ms in loop.breakdown_ms.items():
        if ms is not None and loop.step_ms and (ms >= phrases.MIN_SHOWN_SHARE * loop.step_ms or part == "data_wait"):
            hidden = loop.hidden_data_wait_ms if part == "data_wait" else None
            aside = f"  (and {duration(hidden)} hidden)" if hidden and hidden >= 0.01 * loop.step_ms else ""
            waiting_ms = loop.communication_ms.get(part, 0)
            aside += f"  ({duration(waiting_ms)} is communication)" if waiting_ms >= 0.01 * loop.step_ms else ""
            own, whole = (round(_BAR_WIDTH * min(each / loop.step_ms, 1)) for each in (ms - waiting_ms, ms))
            bar = ("#" * own).ljust(whole, ".")
            lines.append(
                f"  {part.replace('_', ' '):<11}{bar:<{_BAR_WIDTH}} {number(ms):>7} ms {ms / loop.step_ms:>4.0%}{aside}"
            )
    for what, rows in (("module", loop.modules), ("operator", loop.operators)):
        if shown := ", ".join(map(phrases.compute_row, rows[: phrases.SHOWN_COMPUTE_ROWS])):
            lines += wrapped(f"Compute by {what}: {shown}", 2, 4)
    lines += wrapped(phrases.OF_OPERATORS, 4) if loop.operators and name != TRACE_LOOP else []
    lines += wrapped(phrases.settings_in_use(loop), 2, 4)
    lines += wrapped(phrases.communication(loop), 2) + wrapped(phrases.latency(loop), 2, 4)
    if loop.slowest_steps and loop.slowest_steps[0].step_ms > 2 * (loop.step_ms or 0):
        slowest = (f"{each.step} ({duration(each.step_ms)}, {each.cause})" for each in loop.slowest_steps[:3])
        lines += wrapped(f"Slowest steps: {', '.join(slowest)}", 2, 4)
    return lines


def _note_lines(finding: Finding, results: Results) -> list[str]:
    title = finding.title + where(finding, results)
    if finding.in_library:
        sites = [f"    {place(site)}: {site.text or site.function}" for site in finding.sites[:_MAX_SITES]]
        return [*wrapped(title, 2, 4), *wrapped(finding.message, 4), *sites, *wrapped(finding.fix, 4)]
    if finding.sites and finding.saving is None:  # it may well matter, so it gets its fix
        return [f"  {line}" for line in finding_lines(finding, results, in_full=True)]
    lines = wrapped(title if finding.saving is None else f"{title} (a fix saves {short_gain(finding)})", 2, 4)
    if finding.own_sites and (text := first_line(finding.own_sites[0])):
        lines.append(f"    | {text}")
    return lines + wrapped(finding.message, 4)


def _call_lines(loop: Loop) -> list[str]:
    lines = ["", "Runtime calls that take the most host time in the trace:"] if loop.calls else []
    for call in loop.calls:
        behind = f", from {', '.join(call.ops)}" if call.ops else ""
        lines.append(f"  {call.name}: {duration(call.host_ms)} a step, {rate(call.per_step)}{behind}")
        lines += wrapped(call.meaning, 4)
    return lines
