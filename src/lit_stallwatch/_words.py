"""Formats numbers and the user's text in the same way for every message."""

import re
from contextlib import suppress
from pathlib import Path

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Escapes control characters, so that the text is one line and can't move a terminal's cursor."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """Escapes what can't be encoded. A file name may hold bytes that aren't UTF-8, which JSON can't carry."""
    return text.encode(errors="backslashreplace").decode()


def number(value: float) -> str:
    """Formats a number with fewer decimals the larger it is: 0.25, 2.5, 250. Only 0 is shown as 0."""
    if 0 < value < 0.005:
        return "<0.01"
    size = abs(value)
    return f"{value:,.0f}" if size >= 100 else f"{value:.1f}" if size >= 1 or not size else f"{value:.2f}"


def duration(ms: float) -> str:
    return f"{number(ms / 1e3)} s" if abs(ms) >= 2000 else f"{number(ms)} ms"


def gibibytes(mib: float) -> str:
    return f"{number(mib / 1024)} GiB" if mib >= 1024 else f"{number(mib)} MiB"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    # Whatever rounds to 10% or more has no decimal.
    return f"{share:.0%}" if abs(share) >= 0.0995 or not share else f"{share:.1%}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def rate(per_step: float) -> str:
    if 0 < per_step < 0.67:  # below two thirds, the interval rounds to 2 steps or more
        return f"once in {1 / per_step:.0f} steps"
    return {1: "once a step", 2: "twice a step"}.get(round(per_step), f"{per_step:,.0f} times a step")


def listed(items: list[str], most: int = 3) -> str:
    """Joins items as "a, b and c". If there are more than `most`, it ends as in "a, b and 4 more"."""
    items = items if len(items) <= most else [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def nearby(path: str) -> str:
    """Relative to the current folder, if it is inside that."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return path


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
