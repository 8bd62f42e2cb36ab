"""Findings as a table, for an experiment tracker."""

from lit_stallwatch._model.report import Results
from lit_stallwatch._report.phrases import fix_words

COLUMNS = ("severity", "kind", "loop", "title", "saving", "line", "fix")


def finding_rows(results: Results) -> list[list[str | float | None]]:
    return [
        [
            finding.severity,
            finding.kind,
            finding.loop,
            finding.title,
            finding.saving,
            finding.sites[0].place if finding.sites else None,
            fix_words(finding),
        ]
        for finding in results.findings
    ]
