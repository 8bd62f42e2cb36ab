"""`stallwatch analyze`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._api import check_step_ms
from lit_stallwatch._commands.progress import Progress
from lit_stallwatch._console import show, tell
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._report.page import to_html
from lit_stallwatch._report.text import to_text
from lit_stallwatch._store.folder import whole_file
from lit_stallwatch._store.results import to_json

_INPUTS = (
    "A PATH is a trace, a folder of traces, a run's folder or a report.json. A trace may be gzipped or piped, from "
    "CUDA, ROCm or a CPU. Those of several ranks give exposed communication and the straggler. At most eight steps "
    "of a long trace are replayed. Input that holds no trace gives exit status 2."
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = _INPUTS
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files or folders")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one page")
    parser.add_argument(
        "--step-ms", type=float, metavar="MS", help="the step time with no profiler, to calibrate savings"
    )


def main(arguments: Namespace) -> int:
    check_step_ms("--step-ms", arguments.step_ms)
    if (page := arguments.html) and (page.is_dir() or page.resolve() in [path.resolve() for path in arguments.paths]):
        raise StallWatchError(f"--html needs the name of a file to write, and {page} is a folder or the input.")
    results = analyse_paths(arguments.paths, arguments.step_ms, Progress())
    if page:
        with whole_file(page) as file:
            file.write(to_html(results).encode())
        tell(f"wrote {page}")
    for caveat in results.skipped:
        tell(caveat)
    show(to_json(results).decode().rstrip() if arguments.json else to_text(results), as_utf8=arguments.json)
    return 0
