"""Trials are forked from a process that has made their imports, where that makes no difference to them."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from contained import KERNELS, contained, tree, use_kernel

from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.parked import Parked
from lit_stallwatch._judge.runner import Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial.record import Check, Rehearsal
from lit_stallwatch._source.variant import Variant

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="no trial is forked elsewhere")
LIMIT_S = 600  # only there to end a trial that hangs
SCRIPT = """
import json, os, sys, tempfile
is_forked = "torch" in sys.modules
{before}
import torch
{after}
model = torch.nn.Linear(8, 1)
seen = [__name__, __file__, sys.argv, sys.path, sorted(os.environ), model.bias.item()]
json.dump([is_forked, *seen, tempfile.gettempdir() == os.environ["TMPDIR"]], open("seen", "w"))
for batch in torch.utils.data.DataLoader(torch.ones(99, 8)):
    model(batch).sum().backward()
"""
FORKS_ONE = """
from lit_stallwatch._judge.runner import Runner, Trials, Variant
(runner := Runner(Trials(["train.py"]), 600)).find_loop(Variant())
try:
    runner.run(Variant(arguments=("-x",)))
finally:
    runner.trials.discard()
"""


@pytest.fixture
def trials_of():
    """Each has had its first run."""
    made = []

    def make(*script, before="", after="", parked=None):
        Path("train.py").write_text(SCRIPT.format(before=before, after=after))
        made.append(Trials(list(script or ["train.py"]), parked=parked))
        Runner(made[-1], LIMIT_S).find_loop(Variant())
        return made[-1]

    yield make
    for each in made:
        each.discard()


def seen(trials, variant=None, **asked):
    run = trials.run(variant or Variant(), 3, LIMIT_S, diagnoses=False, **asked)
    is_forked, *rest = json.loads(next(path for path in trials._aside.written() if path.name == "seen").read_text())
    assert is_forked == (run.spared_imports_ms > 0) and run.start_up_ms >= run.spared_imports_ms
    return is_forked, rest


@pytest.mark.parametrize(("script", "cores"), [(["train.py", "-x"], 1), (["-m", "train", "-x"], 16)])
def test_a_forked_trial_sees_what_a_fresh_one_does(script, cores, trials_of, monkeypatch):
    monkeypatch.setattr("lit_stallwatch._judge.parked.cores_per_rank", lambda *_: cores)
    trials, path = trials_of(*script), str(Path("train.py").resolve())
    edited = Variant(edited={path: SCRIPT.format(before="", after="sys.argv.append('edited')")}, arguments=("-y",))

    (is_forked, forked), (_, fresh) = seen(trials), seen(trials, may_fork=False)

    assert is_forked and forked == fresh
    assert seen(trials, edited)[1][2][1:] == ["-x", "-y", "edited"]
    assert (trials.notes(), os.listdir()) == ([], ["train.py"])  # noqa: PTH208


def test_a_variable_that_is_set_before_an_import_reaches_it(trials_of):
    trials = trials_of(before="os.environ['OMP_NUM_THREADS'] = '1'", after="assert torch.get_num_threads() == 1")

    assert (seen(trials)[0], trials.notes()) == (False, [])


def test_only_imports_before_such_a_variable_are_made_ahead_until_a_form_unsets_one(trials_of, monkeypatch):
    monkeypatch.setenv("DEBUGGING", "1")
    trials = trials_of(after="os.environ['A'] = '1'; assert 'pandas' not in sys.modules; import pandas")

    forms = Variant(), Variant(unset=("DEBUGGING",)), Variant()
    assert [seen(trials, form)[0] for form in forms] == [True, False, False]


def test_a_module_of_the_users_that_a_library_imports_is_not_replaced(trials_of):
    Path("tqdm.py").write_text("is_mine = tqdm = True")
    trials = trials_of(after="import tqdm; tqdm.is_mine")

    assert not seen(trials)[0] and "`tqdm` is not the same module" in trials.notes()[0]


def test_two_forms_with_other_imports_are_both_started_afresh(trials_of):
    first = trials_of(parked=(parked := Parked()))
    trials_of(after="import numpy.polynomial.chebyshev, pandas", parked=parked)

    assert not seen(first)[0]


def test_a_script_that_fails_only_when_forked_is_started_afresh_from_then_on(trials_of):
    trials = trials_of(after="assert '--fails' not in sys.argv and not is_forked, 'no'")
    with pytest.raises(TrialFailed, match=r"AssertionError: no \(train.py:6\)"):
        seen(trials, Variant(arguments=("--fails",)))

    assert not seen(trials)[0] and not trials._parked._ready
    assert "when forked, the script failed: AssertionError: no" in trials.notes()[0]


def test_a_checks_patches_reach_what_was_imported_ahead(trials_of):
    after = """
import torch._functorch.config, accelerate.utils.other, safetensors.torch
if "--checks" in sys.argv:
    assert not getattr(torch._functorch.config, "enable_autograd_cache", False)
if "--rehearses" in sys.argv:
    assert accelerate.utils.other.safe_save_file.__wrapped__ is safetensors.torch.save_file.__wrapped__
"""
    trials = trials_of(after=after)
    check = Check(is_original=True, folder=trials.files.folder, steps=2)

    assert seen(trials, Variant(arguments=("--checks",)), check=check)[0]
    assert seen(
        trials, Variant(arguments=("--rehearses",)), rehearsal=Rehearsal(False, False, False, folder=check.folder)
    )[0]


def test_an_import_that_starts_a_thread_is_left_to_each_trial(monkeypatch):
    Path("threaded.py").write_text("import threading, time\nthreading.Thread(target=time.sleep, args=[600]).start()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path.cwd()), *sys.path]))

    with Parked() as parked:
        parked.before_run(Variant(), ["train.py"], dict(os.environ), Request({}))
        ready = parked._wait_for_imports(["colorsys", "threaded", "wave"], LIMIT_S)

    assert list(ready.files) == ["colorsys"] and "`threaded`" in parked.notes[0]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_forked_run_is_contained_through_what_was_imported_ahead(kernel, monkeypatch):
    use_kernel(kernel, monkeypatch)
    Path("best.pt").write_text("good")
    code = f"""
import ctypes, numpy, os, sys, time, urllib.request
if {kernel != "none"}:
    ctypes.CDLL(None).open(b"best.pt", 0o1001)
numpy.savetxt("best.pt", [7], "%d")
urllib.request.urlopen("http://127.0.0.1:{{}}/upload".format(sys.argv[1]), b"")
print(numpy.loadtxt("best.pt"), [name for name in range(3, 99) if os.path.isdir(f"/proc/self/fd/{{name}}")], flush=True)
if not (child := os.fork()):
    os.setsid()
    time.sleep(600)
print(child)
"""
    before = tree()

    with socket.create_server(("127.0.0.1", 0)) as server:
        run = contained(code, str(server.getsockname()[1]), imported_ahead=["numpy", "urllib.request"])

    assert (run.status, run.lines[0], run.written, len(run.held_back)) == (0, "7.0 []", {"best.pt": b"7\n"}, 1)
    assert tree() == before
    assert not psutil.pid_exists(child := int(run.lines[-1])) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_forked_trial_and_its_parent_end_when_tune_is_killed(monkeypatch, tmp_path_factory):
    os.mkfifo(pipe := tmp_path_factory.mktemp("cache") / "pipe")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(pipe.parent))
    wait = f"if is_forked: print(os.getppid(), file=(word := open({str(pipe)!r}, 'w')), flush=True); time.sleep(600)"
    Path("train.py").write_text(SCRIPT.format(before="import time", after=wait))

    with subprocess.Popen([sys.executable, "-m", "lit_stallwatch", "tune", "train.py"]) as tune, pipe.open() as trial:
        parked = psutil.Process(int(trial.readline()))
        tune.kill()
        trial.read()  # until it has ended

    assert not parked.is_running() or parked.status() == psutil.STATUS_ZOMBIE


def test_a_forked_trial_has_a_terminal_where_tune_has_one():
    after = "assert not is_forked or not (open('/dev/tty').isatty() and sys.stdin.isatty()), 'has a terminal'"
    Path("train.py").write_text(SCRIPT.format(before="", after=after))
    ours, its = os.openpty()
    shown = b""

    command = [sys.executable, "-c", FORKS_ONE]
    with subprocess.Popen(command, stdin=its, stdout=its, stderr=its), suppress(OSError):
        os.close(its)
        while more := os.read(ours, 4096):
            shown += more

    assert "AssertionError: has a terminal" in shown.decode()


def test_torch_still_has_the_check_that_leaves_cuda_alone():
    import torch

    assert "_nvml_based_avail" in torch.cuda.is_available.__code__.co_names
