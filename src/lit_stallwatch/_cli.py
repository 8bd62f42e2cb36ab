"""The `stallwatch` command. Exit status: 0 done, 1 a gate failed, 2 bad input."""

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TextIO

from lit_stallwatch._analysis.compare import compare, slower_loops, why_undecided
from lit_stallwatch._analysis.paths import analyse_paths, analyse_side
from lit_stallwatch._api import check_step_ms
from lit_stallwatch._config import require
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._report.comparison import comparison_json, comparison_text
from lit_stallwatch._report.text import to_text
from lit_stallwatch._store.folder import whole_file
from lit_stallwatch._store.results import to_json
from lit_stallwatch._words import plain


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StallWatchError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stallwatch", description="Finds what stalls a PyTorch job, and what fixing it would save.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small job with planted stalls, and show what was found").set_defaults(
        run=_demo
    )

    analyze = commands.add_parser("analyze", help="analyse torch.profiler traces, or a StallWatch run's folder")
    analyze.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files or folders")
    analyze.add_argument("--json", action="store_true", help="print the report as JSON")
    analyze.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one page")
    analyze.add_argument(
        "--step-ms", type=float, metavar="MS", help="the step time with no profiler, to calibrate savings"
    )
    analyze.set_defaults(run=_analyze)

    both = commands.add_parser("compare", help="show what changed between two runs, reports or traces")
    both.add_argument("before", type=Path, metavar="BEFORE")
    both.add_argument("after", type=Path, metavar="AFTER")
    both.add_argument("--json", action="store_true", help="print the comparison as JSON")
    both.add_argument(
        "--fail-if-slower",
        type=float,
        metavar="PERCENT",
        help="exit with 1 if steps are slower by more than this, beyond noise",
    )
    both.set_defaults(run=_compare)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        return int(arguments.run(arguments))
    except (StallWatchError, OSError) as error:
        _tell(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


def _demo(_: argparse.Namespace) -> int:
    from lit_stallwatch._demo import run_demo

    run_demo()
    return 0


def _analyze(arguments: argparse.Namespace) -> int:
    check_step_ms("--step-ms", arguments.step_ms)
    if (page := arguments.html) and (page.is_dir() or page.resolve() in [path.resolve() for path in arguments.paths]):
        raise StallWatchError(f"--html needs the name of a file to write, and {page} is a folder or the input.")
    results = analyse_paths(arguments.paths, arguments.step_ms, _Progress())
    if page:
        from lit_stallwatch._report.page import to_html

        with whole_file(page) as file:
            file.write(to_html(results).encode())
        _tell(f"wrote {page}")
    for caveat in results.skipped:
        _tell(caveat)
    _show(to_json(results).decode().rstrip() if arguments.json else to_text(results), as_utf8=arguments.json)
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    limit = arguments.fail_if_slower
    require("--fail-if-slower", limit, limit is None or 0 <= limit < math.inf, "a percentage, 0 or more")
    before = analyse_side(arguments.before, arguments.after, _Progress(), is_before=True)
    after = analyse_side(arguments.after, arguments.before, _Progress(), is_before=False)
    comparison = compare(before, after)
    _show(comparison_json(comparison) if arguments.json else comparison_text(comparison), as_utf8=arguments.json)
    if limit is not None and (slower := slower_loops(comparison, limit)):
        _tell(f"{' and '.join(slower)}: over {limit:g}% slower, beyond the runs' own noise.")
        return 1
    if limit is not None and (reason := why_undecided(before, after, comparison, limit)):
        raise StallWatchError(f"--fail-if-slower can't decide: {reason}.")
    return 0


def _show(text: str, *, as_utf8: bool) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8" if as_utf8 else None, errors="backslashreplace")
    _write(text, sys.stdout)


def _tell(message: str) -> None:
    _write(f"stallwatch: {plain(message)}", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    """A reader that has gone, such as `head`, changes nothing about the exit status."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Progress:
    """Silent for what takes less than a second."""

    def __init__(self) -> None:
        self._next = time.monotonic() + 1.0

    def __call__(self, path: Path, done: float) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + 2.0
            _tell(f"reading {path.name}: {done:.0%}")
