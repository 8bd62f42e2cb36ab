"""A process that ends abruptly keeps its exit status, and its run is reported with all its steps."""

import json
import signal
from pathlib import Path

import pytest
from jobs import FORKS, script

RUN = ("-m", "lit_stallwatch", "run")
PLAIN = """
import ctypes, multiprocessing, os, resource, signal, sys, time, torch
from torch.utils.data import DataLoader
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def train(steps, watched=lambda loader: loader, each_step=lambda step: None):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(watched(DataLoader(torch.ones(steps, 4)))):
        each_step(step)
        model(batch).sum().backward()
        optimizer.step()
"""


def report(folder="stallwatch"):
    return json.loads(Path(folder, "report.json").read_text())


def assert_reported(done, steps, folder="stallwatch"):
    assert done.stderr.count("StallWatch summary") == 1, done.stderr
    assert report(folder)["loops"]["train"]["steps"] == steps
    assert any("ended abruptly" in caveat for caveat in report(folder)["caveats"])
    assert Path(folder, "report.html").exists()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os._exit(3)", 3),
        ("os.execv('/bin/sh', ['sh', '-c', 'exit 4'])", 4),
        ("os.killpg(0, signal.SIGTERM)", -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("ctypes.string_at(0)", -signal.SIGSEGV),
    ],
    ids=["_exit", "exec", "SIGTERM to its group", "SIGKILL", "a crash"],
)
def test_a_watcher_is_reported_however_its_process_ends(ending, status):
    loop = f"from lit_stallwatch import Watcher\ntrain(99, Watcher().steps, lambda step: step == 60 and {ending})"

    done = script(PLAIN + loop, start_new_session=True)

    assert done.returncode == status
    assert_reported(done, 60)


def test_the_callback_is_reported_after_an_earlier_run_and_with_a_remote_folder():
    done = script(
        """
from jobs import *
import logging
logging.getLogger("lit_stallwatch").setLevel(logging.WARNING)
fit()
logging.getLogger("lit_stallwatch").setLevel(logging.INFO)
watch = StallWatch(dirpath=f"simplecache::file://{os.getcwd()}/remote")
fit(Net(extra=lambda module, loss, step: step == 19 and os._exit(0)), watch=watch)
""",
        env={"FSSPEC_FILE": '{"auto_mkdir": true}'},
    )

    assert_reported(done, 19, "remote")
    assert not any("abruptly" in caveat for caveat in report()["caveats"])


def test_a_pools_worker_is_reported():
    sweep = """
if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(train, [30, 30])
"""
    assert_reported(script(PLAIN + sweep, *RUN), 60)


def test_a_job_that_ends_as_usual_never_meets_the_waiting_shell():
    done = script(f"""{PLAIN}
from lit_stallwatch import Watcher
with Watcher(active=0) as watch:
    train(5, watch.steps)
    try:
        os.wait()
    except ChildProcessError:
        print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, flush=True)
os._exit(0)
""")

    assert (done.stdout, done.stderr.count("StallWatch summary"), "abruptly" in done.stderr) == ("True\n", 1, False)


def test_a_run_that_is_cut_short_on_purpose_says_nothing_of_it():
    beside_another = """
started = multiprocessing.Event()
def stay(step): step == 5 and (started.set(), time.sleep(500))
multiprocessing.Process(target=train, args=(9, iter, stay)).start()
started.wait()
train(99)
"""
    done = script(FORKS + PLAIN + beside_another, *RUN, "--steps", "30")

    assert (done.returncode, done.stderr.count("StallWatch summary"), "abruptly" in done.stderr) == (0, 1, False)
