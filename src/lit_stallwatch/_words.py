"""Numbers and users' text, as every message writes them."""

import re

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line that can't move a terminal's cursor."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """A file's name may hold bytes that are no UTF-8, which JSON can't carry."""
    return text.encode(errors="backslashreplace").decode()


def number(value: float) -> str:
    size = abs(value)
    return f"{value:,.0f}" if size >= 100 else f"{value:.1f}" if size >= 1 or not size else f"{value:.2f}"


def duration(ms: float) -> str:
    return f"{number(ms / 1e3)} s" if abs(ms) >= 2000 else f"{number(ms)} ms"


def percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.0995 or not share else f"{share:.1%}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def rate(per_step: float) -> str:
    if 0 < per_step < 0.67:
        return f"once in {1 / per_step:.0f} steps"
    return {1: "once a step", 2: "twice a step"}.get(round(per_step), f"{per_step:,.0f} times a step")


def listed(items: list[str], most: int = 3) -> str:
    items = items if len(items) <= most else [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
