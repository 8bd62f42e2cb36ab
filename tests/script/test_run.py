"""`stallwatch run`, on scripts in processes of their own."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from contained import tree, use_kernel
from jobs import FORKS, caveats, events, python, script

from lit_stallwatch import analyze
from lit_stallwatch._cli import main

RUN = ("-m", "lit_stallwatch", "run")
PLAIN = """
import torch
from torch.utils.data import DataLoader, Dataset

class Rows(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.full((8,), index / 64) + torch.rand(8)

def train(epochs=2, after_step=lambda model: None, wrap=lambda model: model, **options):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(Rows(), batch_size=4, shuffle=True, **options)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            after_step(model)
    return model
"""
LIGHTNING = """
import sys, torch
import {namespace} as pl

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.linear(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(torch.ones(48, 8), batch_size=2)
    next(iter(loader))
    {before}
    pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, {options}).fit(Net(), loader)
    open("after", "w").close()
"""


def loops(folder="stallwatch"):
    return json.loads(Path(folder, "report.json").read_text())["loops"]


def test_a_script_sees_what_it_would_under_python():
    Path("custom").mkdir()
    Path("custom/sitecustomize.py").write_text("import builtins; builtins.customised = True")
    code = """
import os, sys
print(__name__, __file__, sys.argv, sys.path, sys.flags, customised, {"torch", "numpy"} & set(sys.modules), input())
os.environ["OMP_NUM_THREADS"] = "1"
import torch
print(torch.get_num_threads(), torch.__loader__.__class__, torch.__spec__.loader.__class__)
sys.exit(7)
"""
    Path("job.py").write_text(code)
    arguments = ["job.py", "--steps", "3", "--w", "-m", "--", "-h"]
    options = {"input": "typed", "env": {"PYTHONPATH": "custom"}}

    plain, watched = python("-O", *arguments, **options), python("-O", *RUN, *arguments, **options)

    assert (watched.returncode, watched.stdout) == (7, plain.stdout)
    assert re.fullmatch(r"stallwatch: No step was seen: .* no DataLoader .*watch\.step\(\).*\n", watched.stderr)


def test_results_and_tracebacks_are_those_of_an_unwatched_run():
    code = """
if __name__ == "__main__":
    import hashlib, os, pickle
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")
    model = train(num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    print([parameter.tolist() for parameter in model.parameters()], len(pickle.dumps(model)))
    Rows.__getitem__ = lambda self, index: 1 / 0
    train()
"""
    plain, watched = script(PLAIN + code), script(PLAIN + code, *RUN)

    assert (watched.returncode, watched.stdout) == (1, plain.stdout)
    assert plain.stderr[plain.stderr.index("Traceback") :] in watched.stderr
    assert "train: 32 steps" in watched.stderr and "A step is one batch from the DataLoader." in watched.stderr
    report = analyze("stallwatch").to_dict()
    assert (len(report["windows"]), caveats(report)) == (1, ["The job ended in ZeroDivisionError."])


def test_ctrl_c_reaches_a_module_and_what_was_measured_is_kept():
    Path("package").mkdir()
    Path("package/job.py").write_text(
        PLAIN + "import signal\nsignal.signal(2, signal.default_int_handler)\nsteps = iter(range(99))\n"
        "train(after_step=lambda _: next(steps) == 18 and signal.raise_signal(2))"
    )

    result = python(*RUN, "--dirpath", "out", "--active", "0", "-m", "package.job")

    assert (result.returncode, loops("out")["train"]["steps"]) == (-2, 19)
    assert "KeyboardInterrupt" in result.stderr


@pytest.mark.parametrize("kernel", ["overlay,landlock", "none"])
def test_a_script_that_is_cut_short_changes_no_file(kernel, monkeypatch):
    use_kernel(kernel, monkeypatch)
    code = """
import atexit, bz2, multiprocessing, os, pathlib, shutil
import numpy, safetensors.torch

def save(model):
    torch.save(model.state_dict(), "best.pt")
    assert "0.weight" in torch.load("best.pt")
    torch.save(model.state_dict(), "new.tmp")
    os.replace("last.pt", "previous.pt")
    os.replace("new.tmp", "last.pt")
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    numpy.save("array.npy", numpy.ones(1))
    pathlib.Path("old.pt").unlink()
    open("old.pt", "x").close()
    bz2.open("packed.bz2", "wb").close()
    torch.save({}, ".cache/mine/best.pt")
    with open("log.txt", "a") as log:
        log.write("more")
    pathlib.Path("new.txt").write_text("new")

multiprocessing.set_start_method("fork")
shutil.rmtree("out")
os.makedirs("out")
atexit.register(lambda: open("at_exit", "w"))
try:
    train(after_step=save, num_workers=1)
finally:
    open("finally", "w")
"""
    kept = ["best.pt", "last.pt", "previous.pt", "old.pt", "model.safetensors", "array.npy", "log.txt", "out/deep/a"]
    kept += ["packed.bz2", ".cache/mine/best.pt"]
    for name in kept:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    here = dict.fromkeys(("TMPDIR", "HF_HOME", "TORCH_HOME", "HF_HUB_CACHE"), str(Path.cwd()))

    result = script(PLAIN + code, *RUN, "--steps", "20", env=here)

    assert (result.returncode, loops()["train"]["steps"]) == (0, 20), result.stderr
    assert [Path(name).read_text() for name in kept] == kept
    aside = Path(re.search(r"kept aside in (.*)\n", result.stderr)[1])
    assert (aside / "log.txt").read_text() == "log.txt" + "more" * 20
    assert [(Path(name).exists(), (aside / name).exists()) for name in ("new.txt", "finally", "at_exit")] == [
        (False, True),
        (False, False),
        (False, False),
    ]
    assert "Stopped the script after 20 training steps." in result.stderr


def test_a_training_that_ends_before_its_steps_has_its_model_kept_aside():
    Path("model.pt").write_text("good")

    result = script(PLAIN + "torch.save(train(), 'model.pt')\nraise SystemExit(3)", *RUN, "--steps", "500")

    aside = Path(re.search(r"\(model.pt\) is kept aside in (.*)\n", result.stderr)[1])
    assert (result.returncode, Path("model.pt").read_text(), loops()["train"]["steps"]) == (3, "good", 32)
    assert (aside / "model.pt").read_bytes().startswith(b"PK") and "Stopped the script" not in result.stderr


def test_what_a_finished_script_saved_in_a_temporary_folder_is_kept():
    result = script("import tempfile\nopen(tempfile.mkdtemp() + '/model.pt', 'w')", *RUN, "--steps", "500")

    assert Path(re.search(r"kept aside in (.*)\n", result.stderr)[1], "model.pt").exists()


def test_a_cut_trainer_leaves_only_our_report_and_a_second_gets_the_next_folder():
    code = LIGHTNING.format(namespace="lightning.pytorch", before="", options="").replace("logger=False, ", "")

    results = [script(code, *RUN, "--steps", steps) for steps in ("22", "5")]

    assert sorted(map(str, Path().iterdir())) == ["job.py", "stallwatch"], results[0].stderr
    assert (loops()["train"]["steps"], loops("stallwatch/run_2")["train"]["steps"]) == (22, 5)
    assert "Report: stallwatch/run_2/report.html" in results[1].stderr
    (window,) = analyze("stallwatch/report.json").to_dict()["windows"]
    assert Path("stallwatch", window["path"]).exists()
    assert "stallwatch/train/step_ms" in events("stallwatch").Tags()["scalars"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_cut_run_and_leaves_no_file(number):
    Path("job.py").write_text(
        "import os, time\nopen('last.pt', 'w')\nprint(flush=True)\ntime.sleep(60)\nprint('went on')"
    )
    before = tree()

    with subprocess.Popen([sys.executable, *RUN, "--steps", "5", "job.py"], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        command.send_signal(number)
        later = command.stdout.read()  # until the script has ended too

    assert (command.returncode, later, tree()) == (-number, b"", before)


def test_a_cut_run_that_ends_abruptly_says_how_to_get_its_report():
    result = script(PLAIN + "train()\n__import__('os')._exit(4)", *RUN, "--steps", "500")

    assert (result.returncode, "run `stallwatch analyze" in result.stderr) == (4, True)
    assert analyze("stallwatch").to_dict()["loops"]["train"]["steps"] > 0


def test_cut_ranks_under_torchrun_share_their_files():
    code = """
import os
torch.distributed.init_process_group("gloo")
if not torch.distributed.get_rank():
    torch.save(torch.ones(1), "shared.pt")
torch.distributed.barrier()
assert torch.load("shared.pt") == 1
train(wrap=torch.nn.parallel.DistributedDataParallel)
"""
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")

    result = script(PLAIN + code, *launcher, *RUN, "--active", "0", "--steps", "10")

    assert (result.returncode, sorted(map(str, Path().iterdir()))) == (0, ["job.py", "stallwatch"]), result.stderr
    assert [rank["steps"] for rank in loops()["train"]["ranks"]] == [10, 10]
    assert result.stderr.count("kept aside") == 1


NO_SESSION = "import sys; sys.modules['lit_stallwatch._record.session'] = None\n"
NO_TIMER = "from lit_stallwatch._record.timer import StepTimer; StepTimer.begin = None\n"


@pytest.mark.parametrize(
    ("broken", "job", "steps", "status"),
    [
        (NO_SESSION, PLAIN + "train()\nopen('after', 'w')", [], 0),
        (NO_SESSION, LIGHTNING.format(namespace="lightning.pytorch", before="", options=""), [], 0),
        (NO_TIMER, PLAIN + "train()\nopen('after', 'w')", ["--steps", "20"], 1),
    ],
    ids=["loop", "trainer", "steps"],
)
def test_after_a_failure_of_ours_a_script_goes_on_unless_its_steps_were_to_be_counted(broken, job, steps, status):
    result = script(broken + job, *RUN, *steps)

    assert (result.returncode, Path("after").exists()) == (status, not status), result.stderr
    assert ("can no longer be counted" if steps else "can't be watched") in result.stderr


@pytest.mark.parametrize(
    ("namespace", "before", "options", "folder"),
    [
        ("pytorch_lightning", "", "", "out"),
        ("lightning.pytorch", "from lit_stallwatch import StallWatch", "callbacks=[StallWatch(dirpath='own')]", "own"),
    ],
)
def test_a_trainer_is_watched_once(namespace, before, options, folder):
    result = script(LIGHTNING.format(namespace=namespace, before=before, options=options), *RUN, "--dirpath", "out")

    assert (loops(folder)["train"]["steps"], loops(folder)["train"]["steps_from"]) == (24, "trainer")
    assert [path.parent.name for path in Path().rglob("report.json")] == [folder]
    assert result.stderr.count("StallWatch summary") == 1 and "stopped measuring" not in result.stderr


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_own_ranks_are_watched_and_stopped(strategy):
    code = LIGHTNING.format(namespace="lightning.pytorch", before="", options=f"devices=2, strategy={strategy!r}")

    result = script(code, *RUN, "--steps", "10", "--active", "0")

    assert (result.returncode, Path("after").exists()) == (0, False), result.stderr
    assert [rank["steps"] for rank in loops()["train"]["ranks"]] == [10, 10]


def test_a_subclass_of_the_hugging_face_trainer_gets_the_callback():
    code = """
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x, labels=None):
        return {"loss": super().forward(x).mean()}

class Mine(transformers.Trainer):
    pass

data = [{"x": torch.ones(4), "labels": 0}] * 48
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, num_train_epochs=1, report_to=[], use_cpu=True
)
trainer = Mine(Model(4, 1), arguments, train_dataset=data, eval_dataset=data)
trainer.evaluate()
trainer.train()
"""

    result = script(code, *RUN)

    assert [str(path) for path in Path().rglob("report.json")] == ["out/stallwatch/report.json"], result.stderr
    assert loops("out/stallwatch")["train"]["steps"] == 24


def test_under_torchrun_the_ranks_make_one_report():
    code = """
torch.distributed.init_process_group("gloo")
train(wrap=torch.nn.parallel.DistributedDataParallel)
torch.distributed.destroy_process_group()
"""
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")

    result = script(PLAIN + code, *launcher, *RUN, "--active", "0")

    assert result.returncode == 0, result.stderr
    assert [rank["steps"] for rank in loops()["train"]["ranks"]] == [32, 32]


def test_an_accelerate_loop_is_watched_through_its_launcher():
    code = """
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), torch.nn.Linear(8, 1)
loaders = DataLoader(Rows(), batch_size=4), DataLoader(Rows(), batch_size=16)
model, optimizer, batches, validation = accelerator.prepare(model, torch.optim.SGD(model.parameters()), *loaders)
for _ in range(2):
    model.train()
    for batch in batches:
        accelerator.backward(model(batch).mean())
        optimizer.step()
    model.eval()
    for batch in validation:
        with torch.no_grad():
            model(batch)
"""
    result = script(PLAIN + code, "-m", "accelerate.commands.launch", "--cpu", *RUN)

    assert {name: loop["steps"] for name, loop in loops().items()} == {"train": 32, "validate": 8}, result.stderr


def test_a_script_with_its_own_watcher_is_left_to_it_and_can_be_stopped():
    code = """
import torch
from lit_stallwatch import Watcher

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
with Watcher(dirpath="own") as watch:
    while True:
        watch.step()
        model(torch.ones(2)).backward()
        optimizer.step()
"""
    script(code, *RUN, "--steps", "25")

    assert (loops("own")["train"]["steps"], sorted(map(str, Path().iterdir()))) == (25, ["job.py", "own"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a script"),
        (["missing.py"], "There is no script or command missing.py."),
        (["--steps", "0", "job.py"], "--steps must be"),
        (["--min-saving", "5", "job.py"], "min_saving must be"),
        (["--trace-ranks", "some", "job.py"], "give ranks"),
    ],
)
def test_a_bad_command_is_refused_in_one_line(arguments, message, capsys):
    Path("job.py").touch()

    assert main(["run", *arguments]) == 2
    assert message in (error := capsys.readouterr().err) and error.count("\n") == 1


def test_a_plain_loop_that_runs_to_its_end_is_told_the_command_that_tunes_it():
    slow = PLAIN.replace(
        "        return torch.full", "        __import__('time').sleep(0.02)\n        return torch.full"
    )
    Path("train.py").write_text(f"{FORKS}{slow}\ntrain(epochs=3)")

    result = python(*RUN, "train.py", "--size", "3")

    assert result.stderr.endswith("  stallwatch tune train.py --size 3\n")
