"""`stallwatch tune`."""

import math
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import msgspec

from lit_stallwatch._commands.script import add_script, script_of
from lit_stallwatch._config import OFF_SWITCH, require, switched_off
from lit_stallwatch._console import show, tell
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._report.tuning import tuning_text
from lit_stallwatch._tune.patch import check_destination
from lit_stallwatch._tune.search import Search
from lit_stallwatch._tune.trials import Trials

_BEFORE_STARTING = (
    "the script will be started several times, and stopped early each time. Your source and files stay as they are.",
    "not contained: downloads, databases, other network calls, other programs, and files that C code writes (HDF5).",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--exact", action="store_true", help="try only fixes that change no result, not even rounding")
    parser.add_argument(
        "--patch", type=Path, default=Path("stallwatch.patch"), metavar="FILE", help="default: stallwatch.patch"
    )
    parser.add_argument("--minutes", type=float, default=10.0, metavar="M", help="a limit on the whole (default: 10)")
    add_script(parser)


def main(arguments: Namespace) -> int:
    script = script_of(arguments)
    require("--minutes", arguments.minutes, 0 < arguments.minutes < math.inf, "a number above 0")
    check_destination(arguments.patch)
    if sys.platform == "win32":
        raise StallWatchError("tune needs Linux or macOS, to be sure of ending a trial's processes.")
    if switched_off():
        raise StallWatchError(f"tune can't measure while {OFF_SWITCH} is set.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise StallWatchError("Put the launcher inside: `stallwatch tune -m torch.distributed.run ... train.py`.")
    for line in _BEFORE_STARTING:
        tell(line)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        tuning = Search(Trials(script), arguments.minutes * 60, tell, exact=arguments.exact).run(arguments.patch)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    as_json = msgspec.json.format(msgspec.json.encode(tuning)).decode()
    show(as_json if arguments.json else tuning_text(tuning), as_utf8=arguments.json)
    return 0
