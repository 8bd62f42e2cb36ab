"""One finding as plain text: what and how much, each line with its fix, and why."""

import textwrap
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import groupby

from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import Finding, Results, Site
from lit_stallwatch._report.phrases import WIDTH, fix_words, gain, place, site_facts, small_print, where, wrapped
from lit_stallwatch._words import counted, percent, plain, rate

_MAX_LOGGED_LINES = 3
_MIN_LOGGED_SHARE = 0.15  # of a finding's time, for any line but its first


def warning(finding: Finding, results: Results | None, earlier: Iterable[Finding] = ()) -> str:
    """For the log, which has had the `earlier` ones. A finding that is said before any analysis has no `results`."""
    lines = finding_lines(finding, results, in_full=False, prefix="StallWatch: ")
    return "\n".join([*lines, *wrapped(small_print([finding], earlier), 2)])


def finding_lines(finding: Finding, results: Results | None, *, in_full: bool, prefix: str = "") -> list[str]:
    title, worth = f"{prefix}{finding.title}{where(finding, results)}.", gain(finding, results)
    one_line = f"{title} {worth}".rstrip()
    lines = [one_line] if len(one_line) <= WIDTH else [*wrapped(title, 0, 2), *wrapped(worth, 2)]
    if not finding.sites:
        lines += _fix_lines(finding, 2)
    elif finding.own_sites and rule_of(finding).has_fix:
        lines += _lines_to_fix(finding, in_full)
    else:
        lines += _lines_that_take_the_time(finding, in_full)
    why = finding.message if in_full else finding.why or finding.message
    return list(map(plain, lines + wrapped(f"Why: {why}", 2, 4)))


def site_lines(site: Site) -> list[str]:
    """A sync that a test has found."""
    return list(map(plain, [f"{place(site)}: {site.op or 'sync'}", *_source_lines(site), *_fix_lines(site, 2)]))


def first_line(site: Site) -> str | None:
    return site.text and site.text.split("\n")[0]


def example_code(of: Site | Finding) -> list[str]:
    return ["# for example:", *of.example.split("\n")] if of.example else []


def diff_lines(site: Site) -> list[str]:
    """The lines that its replacement takes out and puts in, numbered where there may be doubt which they are."""
    before, after = ([line.strip() for line in (code or "").split("\n")] for code in (site.text, site.replacement))
    lines = []
    for change, old_start, old_end, start, end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if change != "equal":
            for sign, changed in (("-", before[old_start:old_end]), ("+", after[start:end])):
                for number, line in enumerate(changed, (site.line or 1) + old_start):
                    lines.append(f"{number} {sign} {line}" if len(before) > 1 else f"{sign} {line}")
    return lines


def sites_to_fix(finding: Finding, most: int | None = None) -> list[Site]:
    """Each line once for each of its fixes, with those that share it. One with no line is shown if none has one."""
    sites = [site for site in finding.sites if site.file] or finding.sites
    fixes = [site.fix for site in sites]
    once = {(site.place, site.fix): site for site in reversed(sites)}
    return sorted(sorted(once.values(), key=sites.index)[:most], key=lambda site: fixes.index(site.fix))


def _lines_to_fix(finding: Finding, in_full: bool) -> list[str]:
    shown, lines = sites_to_fix(finding, None if in_full else _MAX_LOGGED_LINES), []
    for _, alike in groupby(shown, lambda site: (site.fix, site.example, site.changes)):
        for site in alike:
            facts = site_facts(site) if in_full else rate(site.per_step) if site.per_step else ""
            lines += [*_place_lines(site, facts), *_source_lines(site)]
        lines += _fix_lines(site, 4)
    lines += [f"    {line}" for line in example_code(finding)]
    if more := len(sites_to_fix(finding)) - len(shown):
        lines.append(f"  The saving includes {counted(more, 'more line')}: the report has each, with its fix.")
    return lines


def _lines_that_take_the_time(finding: Finding, in_full: bool) -> list[str]:
    """The finding's own fix speaks of the first of them."""
    lines = []
    for at, site in enumerate(finding.sites if in_full else finding.sites[:_MAX_LOGGED_LINES]):
        if at and not in_full and site.share is not None and site.share < _MIN_LOGGED_SHARE:
            break
        share = f"{percent(site.share)} of the time" if site.share else None
        brief = ", ".join(filter(None, [site.file and site.op, share]))
        lines += [*_place_lines(site, site_facts(site) if in_full else brief), *_source_lines(site)]
        if not at:
            lines += wrapped(f"Fix: {fix_words(finding)}", 4, 6) + [f"      {line}" for line in example_code(site)]
        elif site.fix not in finding.fix:
            lines += _fix_lines(site, 4)
    return lines


def _place_lines(site: Site, facts: str) -> list[str]:
    return wrapped(f"{place(site)}: {facts}".removesuffix(": "), 2, 6) if site.file or site.op else []


def _source_lines(site: Site) -> list[str]:
    """A line that is to be pasted is never cut."""
    if site.replacement:
        return [f"    {line}" for line in diff_lines(site)]
    text = first_line(site)
    return [f"    | {text if len(text) <= WIDTH - 6 else textwrap.wrap(text, WIDTH - 10)[0] + ' ...'}"] if text else []


def _fix_lines(of: Site | Finding, indent: int) -> list[str]:
    lines = wrapped(f"Fix: {fix_words(of)}", indent, indent + 2)
    return lines + [f"{'':{indent + 2}}{line}" for line in example_code(of)]
