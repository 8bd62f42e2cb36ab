"""Findings as a table, for an experiment tracker."""

from lit_stallwatch._model.report import Results
from lit_stallwatch._report.phrases import fix_words

COLUMNS = ("severity", "kind", "loop", "title", "saving", "line", "fix")


def finding_rows(results: Results) -> list[list[str | float | None]]:
    rows: list[list[str | float | None]] = []
    for each in results.findings:
        line = each.sites[0].place if each.sites else None
        rows.append([each.severity, each.kind, each.loop, each.title, each.saving, line, fix_words(each)])
    return rows
