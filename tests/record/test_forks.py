"""A forked child behaves as it would if its parent were not watched."""

import json
from pathlib import Path

import pytest
from jobs import script

FORKS = """
import atexit, ctypes, os, signal, sys
from jobs import *
from lit_stallwatch import Watcher

model = Net(extra=lambda module, loss, step: fork(step))
def fork(step):
    if step not in (5, 16, 19, 28):  # before the window, in its warm-up, in it, and after it
        return
    if not (child := os.fork()):
        signal.alarm(100)
        atexit.register(print, "handler", step)
        globals()["unflushed"] = open(f"python{step}", "w")
        unflushed.write("kept")
        model.log = open(f"model{step}", "w")
        model.log.write("kept")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(f"c{step}".encode(), b"w")))
        sys.exit(step)
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
LOOPS = {
    "callback": "fit(model, loader(30), watch=StallWatch())",
    "watcher": """
with Watcher(device="cpu") as watch:
    for step in watch.steps(range(30)):
        torch.ones(1), fork(step)
""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_child_exits_with_its_status_its_handlers_and_its_files(loop):
    done = script(FORKS + LOOPS[loop])

    steps = (5, 16, 19, 28)
    assert done.stdout.splitlines() == [f"{what} {step}" for step in steps for what in ("handler", "status")]
    files = [f"{writer}{step}" for writer in ("python", "model", "c") for step in steps]
    assert [name for name in files if Path(name).read_text() != "kept"] == []
    assert (done.returncode, done.stderr.count("StallWatch summary"), "abruptly" in done.stderr) == (0, 1, False)


def test_a_child_that_is_forked_in_a_window_gets_a_window_of_its_own():
    done = script("""
import multiprocessing, torch
from lit_stallwatch import Watcher

def train(name, forks_at=()):
    with Watcher(dirpath=name, device="cpu") as watch:
        for step in watch.steps(range(30)):
            torch.ones(1)
            if step in forks_at:
                child = multiprocessing.get_context("fork").Process(target=train, args=[f"child{step}"])
                child.start(), child.join()
train("parent", (16, 19))
""")

    reports = [json.loads(Path(name, "report.json").read_text()) for name in ("parent", "child16", "child19")]
    assert [[window["steps"] for window in report["windows"]] for report in reports] == [[5]] * 3
    assert "Another profiler" not in done.stderr
