"""The public face of a report."""

import html
from typing import Any

from lit_stallwatch._model.report import Results
from lit_stallwatch._report.text import to_text
from lit_stallwatch._store.results import to_plain


class Report:
    """What was found. `print` it, take `to_dict()`, or let a notebook show it. It is not made by hand."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def to_dict(self) -> dict[str, Any]:
        """The same as `report.json`."""
        return to_plain(self._results)

    def __repr__(self) -> str:
        return to_text(self._results)

    def _repr_html_(self) -> str:
        from lit_stallwatch._report.page import to_html

        page = html.escape(to_html(self._results))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:720px;border:0" srcdoc="{page}"></iframe>'
