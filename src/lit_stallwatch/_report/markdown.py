"""Findings as Markdown, for TensorBoard's Text tab."""

import re

from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import Results
from lit_stallwatch._report.finding_text import finding_lines
from lit_stallwatch._report.phrases import caveats, run_time, steps, throughput, where
from lit_stallwatch._words import plain

_MARKUP = re.compile(r"[\\`*\[\]<>&|~#!]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(results: Results) -> str:
    blocks = [
        f"**{_text(name)}**: {steps(loop)}. {_text(loop.summary)} {_text(throughput(loop))}".rstrip()
        for name, loop in results.loops.items()
    ]
    blocks += filter(None, [_text(run_time(results))])
    for finding in results.findings:
        label = "Opportunity" if rule_of(finding).is_opportunity else finding.severity.title()
        blocks.append(f"### {label}: {_text(finding.title + where(finding, results))}")
        blocks.append("\n".join(f"    {line}" for line in finding_lines(finding, results, in_full=True)))
    return "\n\n".join(blocks + [f"*Caveat:* {_text(caveat)}" for caveat in caveats(results)])


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", plain(text))
