"""A pause of the whole process is no line's doing. A line that sleeps for as long, at the same steps, is."""

import json
import sys
from pathlib import Path

import pytest
from jobs import script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's state of a thread")
JOB = """
import os, subprocess, time
import torch
from lit_stallwatch import Watcher

# It stops this process each time that it is asked, and then answers.
commands = f"while read _; do kill -STOP {os.getpid()}; sleep 0.4; kill -CONT {os.getpid()}; touch resumed; done"
pauser = subprocess.Popen(commands, shell=True, stdin=subprocess.PIPE, bufsize=0)
x = torch.ones(256, 256)

def paused():
    pauser.stdin.write(b"\\n")
    while not os.access("resumed", os.F_OK): [x.mm(x) for _ in range(20)]
    os.remove("resumed")

def sleeps():
    time.sleep(0.4)

with Watcher(wait=1, active=2, device="cpu") as watch:
    for step in watch.steps(range(130)):
        for _ in range(20): x.mm(x)
        if step % 15 == 14:
            CAUSE()
pauser.communicate()
"""


@pytest.mark.parametrize(("cause", "named"), [("paused", []), ("sleeps", ["sleeps"])])
def test_only_a_line_that_sleeps_is_said_to_wait(cause, named):
    done = script(JOB.replace("CAUSE", cause), env={"OMP_NUM_THREADS": "1"})

    assert done.returncode == 0, done.stderr
    findings = json.loads(Path("stallwatch/report.json").read_text())["findings"]
    assert [each["subject"] for each in findings if each["kind"] == "slow_line"] == named
