"""`stallwatch compare`."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lit_stallwatch._analysis.compare import compare, slower_loops, why_undecided
from lit_stallwatch._analysis.paths import analyse_side
from lit_stallwatch._commands.progress import Progress
from lit_stallwatch._config import require
from lit_stallwatch._console import show, tell
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._report.comparison import comparison_json, comparison_text

_GATE = (
    "Each side is a run's folder, a report or a trace. Of several runs in a folder, the latest counts, unless the "
    "other side is one of them. The gate also fails if the whole run is that much slower and has a new warning. It "
    "exits with 2 where it can't decide: AFTER lacks a loop or ended within ten steps, a step time is unknown, only "
    "BEFORE is a trace, a folder's latest run has no training, or the whole run is far slower for no known reason."
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = _GATE
    parser.add_argument("before", type=Path, metavar="BEFORE")
    parser.add_argument("after", type=Path, metavar="AFTER")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    parser.add_argument(
        "--fail-if-slower",
        type=float,
        metavar="PERCENT",
        help="exit with 1 if a sample takes longer by more than this, beyond noise",
    )


def main(arguments: Namespace) -> int:
    limit = arguments.fail_if_slower
    require("--fail-if-slower", limit, limit is None or 0 <= limit < math.inf, "a percentage, 0 or more")
    before = analyse_side(arguments.before, arguments.after, Progress(), is_before=True)
    after = analyse_side(arguments.after, arguments.before, Progress(), is_before=False)
    comparison = compare(before, after)
    show(comparison_json(comparison) if arguments.json else comparison_text(comparison), as_utf8=arguments.json)
    if limit is not None and (slower := slower_loops(comparison, limit)):
        tell(f"{' and '.join(slower)}: over {limit:g}% slower, beyond the runs' own noise.")
        return 1
    if limit is not None and (reason := why_undecided(before, after, comparison, limit)):
        raise StallWatchError(f"--fail-if-slower can't decide: {reason}.")
    return 0
