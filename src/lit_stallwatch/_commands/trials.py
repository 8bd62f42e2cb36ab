"""What `tune` and `verify` share: each starts the script several times, within a limit."""

import math
import os
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from lit_stallwatch._commands.script import add_script, require_containment
from lit_stallwatch._config import require
from lit_stallwatch._console import show, tell
from lit_stallwatch._errors import StallWatchError

_SLURMS_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES")


def add_shared_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--minutes", type=float, default=10.0, metavar="M", help="a limit on the whole (default: 10)")
    add_script(parser)


def is_the_task_that_runs(arguments: Namespace) -> bool:
    """It also checks that trials can run here."""
    command = arguments.command
    require("--minutes", arguments.minutes, 0 < arguments.minutes < math.inf, "a number above 0")
    require_containment(command)
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        raise StallWatchError(f"Put the launcher inside: `stallwatch {command} -m torch.distributed.run ... train.py`.")
    if os.environ.get("SLURM_PROCID", "0") != "0":
        tell("the first of srun's tasks does the work, so this one ends.")
        return False
    if os.environ.get("SLURM_NTASKS", "1") != "1":
        tell("of srun's tasks only this one works, and it runs the script as a single task.")
        os.environ.update({name: "1" for name in _SLURMS_COUNTS if name in os.environ})
    return True


@contextmanager
def stopping_as_at_ctrl_c() -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def show_json(result: msgspec.Struct) -> None:
    show(msgspec.json.format(msgspec.json.encode(result)).decode(), as_utf8=True)
