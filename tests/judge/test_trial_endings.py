"""What a trial leaves, however it ends, and where `tune` can be started."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from contained import tree, use_kernel
from jobs import python

from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._source.variant import Variant

LIMIT_S = 600  # only there to end a trial that hangs
TUNE = (sys.executable, "-m", "lit_stallwatch", "tune", "train.py")
PLAIN = """
import os, sys, torch
{before}
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    for step in range(12):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        torch.save(step, "last.pt")
        if step == 9:
            {ending}
except StopIteration:
    pass
finally:
    open("after", "w")
"""
LIGHTNING = """
import lightning.pytorch as pl, torch

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, x):
        if self.global_step == 9:
            {ending}
        return self.layer(x).sum()

    def on_train_end(self):
        open("after", "w")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

try:
    pl.Trainer(max_epochs=4, accelerator="cpu", logger=False).fit(Net(), torch.utils.data.DataLoader(torch.ones(5, 8)))
finally:
    open("after", "w")
"""
TRANSFORMERS = """
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return {{"loss": super().forward(x).mean()}}

class Stops(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        {ending}

    def on_train_end(self, *_, **__):
        open("after", "w")

arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
transformers.Trainer(Model(4, 1), arguments, train_dataset=[{{"x": torch.ones(4)}}] * 400, callbacks=[Stops()]).train()
open("after", "w")
"""
DOWNLOADS = """
if not os.path.exists("data/raw/a"):
    os.makedirs("data/raw")
    for name in ("data/raw/a", "data/raw/b", "vocabulary", "fetched"):
        open(name, "w").close()
open("data/raw/a"), open("vocabulary")
os.makedirs("logs/1")
open("logs/1/config", "x")
assert not os.path.exists("last.pt")
"""


def written(trials):
    return {path.name for path in trials._aside.written()}


@pytest.mark.parametrize(
    ("code", "ending", "error"),
    [
        (PLAIN, "break", None),
        (PLAIN, "sys.exit()", None),
        (PLAIN, "raise StopIteration('no progress')", "StopIteration: no progress"),
        (LIGHTNING, "self.trainer.should_stop = True", None),
        (LIGHTNING, "raise ValueError('diverged')", "ValueError: diverged"),
        (TRANSFORMERS, "control.should_training_stop = state.global_step == 10", None),
    ],
    ids=["break", "exit", "exception", "lightning", "lightning-exception", "transformers"],
)
def test_the_code_after_training_never_runs(code, ending, error):
    Path("train.py").write_text(code.format(before="", ending=ending))
    trials = Trials(["train.py"])
    trials.loop = trials.run(Variant(), 1, LIMIT_S, diagnoses=False).record.layout.loop

    run = trials.run(Variant(), 100, LIMIT_S, diagnoses=False)

    assert (run.error, run.loop.steps in (9, 10), "after" in written(trials)) == (error, True, False)


def test_an_exception_that_only_an_edit_brings_fails_its_trial():
    Path("train.py").write_text(PLAIN.format(before="", ending="pass"))
    trials, path = Trials(["train.py"]), str(Path("train.py").resolve())
    trials.loop = trials.run(Variant(), 1, LIMIT_S, diagnoses=False).record.layout.loop

    with pytest.raises(TrialFailed, match="failed: ZeroDivisionError"):
        trials.run(Variant(edited={path: PLAIN.format(before="", ending="1 / 0")}), 100, LIMIT_S, diagnoses=False)


@pytest.mark.parametrize("kernel", ["overlay", "none"])
def test_a_download_serves_later_trials_and_outputs_do_not(kernel, monkeypatch):
    use_kernel(kernel, monkeypatch)
    Path("train.py").write_text(PLAIN.format(before=DOWNLOADS, ending="pass"))
    trials = Trials(["train.py"])
    trials.run(Variant(), 3, LIMIT_S, diagnoses=False)

    trials.run(Variant(), 3, LIMIT_S, diagnoses=False)

    assert written(trials) == {"a", "b", "vocabulary", "config", "last.pt"}  # it has not fetched again
    (note,) = trials.close()
    assert Path(note.rpartition("kept aside in ")[2], "last.pt").exists() and os.listdir() == ["train.py"]  # noqa: PTH208


def test_a_trial_leaves_no_process(monkeypatch):
    use_kernel("overlay", monkeypatch)
    daemon = "trap '' TERM; (sleep 600; true) & echo $! > pid"
    before = f"import subprocess; subprocess.run(['sh', '-c', {daemon!r}], start_new_session=True)"
    Path("train.py").write_text(PLAIN.format(before=before, ending="pass"))
    trials = Trials(["train.py"])

    trials.run(Variant(), 3, LIMIT_S, diagnoses=False)

    pid = int(next(path for path in trials._aside.written() if path.name == "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("kernel", ["overlay", "none"])
def test_a_real_jobs_checkpoint_outlives_tune_being_killed(kernel, monkeypatch, tmp_path_factory):
    use_kernel(kernel, monkeypatch)
    os.mkfifo(pipe := tmp_path_factory.mktemp("cache") / "pipe")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(pipe.parent))
    code = f"import time\nopen('last.pt', 'w')\nword = open({str(pipe)!r}, 'w')\ntime.sleep(600)"
    Path("train.py").write_text(code)

    with subprocess.Popen(TUNE) as tune, pipe.open() as trial:
        assert not Path("last.pt").exists()
        Path("last.pt").write_text("hours of training")
        before = tree()
        tune.kill()
        trial.read()  # until it has ended

    assert tree() == before


def test_under_nohup_a_hang_up_is_ignored():
    Path("train.py").write_text("import time\ntime.sleep(2)\nraise SystemExit('it ran to its end')")

    with subprocess.Popen(["nohup", *TUNE], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as tune:
        next(line for line in tune.stderr if "running the script" in line)
        tune.send_signal(signal.SIGHUP)

        assert "it ran to its end" in tune.stderr.read()


def test_a_trial_has_a_terminal_of_the_users_size_where_tune_has_one():
    code = """
import os
sizes = os.popen("stty size").read().split(), tuple(os.get_terminal_size()), open("/dev/tty").isatty()
try:
    input()
except EOFError:
    raise SystemExit(f"saw {sizes}")
"""
    Path("train.py").write_text(code)
    ours, its = pty.openpty()
    fcntl.ioctl(its, termios.TIOCSWINSZ, bytes([24, 0, 200, 0, 0, 0, 0, 0]))
    shown = b""

    with subprocess.Popen(TUNE, stdin=its, stdout=its, stderr=its), suppress(OSError):
        os.close(its)
        while more := os.read(ours, 4096):
            shown += more

    assert "saw (['24', '200'], (200, 24), True)" in shown.decode()


@pytest.mark.parametrize(("task", "status", "words"), [("0", 2, "failed: 1 task"), ("1", 0, "so this one ends")])
def test_only_the_first_of_sruns_tasks_searches(task, status, words):
    Path("train.py").write_text("import os\nraise SystemExit(os.environ['SLURM_NTASKS'] + ' task')")

    result = python(*TUNE[1:], env={"SLURM_NTASKS": "2", "SLURM_PROCID": task})

    assert (result.returncode, words in result.stderr) == (status, True), result.stderr


def test_a_trial_whose_time_is_up_at_its_last_step_is_reported():
    Path("train.py").write_text(PLAIN.format(before="", ending="pass").replace("range(12)", "range(99)"))

    assert Trials(["train.py"]).run(Variant(), 24, LIMIT_S, diagnoses=False, enough_s=1e-9).loop.steps == 24


@pytest.mark.parametrize("loop", ["range(12)", "torch.utils.data.DataLoader(range(12))"])
def test_a_training_that_ends_at_a_trials_last_step_is_reported(loop):
    Path("train.py").write_text(PLAIN.format(before="", ending="pass").replace("range(12)", loop))
    trials = Trials(["train.py"])
    trials.loop = trials.run(Variant(), 1, LIMIT_S, diagnoses=False).record.layout.loop

    assert trials.run(Variant(), 12, LIMIT_S, diagnoses=False).loop.steps == 12


def test_a_trial_that_is_ended_in_a_build_leaves_no_lock_but_another_jobs(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(cache := tmp_path_factory.mktemp("cache")))
    (cache / "theirs").touch()
    before = f"""
from torch.utils.file_baton import FileBaton
assert FileBaton("{cache}/ours").try_acquire() and not FileBaton("{cache}/theirs").try_acquire()
(passed_on := FileBaton("{cache}/passed on")).try_acquire(), passed_on.release(), open("{cache}/passed on", "w")
"""
    Path("train.py").write_text(PLAIN.format(before=before, ending="pass"))

    Trials(["train.py"]).run(Variant(), 3, LIMIT_S, diagnoses=False)

    assert sorted(each.name for each in cache.iterdir()) == ["passed on", "theirs"]
