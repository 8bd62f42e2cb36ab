"""Findings as Markdown, for TensorBoard's Text tab."""

import re

from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import Results
from lit_stallwatch._report.text import example_code, fix_code, fix_words, gain, run_time, site_facts, step_time, where
from lit_stallwatch._words import counted, plain

_MARKUP = re.compile(r"[\\`*\[\]<>&|~#!]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(results: Results) -> str:
    blocks = [
        f"**{_text(name)}**: {counted(loop.steps, 'step')} of {step_time(loop)}. {_text(loop.summary)}"
        for name, loop in results.loops.items()
    ]
    blocks += filter(None, [_text(run_time(results))])
    for finding in results.findings:
        label = "Opportunity" if rule_of(finding).is_opportunity else finding.severity.title()
        blocks.append(f"### {label}: {_text(finding.title + where(finding, results))}")
        blocks.append(_text(f"{gain(finding, results)} {finding.message}".strip()))
        for site in finding.sites:
            blocks += [f"{_code(site.place)} {_text(site_facts(site))}", *_block((site.text or "").split("\n"))] * bool(
                site.file or site.op
            )
        blocks.append(f"**Fix:** {_text(fix_words(finding))}")
        blocks += _block(example_code(finding))
        blocks += dict.fromkeys(block for site in finding.sites for block in _block(fix_code(site)))
    return "\n\n".join(blocks + [f"*Caveat:* {_text(caveat)}" for caveat in results.caveats])


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", plain(text))


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {plain(text)} {fence}"


def _block(lines: list[str]) -> list[str]:
    return ["\n".join(f"    {plain(line.expandtabs())}" for line in lines)] if any(lines) else []
