"""Why a trial has failed, from the end of its output."""

import re
from pathlib import Path

from lit_stallwatch._installed import is_installed
from lit_stallwatch._script.contain.publishing import ALLOWED
from lit_stallwatch._words import listed, nearby

_ERROR = re.compile(r"(\[rank\d+\]: )?([\w.]*(Error|Exception)\b.*)")
_FRAME = re.compile(r'File "(.+\.py)", line (\d+), in ')
_LOG_END_BYTES, MOST_CHARACTERS = 1 << 16, 200  # limits: on what is searched for a reason, and on the reason
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class TrialFailed(Exception):
    """Its message goes on from "The script" or "It"."""


class FailedAtOnce(TrialFailed):
    """Before it had made a step."""


class TimedOut(TrialFailed):
    pass


class HeldUp(TimedOut):
    """Other runs may have taken its time. The next is made alone."""


class CannotCheck(Exception):
    """The script fails a check as it is written, so no fix is to blame."""


def failure_with(reason: str, output: str, held_back: list[str], *, has_stepped: bool) -> TrialFailed:
    kind = TrialFailed if has_stepped else FailedAtOnce
    return kind(f"failed: {reason}{_place_of_error(output)}{_may_be_held_back(held_back)}")


def _may_be_held_back(held_back: list[str]) -> str:
    if not held_back:
        return ""
    return f". Trials hold back {listed(held_back)}. If that only reads, put the start of its URL in {ALLOWED}"


def end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_END_BYTES, 0))
        return _COLOUR.sub("", file.read().decode(errors="replace"))


def _place_of_error(output: str) -> str:
    """The last of the user's own lines that a traceback names."""
    own = [(path, line) for path, line in _FRAME.findall(output) if not is_installed(path)]
    return f" ({nearby(own[-1][0])}:{own[-1][1]})" if own else ""


def last_error(output: str) -> str:
    lines = [line.strip() for line in output.splitlines()]
    lines = [line for line in reversed(lines) if line and not line.startswith("stallwatch: ")]
    errors = (match[2] for line in lines if (match := _ERROR.fullmatch(line)) and "ChildFailedError" not in line)
    return next(errors, lines[0] if lines else "")[:MOST_CHARACTERS]
