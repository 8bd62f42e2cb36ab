"""Runs start beside each other where there is room, and that changes none of their results."""

import socket
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path

import psutil
import pytest
import torch
from contained import use_kernel

from lit_stallwatch._judge import ahead
from lit_stallwatch._judge import trials as trials_module
from lit_stallwatch._judge.failures import FailedAtOnce, TrialFailed
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.timing import Timing
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._judge.whole_run import whole_run
from lit_stallwatch._script.trial.footprint import footprint_on
from lit_stallwatch._script.trial.record import Check, Footprint, Stage
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.outcome import conclude
from lit_stallwatch._tune.search import search

LIMIT_S, GIB = 600, 1 << 30
TIMED = {"diagnoses": False, "checks": False, "is_timed": True}
# Each run writes what it does into a cache, as that is the only folder that runs share.
DIARY = """
import os, sys, time, torch

def note(what):
    with open(os.path.join(os.environ["TORCH_EXTENSIONS_DIR"], "diary"), "a") as diary:
        print(os.getpid(), what, time.time(), file=diary)

torch.set_num_threads(1)
note("begins")
if "--slow" in sys.argv:
    time.sleep(8)
"""
PLAIN = f"""{DIARY}
{{before}}
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in {{batches}}:
    model(batch).sum().backward()
    optimizer.step()
    note("trains")
    time.sleep(0.01)
"""
LOADER = "torch.utils.data.DataLoader(torch.ones(60, 8), num_workers=1)"
LIGHTNING = f"""{DIARY}
import lightning.pytorch as pl

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, x):
        return self.layer(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

pl.Trainer(max_epochs=1, accelerator="cpu").fit(Net(), {LOADER})
"""
TRANSFORMERS = f"""{DIARY}
import transformers

class Model(torch.nn.Linear):
    def forward(self, x, labels=None):
        return {{"loss": super().forward(x).mean()}}

arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
transformers.Trainer(Model(4, 1), arguments, train_dataset=[{{"x": torch.ones(4), "labels": 0}}] * 480).train()
"""
RESUMES = """
import argparse, time, torch
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((8,), index / 400)

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
if args.resume:
    optimizer.load_state_dict(torch.load(args.resume))
loader = DataLoader(Rows(), batch_size=4)
for epoch in range(100):
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.save(optimizer.state_dict(), "last.pt")
"""
SLOW = Variant(arguments=("--slow",))


def plain(before="", batches="torch.ones(60, 8)"):
    return PLAIN.format(before=before, batches=batches)


@pytest.fixture
def trials_of(monkeypatch, tmp_path_factory):
    """With room for three runs, and the first run made."""
    monkeypatch.setattr(trials_module, "places_for", lambda _: 3)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(cache := tmp_path_factory.mktemp("cache")))
    made = []

    def make(code):
        Path("train.py").write_text(code)
        made.append(trials := Trials(["train.py"]))
        Runner(trials, LIMIT_S).find_loop(Variant())
        (cache / "diary").write_text("")
        return trials

    def times(what):
        """The first and the last, for each run."""
        found = {}
        for pid, its, seconds in map(str.split, (cache / "diary").read_text().splitlines()):
            if its == what:
                found.setdefault(pid, []).append(float(seconds))
        return [(min(each), max(each)) for each in found.values()]

    make.times = times
    yield make
    for each in made:
        each.discard()


def check_of(trials):
    return {"diagnoses": False, "check": Check(is_original=True, folder=trials.files.folder)}


@pytest.mark.parametrize("batches", ["torch.ones(60, 8)", LOADER], ids=["no loader", "workers"])
def test_runs_start_together_and_timed_ones_train_alone(trials_of, batches):
    trials = trials_of(plain(batches=batches))
    trials.expect(SLOW, 30, **check_of(trials))
    trials.expect(Variant(), 31, **TIMED)

    runs = [trials.run(Variant(), steps, LIMIT_S, **TIMED) for steps in (30, 31)]
    checked = trials.run(SLOW, 30, LIMIT_S, **check_of(trials))

    starts, spans = trials_of.times("begins"), trials_of.times("trains")
    assert [run.loop.steps for run in runs] == [30, 31] and checked.record.behaviour.steps
    assert len(starts) == len(spans) == 3 and max(starts) < min(spans)
    assert all(one[1] < other[0] for one, other in combinations(sorted(spans), 2))


@pytest.mark.parametrize(
    "code",
    [plain(), plain(batches=LOADER), LIGHTNING, TRANSFORMERS],
    ids=["no loader", "plain", "lightning", "transformers"],
)
@pytest.mark.parametrize("plan", [TIMED, {}], ids=["timed", "diagnosed"])
def test_the_wait_for_its_turn_is_in_no_figure(trials_of, code, plan):
    trials = trials_of(code)
    trials.expect(SLOW, 30, **check_of(trials))
    began = time.monotonic()

    run = trials.run(Variant(), 30, LIMIT_S, **plan)

    own_ms = (time.monotonic() - began) * 1e3 - run.waited_ms
    assert run.waited_ms > 4000
    assert 0 < run.start_up_ms - run.spared_imports_ms < own_ms and run.took_s * 1e3 < own_ms + 500
    assert run.step_ms * run.loop.steps < own_ms and (run.record.epoch_start_ms or 0) < run.waited_ms
    assert all((each.saved_ms or 0) < run.step_ms and each.kind != "hang" for each in run.results.findings)


def test_a_check_that_takes_long_is_waited_for_and_is_not_made_again(trials_of):
    trials = trials_of(plain("time.sleep(12 * ('--slow' in sys.argv))"))
    trials.expect(SLOW, 30, **check_of(trials))

    timed = trials.run(Variant(), 30, 15, left_s=LIMIT_S, **TIMED)
    checked = trials.run(SLOW, 30, LIMIT_S, **check_of(trials))

    assert timed.waited_ms > 15_000 and checked.record.behaviour.steps and len(trials_of.times("begins")) == 2


def test_ctrl_c_while_a_waiting_run_is_ended_does_not_leave_it_suspended(trials_of, monkeypatch):
    def ctrl_c_once(process):
        monkeypatch.setattr(psutil.Process, "kill", kill)
        suspended.append(process)
        raise KeyboardInterrupt

    trials, kill, suspended = trials_of(plain()), psutil.Process.kill, []
    trials.expect(Variant(), 31, **TIMED)
    trials.run(Variant(), 30, LIMIT_S, **TIMED)
    monkeypatch.setattr(psutil.Process, "kill", ctrl_c_once)

    with pytest.raises(KeyboardInterrupt):
        trials.forget_expected()

    assert not suspended[0].is_running() or suspended[0].status() == psutil.STATUS_ZOMBIE


def test_a_script_that_needs_a_port_runs_alone(trials_of):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = free.getsockname()
    trials = trials_of(plain(f"import socket; server = socket.socket(); server.bind({address}); time.sleep(2)"))
    for steps in (10, 11, 12):
        trials.expect(Variant(), steps, **TIMED)

    steps = [trials.run(Variant(), steps, LIMIT_S, **TIMED).loop.steps for steps in (10, 11, 12)]

    assert steps == [10, 11, 12]


def test_an_error_that_company_causes_is_not_the_scripts_own(trials_of):
    """As a lack of memory would be."""
    lock = 'import fcntl; lock = open(os.environ["TORCH_EXTENSIONS_DIR"] + "/lock", "w")'
    code = plain(lock).replace('note("trains")', "fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)")
    trials = trials_of(code.replace("lock = open", "time.sleep('--slow' not in sys.argv and 4); lock = open"))
    holder = Variant(edited={str(Path("train.py").resolve()): plain(f"{lock}; fcntl.flock(lock, 2); time.sleep(15)")})
    trials.expect(holder, 30, **check_of(trials))

    run = trials.run(Variant(), 30, LIMIT_S, **check_of(trials))

    assert run.error is None and not trials.has_room


def test_a_form_that_is_broken_still_fails(trials_of):
    trials = trials_of(plain())
    trials.expect(Variant(), 30, **TIMED)

    with pytest.raises(TrialFailed, match="ZeroDivisionError"):
        trials.run(Variant(edited={str(Path("train.py").resolve()): plain("1 / 0")}), 30, LIMIT_S, **TIMED)
    assert trials.has_room


def test_a_failure_beside_a_check_does_not_cost_that_check(trials_of):
    trials = trials_of(plain())
    broken = Variant(edited={str(Path("train.py").resolve()): plain("1 / 0")})
    trials.expect(SLOW, 30, **check_of(trials))

    with pytest.raises(FailedAtOnce, match="ZeroDivisionError"):
        trials.run(broken, 30, LIMIT_S, **check_of(trials))
    checked = trials.run(SLOW, 30, LIMIT_S, **check_of(trials))

    starts, ((_, trained_until),) = trials_of.times("begins"), trials_of.times("trains")
    assert checked.record.behaviour.steps and len(starts) == 3 and max(starts)[0] > trained_until


def test_a_run_that_cannot_be_held_back_is_timed_again_alone(trials_of):
    code = plain().replace("model(batch)", "(model.weight * batch)")
    trials = trials_of(code)
    trials.expect(SLOW, 30, **check_of(trials))

    run = trials.run(Variant(), 30, LIMIT_S, **TIMED)

    assert run.loop.steps == 30 and not trials.has_room
    assert max(trials_of.times("begins")) > min(trials_of.times("trains"))


@pytest.mark.parametrize("kernel", ["overlay", "none"])
def test_each_run_has_the_downloads_and_only_its_own_outputs(trials_of, kernel, monkeypatch):
    use_kernel(kernel, monkeypatch)
    before = """
if not os.path.exists("data/set/a"):
    note("fetches")
    os.makedirs("data/set")
    open("data/set/a", "w").write("a")
assert open("data/set/a").read() == "a"
"""
    code = plain(before).replace('note("trains")', "open(f'out{os.getpid()}', 'w'); assert len(os.listdir()) == 3")
    trials = trials_of(code)
    for steps in (10, 11, 12):
        trials.expect(Variant(), steps, **TIMED)

    runs = [trials.run(Variant(), steps, LIMIT_S, **TIMED) for steps in (10, 11, 12)]

    assert [run.error for run in runs] == [None] * 3 and all(run.waited_ms for run in runs[1:])
    assert trials_of.times("fetches") == [] and [each.name for each in Path().iterdir()] == ["train.py"]


def test_a_search_with_room_makes_no_run_twice(monkeypatch):
    monkeypatch.setattr(trials_module, "places_for", lambda _: 6)
    Path("train.py").write_text(RESUMES)
    trials, start, started = Trials(["train.py"]), Trials._start, []
    trials._ahead._start = lambda asked, waits: started.append(start(trials, asked, waits)) or started[-1]

    tuning = conclude(search(Runner(trials, 1800), print, exact=False), Path("a.patch"))

    untimed = [each for each in started if not each.asked.needs_quiet]
    assert "num_workers=" in Path("a.patch").read_text() and tuning.confirmed
    assert Stage.RESUMING.value in tuning.rehearsed
    assert len(untimed) == 5 and all(each.has_had_company for each in untimed)
    assert not any(one.asked == other.asked for one, other in combinations(untimed, 2))
    assert sum(each.waits and each.asked.plan.is_timed for each in started) == 6


@pytest.mark.parametrize(
    ("gpu_gib", "host_gib", "cores", "places"),
    [([4], 2, 16, 6), ([4, 12], 2, 16, 3), ([30], 2, 16, 1), ([4], 16, 16, 2), ([4], 2, 4, 2), ([4], 2, 2, 1)],
)
def test_places_are_limited_by_memory_and_cores(gpu_gib, host_gib, cores, places, monkeypatch):
    monkeypatch.setattr(ahead, "free_bytes", lambda: 100 * GIB)
    monkeypatch.setattr(ahead, "cores_per_rank", lambda *_: cores)

    assert ahead.places_for([Footprint(host_gib * GIB, each * GIB, 64 * GIB) for each in gpu_gib]) == places


def test_a_job_on_the_cpu_has_no_footprint_and_runs_alone():
    Path("train.py").write_text(RESUMES)
    run = (trials := Trials(["train.py"])).run(Variant(), 3, LIMIT_S, diagnoses=False)
    trials.discard()

    assert run.record.footprint is None and ahead.places_for([None]) == 1


def test_a_run_that_company_holds_up_has_not_hung(trials_of, monkeypatch):
    lock = 'import fcntl; lock = open(os.environ["TORCH_EXTENSIONS_DIR"] + "/lock", "w")'
    trials = trials_of(plain(f"time.sleep(2); {lock}; fcntl.flock(lock, 2)"))
    holder = Variant(edited={str(Path("train.py").resolve()): plain(f"{lock}; fcntl.flock(lock, 2); time.sleep(600)")})
    trials.expect(holder, 10, **check_of(trials))
    monkeypatch.setattr(Runner, "hang_s", property(lambda _: 6 if trials.has_room else LIMIT_S / 2))

    run = Runner(trials, LIMIT_S).run(Variant(), steps=10, **check_of(trials))

    assert run.record.behaviour.steps and not trials.has_room


def test_a_run_that_is_held_back_too_late_is_timed_again_alone(trials_of):
    """As where the step is a compiled function, and only a validation calls the model by itself."""
    code = plain().replace("model(batch)", "(model.weight * batch)")
    validates = 'note("trains"); steps = globals().get("steps", 0) + 1; steps == 25 and model(batch)'
    trials = trials_of(code.replace('note("trains")', validates))
    trials.expect(SLOW, 30, **check_of(trials))

    run = trials.run(Variant(), 30, LIMIT_S, **TIMED)

    assert run.loop.steps == 30 and not run.waited_ms and not trials.has_room


def test_a_script_that_works_on_while_it_waits_runs_alone(trials_of, monkeypatch):
    monkeypatch.setattr(ahead, "_IDLE_CORES", 0.02)  # a busy machine gives it little
    work = "lambda: hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"  # it leaves the GIL to the script
    busy = f"import hashlib, threading; threading.Thread(target={work}, daemon=True).start()"
    trials = trials_of(plain(busy))
    trials.expect(Variant(), 21, **TIMED)

    run = trials.run(Variant(), 20, LIMIT_S, **TIMED)

    assert run.loop.steps == 20 and not run.waited_ms and not trials.has_room


def test_company_does_not_lengthen_the_start_up_of_the_whole_run(trials_of):
    """The runs take turns at something, as they do at the cores when they prepare their data."""
    diary = 'open(os.environ["TORCH_EXTENSIONS_DIR"] + "/diary")'
    crowded = f"time.sleep(1); time.sleep(12 * (len({diary}.readlines()) > 1))"
    trials = trials_of(plain(crowded, batches="torch.utils.data.DataLoader(torch.ones(60, 8))"))
    trials.expect(Variant(), 31, **TIMED)

    before, after = (trials.run(Variant(), steps, LIMIT_S, **TIMED) for steps in (30, 31))

    assert max(whole_run(Timing([before], [after])).parts_ms["start_up"]) < trials.runs[0].start_up_ms + 6000


def test_the_memory_of_workers_counts_in_a_footprint(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GIB, GIB))
    for name in ("memory_reserved", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    alone = footprint_on(torch.device("cuda"), 1).host_bytes
    holds = "held = b'x' * (1 << 27); print(flush=True); input()"

    with subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        with_worker = footprint_on(torch.device("cuda"), 1).host_bytes
        worker.communicate(b"\n")

    assert with_worker - alone > 1 << 26
