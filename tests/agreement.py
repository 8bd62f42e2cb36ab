"""What a reader assumes of any report. `python tests/agreement.py PATH...` checks any runs or traces."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._findings import rule_of
from lit_stallwatch._report.finding_text import warning
from lit_stallwatch._report.page import page_data
from lit_stallwatch._report.phrases import short_gain
from lit_stallwatch._report.summary import Whereabouts, closing_summary
from lit_stallwatch._report.text import to_text
from lit_stallwatch._store.results import to_json
from lit_stallwatch._words import duration, number, percent

NUMBER = r"([\d,.]*\d)"
ROUNDING = 0.02  # a figure is shown with two or three digits
CAVEATS = ("rounding or random numbers", "what is trained, logged or saved", "nly a trial can tell", "gains by itself")


def disagreements(results):
    shown = Shown(results)
    checks = parts_add_up, savings_start_from_the_step, no_fix_saves_more_than_all, fix_first, one_figure, said_once
    return [f"{check.__name__}: {problem}" for check in checks for problem in check(results, shown)]


class Shown:
    def __init__(self, results):
        self.json, self.page = json.loads(to_json(results)), page_data(results)
        self.text = one_line(to_text(results))
        self.summary = one_line(closing_summary(results, list(results.loops), Whereabouts("run", ".", None), {}))


def one_line(text):
    return " ".join(text.split())


def offered(results):
    return [each for each in results.findings if each.severity == "warning" or rule_of(each).is_opportunity]


def numbers(pattern, text):
    match = re.search(pattern.replace("#", NUMBER), text)
    return [float(each.replace(",", "")) for each in match.groups()] if match else None


def differ(one, other, of=None):
    return abs(one - other) > ROUNDING * (of or max(one, other)) + 0.006


def parts_add_up(results, shown):
    for name, loop in results.loops.items():
        for each in (each for each in (loop, *(loop.ranks or ())) if each.step_ms):
            parts = [ms for ms in each.breakdown_ms.values() if ms is not None]
            if min(parts) < 0 or differ(sum(parts), each.step_ms):
                yield f"{name}: parts of {sum(parts)} ms in a step of {each.step_ms}"
            waits = each.communication_ms
            if differ(sum(waits.values()), each.exposed_communication_ms or 0):
                yield f"{name}: {each.exposed_communication_ms} ms of communication, of which the parts have {waits}"
            if any(ms > (each.breakdown_ms[part] or 0) + 1e-6 for part, ms in waits.items()):
                yield f"{name}: a part is shorter than the communication in it"
        for rows in (loop.modules, loop.operators):
            if rows and (sum(row.share for row in rows) > 1.001 or sum(row.ms for row in rows) > 1.05 * loop.step_ms):
                yield f"{name}: operators of {sum(row.ms for row in rows)} ms in a step of {loop.step_ms}"
    for finding in results.findings:
        if sum(site.share or 0 for site in finding.sites) > 1.001:
            yield f"{finding.title}: its lines have more than all of its time"
        lines_ms = sum((site.cpu_ms or 0) + (site.waiting_ms or 0) for site in finding.sites)
        if (batch := numbers(r"(?:A batch takes|batches take) # ms", finding.message)) and lines_ms > 1.01 * batch[0]:
            yield f"{finding.title}: lines of {lines_ms} ms in a batch of {batch[0]}"
        idle = numbers("stands idle for # ms", finding.message)
        if idle and (lanes := finding.timeline and finding.timeline.now):
            busy_ms = reached = 0
            for start, end, _ in sorted(lanes.device):
                busy_ms, reached = busy_ms + max(end - max(start, reached), 0), max(reached, end)
            # The picture is of one step, and the text of their mean.
            if idle[0] > lanes.step_ms - busy_ms + 0.05 * lanes.step_ms:
                yield f"{finding.title}: idle for {idle[0]} ms, and for {lanes.step_ms - busy_ms} in its picture"


def savings_start_from_the_step(results, shown):
    for finding, card in zip(results.findings, shown.page["findings"], strict=True):
        loop = results.loops[finding.loop]
        if finding.saved_ms and finding.saving < 0.99:
            if differ(share := finding.saved_ms / loop.step_ms * loop.run_share, finding.saving):
                yield f"{finding.title}: saves {finding.saving}, though its milliseconds are {share} of the run"
        if arrow := numbers(r"\(# -> # ms", card["gain"]):
            if number(arrow[0]) != number(loop.step_ms):
                yield f"{finding.title}: starts from {arrow[0]} ms, in a step of {loop.step_ms}"
            elif differ(arrow[0] - arrow[1], finding.saved_ms, of=arrow[0]):
                yield f"{finding.title}: {arrow} for a saving of {finding.saved_ms} ms"
        both = numbers(r"takes # ms under the profiler, and (?:about )?# ms", finding.message)
        steps_ms = [each.step_ms for each in (loop, *(loop.ranks or ()))]
        if both and finding.loop == "trace" and all(differ(ms, step) for ms in both for step in steps_ms):
            yield f"{finding.title}: {both} for a step of {loop.step_ms}"


def no_fix_saves_more_than_all(results, shown):
    warnings = [each for each in results.findings if each.severity == "warning" and each.saving]
    for finding in (each for each in warnings if each.expected_saving and each.loop in results.first_stage):
        loop = results.loops[finding.loop]
        if finding.saving > (results.saving_if_all_fixed or 0) + 1e-6:
            yield f"{finding.title}: saves {finding.saving}, and all {results.saving_if_all_fixed}"
        fixed_ms = loop.step_ms - finding.saved_ms
        if rule_of(finding).shortens_steps and (loop.fixed_step_ms or 0) > fixed_ms + ROUNDING * loop.step_ms:
            yield f"{finding.title}: leaves {fixed_ms} ms, and all {loop.fixed_step_ms}"
    for text in (shown.text, shown.summary, str(shown.page["together"])):
        joint = numbers("them all would cut the run's time by #%", text) or numbers("#% for them all", text)
        savings = [*(each.saving for each in warnings), *(each.expected_saving or 0 for each in offered(results))]
        if joint and 100 * max(savings) > joint[0] + 0.5:
            yield f"all of them are said to save {joint[0]}%, and one more"


def fix_first(results, shown):
    best = max(offered(results), key=lambda each: each.expected_saving or 0, default=None)
    if not (best and best.expected_saving):
        return
    first = [results.findings[at] for at in shown.page["first"]]
    if best.saving != first[-1].saving or any(each.saving for each in first[:-1]):
        yield f"{first[-1].title} comes first on the page, and not {best.title}"
    if len(offered(results)) > 1 and not re.search(
        r"Fix first: (.* Then: )?" + re.escape(one_line(best.title)), shown.text
    ):
        yield f"{best.title} doesn't come first in the text"
    row = re.search(r"(about |up to )?<?[\d.]+%", shown.summary.partition("saves:")[2])
    if not row or row[0] != short_gain(best):
        yield f"{best.title} doesn't come first in the summary"


def one_figure(results, shown):
    for name, loop in shown.json["loops"].items():
        if loop["step_ms"] and not all(
            f"of {duration(loop['step_ms'])}." in each for each in (shown.text, shown.summary)
        ):
            yield f"{name}: the log doesn't have its step"
        if any(shown.page["loops"][name][key] != value for key, value in loop.items() if not isinstance(value, list)):
            yield f"{name}: the page has other figures than the JSON"
    for finding, stored, card in zip(results.findings, shown.json["findings"], shown.page["findings"], strict=True):
        if stored["saving"] and stored["severity"] == "warning":
            places = one_line(warning(finding, results)), shown.text, card["gain"], card["short_gain"]
            if not all(percent(stored["saving"]) in each for each in places):
                yield f"{finding.title}: not every place has its saving"


def said_once(results, shown):
    for text in (shown.text, shown.summary, str([*shown.page["findings"], *shown.page["caveats"]])):
        yield from (f'"{words}" comes {text.count(words)} times' for words in CAVEATS if text.count(words) > 1)
    alike = Counter(re.sub(r"[\d.]+%", "", each) for each in results.caveats)
    yield from (f'"{words}" comes {count} times' for words, count in alike.items() if count > 1)


if __name__ == "__main__":
    found = {path: disagreements(analyse_paths([Path(path)])) for path in sys.argv[1:]}
    print(*(f"{path}: {problem}" for path, problems in found.items() for problem in problems), sep="\n")
    print(f"{sum(map(bool, found.values()))} of {len(found)} reports disagree with themselves.")
    sys.exit(any(found.values()))
