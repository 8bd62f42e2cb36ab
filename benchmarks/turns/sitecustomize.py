"""The side of `side_by_side.py` that runs in each process of a command. Python imports this as it starts."""

import itertools
import mmap
import os
import socket
import time
from pathlib import Path

from wrapt import register_post_import_hook

TURN_FROM_STEP = 2  # the first two load kernels and compile, and are never timed
FOLDER = Path(os.environ["TURNS_FOLDER"])
steps, turns = itertools.count(1), []


def leave_pauses_out_of_the_clock():
    """So that `tune` has its whole time, and takes no pause for a hang."""
    with (FOLDER / "paused_s").open("rb") as file:
        paused_s = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")
    monotonic = time.monotonic
    time.monotonic = lambda: monotonic() - paused_s[0]


def take_turn(*_):
    if next(steps) == TURN_FROM_STEP:
        turns.append(turn := socket.socket(socket.AF_UNIX))
        turn.connect(str(FOLDER.parent / "socket"))
        turn.sendall(f"{FOLDER.name}\n".encode())
        turn.recv(1)


def end_turn_before_the_report(session):
    """Any other process ends its turn by ending."""
    stop_all = session.stop_all

    def end_turn_and_stop(**options):
        import torch

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        while turns:
            turns.pop().shutdown(socket.SHUT_RDWR)
        stop_all(**options)

    session.stop_all = end_turn_and_stop


leave_pauses_out_of_the_clock()
register_post_import_hook(lambda module: module.register_optimizer_step_post_hook(take_turn), "torch.optim.optimizer")
register_post_import_hook(end_turn_before_the_report, "lit_stallwatch._record.session")
