"""What `tune` leaves for a person."""

import os
import re

from lit_stallwatch._findings import rule_of
from lit_stallwatch._judge.timing import LEAST_GAIN
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.tuning import Left
from lit_stallwatch._report.phrases import fix_words
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.candidates import LOADER_KEYWORDS, Candidate
from lit_stallwatch._tune.editor import Editor
from lit_stallwatch._words import file_name, nearby


def place_of(variant: Variant, path: str, line: int) -> str:
    """As the line is numbered without the patch."""
    return f"{nearby(path.rpartition('site-packages/')[2])}:{variant.original_line(path, line)}"


def _without_the_patch(variant: Variant, text: str) -> str:
    """Renumbers each `train.py:12` in it."""
    paths = {file_name(path): path for path in variant.edited}

    def renumbered(place: re.Match[str]) -> str:
        name, line = place.groups()
        return f"{name}:{variant.original_line(paths[name], int(line))}"

    return re.sub(rf"\b({'|'.join(map(re.escape, paths))}):(\d+)", renumbered, text) if paths else text


def left_to_do(run: Measured, variant: Variant, script: list[str], tried: list[Candidate]) -> list[Left]:
    """`run` is of that form of the script. Advice that a trial has settled is not given again."""
    left, editor = [], Editor(variant, run.record, script)
    for finding in run.results.findings:
        rule, site = rule_of(finding), next((site for site in finding.sites if site.file and site.line), None)
        matters = finding.severity == "warning" or (rule.is_opportunity and (finding.saving or 0) >= LEAST_GAIN)
        was_tried = any((each.finding.kind, each.finding.subject) == (finding.kind, finding.subject) for each in tried)
        if not (matters and rule.has_fix) or (was_tried and (finding.kind == "setting" or not site)):
            continue
        only_the_line = was_tried and site and not finding.own_sites
        fix = _without_the_patch(variant, fix_words(site if site and only_the_line else finding))
        why_not = None if was_tried else _why_not_tried(finding, editor)
        left.append(
            Left(
                title=_without_the_patch(variant, finding.title),
                place=place_of(variant, os.path.realpath(site.file or ""), site.line or 0) if site else None,
                saving=finding.saving,
                is_ceiling=finding.basis == "bound" or bool(only_the_line),
                fix=f"{fix} It was not tried. {why_not}" if why_not else fix,
            )
        )
    return left


def _why_not_tried(finding: Finding, editor: Editor) -> str | None:
    names = (name for name in LOADER_KEYWORDS if name in finding.advised)
    return next(filter(None, (editor.why_not_on_loader(name, finding.advised[name]) for name in names)), None)
