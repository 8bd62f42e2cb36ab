"""Reads lines of source. `linecache` would take an `OSError` from the job's signal handler for a missing file."""

import linecache
from typing import Any

from lit_stallwatch._record.signals import SignalErrorsKept


def source_lines(file: str, namespace: dict[str, Any] | None = None) -> list[str]:
    if len(linecache.cache.get(file, ())) > 1:  # it has been read already
        return linecache.getlines(file, namespace)
    with SignalErrorsKept():
        return linecache.getlines(file, namespace)


def source_line(file: str, number: int, namespace: dict[str, Any] | None = None) -> str:
    lines = source_lines(file, namespace)
    return lines[number - 1] if 1 <= number <= len(lines) else ""
