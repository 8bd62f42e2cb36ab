"""`stallwatch tune`."""

import math
import os
import signal
from argparse import ArgumentParser, Namespace
from pathlib import Path

import msgspec

from lit_stallwatch._commands.script import add_script, require_containment, script_of
from lit_stallwatch._config import require
from lit_stallwatch._console import show, tell
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._report.tuning import tuning_text
from lit_stallwatch._tune.patch import check_destination

_ONE_TASK = dict.fromkeys(
    ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES"), "1"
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
    require_containment("tune")
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        raise StallWatchError("Put the launcher inside: `stallwatch tune -m torch.distributed.run ... train.py`.")
    if os.environ.get("SLURM_PROCID", "0") != "0":
        tell("the first of srun's tasks does the search, so this one ends.")
        return 0
    if os.environ.get("SLURM_NTASKS", "1") != "1":
        tell("of srun's tasks only this one searches, and it runs the script as a single task.")
        os.environ.update({name: value for name, value in _ONE_TASK.items() if name in os.environ})
    # Imported only now, as Windows lacks modules that they need.
    from lit_stallwatch._judge.runner import Runner
    from lit_stallwatch._judge.trials import Trials
    from lit_stallwatch._tune.outcome import conclude
    from lit_stallwatch._tune.search import search

    tell("the script will be started several times, and stopped early. It changes no file, and publishes nothing.")
    stops = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN
    ]  # as by nohup
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        found = search(Runner(Trials(script), arguments.minutes * 60), tell, exact=arguments.exact)
        tuning = conclude(found, arguments.patch)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    as_json = msgspec.json.format(msgspec.json.encode(tuning)).decode()
    show(as_json if arguments.json else tuning_text(tuning), as_utf8=arguments.json)
    return 0
