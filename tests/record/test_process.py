"""A job's threads, signals, memory and files are its own."""

import copy
import linecache
import pickle
import signal
import threading
import time
import tokenize
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from boards import get, tensorboard
from clocks import eventually
from jobs import Net, fit, global_state, loader, python, script, trainer
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_stallwatch import StallWatch, Watcher
from lit_stallwatch._record import device
from lit_stallwatch._record.probes.profiler import probe, requests
from lit_stallwatch._record.probes.profiler.window import ProfilerWindow
from lit_stallwatch._record.timer import StepTimer


def printed(code, **options):
    done = script(code, **options)
    assert done.returncode == 0, done.stderr
    assert "stopped measuring" not in done.stderr
    return done.stdout.split()


def test_two_jobs_in_threads_take_turns_with_their_windows():
    assert printed("""
import threading
from jobs import *
from lit_stallwatch import Watcher

before, together, windows = global_state(), threading.Barrier(2), []
def trial(name):
    model = Net().to("cuda" if torch.cuda.is_available() else "cpu")
    with Watcher(dirpath=name) as watch:
        for _ in watch.steps(iter(range(40))):
            together.wait()
            model.net[0].weight.sum().backward()
    windows.append(len(watch.report().to_dict()["windows"]))
threads = [threading.Thread(target=trial, args=name) for name in "ab"]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(*windows, global_state() == before)
""") == ["1", "1", "True"]


OTHER_THREAD = """
import faulthandler, threading
from jobs import *
from torch.profiler import profile
from lit_stallwatch import Watcher

faulthandler.dump_traceback_later(500, exit=True)
x = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
before, theirs, started, finish = global_state(), profile(), threading.Event(), threading.Event()
def profiled():
    with theirs:
        started.set()
        finish.wait()
        x.cumsum(0)
thread = threading.Thread(target=profiled)
with Watcher(active=400) as watch:
    for step in watch.steps(iter(range(10**6))):
        x.sum(), sleep(10)
        if step == {start}:
            thread.start()
            {meanwhile}
        if started.is_set() and step > {start} + 2:
            break
finish.set(), thread.join()
with profile() as later:
    x.cumprod(0)
names = {{event.name for profiler in (theirs, later) for event in profiler.events()}}
print("aten::cumsum" in names, "aten::cumprod" in names, "Another profiler" in str(watch.report()))
print(global_state() == before)
"""


@pytest.mark.parametrize(
    ("start", "meanwhile"),
    [(19, "pass"), (15, "started.wait()"), (19, "started.wait()"), (19, "finish.set(), thread.join()")],
    ids=["the loop goes on", "in the warm-up", "the loop waits for its start", "the loop waits for its end"],
)
def test_it_gives_way_to_a_profiler_on_another_thread(start, meanwhile):
    assert printed(OTHER_THREAD.format(start=start, meanwhile=meanwhile)) == ["True"] * 4


ACROSS_THREADS = {
    "validation in the background": """
    for step in watch.steps(range(40)):
        work()
        if step == 18:
            on_a_thread(lambda: [work() for _ in watch.steps(range(9), loop="validate")])
""",
    "each fetch on a thread of its own": """
    batches = iter(watch.steps(range(40)))
    for _ in range(40):
        on_a_thread(lambda: next(batches))
        work()
""",
    "a thread that leaves its window open": """
    batches = iter(watch.steps(iter(range(40))))
    on_a_thread(lambda: [(next(batches), work()) for _ in range(19)])
""",
}


@pytest.mark.parametrize("name", ACROSS_THREADS)
def test_a_loop_that_is_spread_over_threads_exits_cleanly(name):
    assert printed(f"""
import threading
from jobs import *
from lit_stallwatch import Watcher

x, before = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu"), global_state()
def work(): x.sum()
def on_a_thread(job): thread = threading.Thread(target=job); thread.start(); thread.join()
with Watcher() as watch:{ACROSS_THREADS[name]}
with torch.profiler.profile() as later:
    work()
print(bool(later.events()), global_state() == before)
""") == ["True", "True"]


def test_of_two_trainers_that_share_the_callback_the_first_is_watched():
    watch = StallWatch()

    def step(module, loss, index):
        if index == 18:
            with ThreadPoolExecutor() as pool:
                pool.submit(trainer(watch).fit, Net(), loader(3)).result()

    report = fit(Net(extra=step), watch=watch, data=loader(30))

    assert (report["loops"]["train"]["steps"], len(report["windows"])) == (30, 1)


def test_a_stage_whose_end_another_callback_has_hidden_is_ended_by_the_next():
    class Raises(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            assert index < 18

        def on_exception(self, *_):
            raise KeyError

    before, watch = global_state(), StallWatch()
    with pytest.raises(KeyError):
        Trainer(callbacks=[Raises(), watch], logger=False, accelerator="cpu", max_epochs=1).fit(Net(), loader(30))

    assert (fit(watch=watch, data=loader(9))["loops"]["train"]["steps"], global_state()) == (9, before)


def test_ctrl_c_reaches_a_job_whose_break_is_closing_a_window(monkeypatch):
    close = ProfilerWindow.close

    def interrupted(window, target):
        close(window, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(ProfilerWindow, "close", interrupted)
    with pytest.raises(KeyboardInterrupt), Watcher() as watch:
        for step in watch.steps(range(40)):
            if step == 19:
                break
        eventually(lambda: False)  # another thread passes it on


def test_the_jobs_own_memory_is_not_taken_for_the_windows(monkeypatch):
    # It is known by how quickly it comes, and a busy machine would stretch the allocation.
    monkeypatch.setattr(time, "monotonic", partial(float, time.monotonic()))
    kept = []
    with Watcher(wait=1, warmup=1, active=2, device="cpu") as watch:
        for step in watch.steps(iter(range(6))):
            kept += [torch.ones(20_000_000)] if step == 2 else []
            time.sleep(0.3 * (step == 2))

    assert len(watch.report().to_dict()["windows"]) == 1


def test_a_child_that_is_forked_in_a_window_can_profile():
    assert printed("""
import multiprocessing, torch
from lit_stallwatch import Watcher

def child():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
        torch.ones(1)
    print(bool(theirs.events()), flush=True)
with Watcher(device="cpu") as watch:
    for step in watch.steps(range(30)):
        if step in (16, 19):
            (process := multiprocessing.get_context("fork").Process(target=child)).start(), process.join()
""") == ["True", "True"]


def test_a_finaliser_can_end_the_step_that_is_followed_call_by_call():
    assert printed("""
import sys
import torch
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.probes.profiler.call_tracer import CallTracer

def batches(surveyor):
    try:
        yield 1
    finally:
        surveyor.finish()
def loop():
    next(iterator := batches(CallTracer(CallSites(), int, torch.device("cuda"))))
    next(iterator := iter([1]))
loop()
print(sys.getprofile())
""") == ["None"]


def test_it_gives_way_to_the_legacy_profiler():
    with Watcher() as watch:
        for step in watch.steps(range(25)):
            if step == 19:
                with torch.autograd.profiler_legacy.profile() as theirs:
                    torch.ones(1)

    assert theirs.function_events


@pytest.mark.parametrize("variable", ["NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID"])
def test_it_opens_no_window_under_a_tool_that_profiles_from_outside(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")

    report = fit(watch=StallWatch())

    assert (report["windows"], any("Another profiler" in caveat for caveat in report["caveats"])) == ([], True)


def test_an_allocator_that_keeps_no_statistics(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", refuse)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)

    assert device.device_in_use() == torch.device("cuda", 1)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's figures")
@pytest.mark.parametrize(
    ("operations", "steps", "said"), [(20_000, range(1, 5), "ended after"), (400_000, [0], "too many")]
)
def test_a_window_has_a_ceiling_and_gives_its_memory_back(operations, steps, said):
    peak_mb, kept_mb, traced, recording, *caveats = printed(f"""
import re, torch
from lit_stallwatch import Watcher
def used(): return int(open("/proc/self/statm").read().split()[1]) >> 8
x = torch.ones(4)
with Watcher(wait=1, warmup=1, device="cpu") as watch:
    for step in watch.steps(iter(range(8))):
        before = used() if step == 1 else before if step else 0
        for _ in range({operations} if step < 3 or {operations} < 10**5 else 0):
            x = x * 1
        kept = used() - before
with torch.profiler.profile() as later:
    x * 1
report = watch.report().to_dict()
# Not ru_maxrss, which starts at the size of the process that started this one.
print((int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) >> 10) - before, kept)
print(sum(window["steps"] for window in report["windows"]), bool(later.events()), *report["caveats"])
""")

    assert (int(peak_mb) < 900, int(kept_mb) < 100, int(traced) in steps, recording) == (True, True, True, "True")
    assert said in " ".join(caveats)


class Preempted(TimeoutError):
    pass


def preempt(*_):
    raise Preempted


def preempt_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


@pytest.mark.parametrize("handler", [preempt, partial(preempt, "why"), preempt_once])
@pytest.mark.parametrize(
    ("owner", "method"), [(StepTimer, "drain"), (StepTimer, "switch"), (ProfilerWindow, "_finish_teardown")]
)
def test_an_exception_from_a_signal_handler_reaches_the_loop(handler, owner, method, monkeypatch, caplog):
    before, original, old = global_state(), getattr(owner, method), signal.signal(signal.SIGUSR1, handler)

    def interrupted(*args):
        monkeypatch.setattr(owner, method, original)
        signal.raise_signal(signal.SIGUSR1)

    try:
        with pytest.raises(Preempted), Watcher() as watch:
            for step in watch.steps(range(1000)):
                if step == 17:
                    monkeypatch.setattr(owner, method, interrupted)
    finally:
        signal.signal(signal.SIGUSR1, old)

    assert step < 999
    assert global_state() == before
    assert "Training goes on" not in caplog.text


@pytest.mark.parametrize(
    ("owner", "name"), [(tokenize, "detect_encoding"), (probe, "open_window")], ids=["reading source", "a finaliser"]
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_exception_from_a_signal_handler_is_not_lost_in_a_library_that_we_call(owner, name, monkeypatch):
    original, old, raised = getattr(owner, name), signal.signal(signal.SIGUSR1, preempt), []

    def interrupted(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            monkeypatch.setattr(owner, name, original)
            raised.append(name)
            interrupt = partial(signal.raise_signal, signal.SIGUSR1)
            if owner is probe:
                weakref.finalize(set(), interrupt)
            else:
                interrupt()
        return original(*args, **kwargs)

    try:
        with pytest.raises(Preempted), Watcher() as watch:
            for step in watch.steps(range(40)):
                time.sleep(0.005)
                if step == 10:
                    linecache.clearcache()
                    monkeypatch.setattr(owner, name, interrupted)
        assert (raised, signal.getsignal(signal.SIGUSR1)) == ([name], preempt)
    finally:
        signal.signal(signal.SIGUSR1, old)


@pytest.mark.parametrize("method", ["prepare_trace", "start_trace", "stop_trace"])
def test_ctrl_c_while_the_profiler_starts_or_stops_leaves_none_running(method, monkeypatch):
    original, before = getattr(torch.profiler.profile, method), global_state()
    old = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(profiler):
        if method == "stop_trace":
            signal.raise_signal(signal.SIGINT)
        original(profiler)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch.profiler.profile, method, interrupted)
    try:
        with pytest.raises(KeyboardInterrupt), Watcher(wait=1) as watch:
            for batch in watch.steps(torch.ones(20, 2)):
                batch.sum()
    finally:
        signal.signal(signal.SIGINT, old)

    assert global_state() == before


def test_a_signal_that_c_code_handles_stays_with_it():
    done = script("""
import faulthandler, signal
from lit_stallwatch import Watcher
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
faulthandler.register(signal.SIGUSR1, chain=True, all_threads=False)
with Watcher(active=0) as watch:
    for step in watch.steps(range(3)):
        signal.raise_signal(signal.SIGUSR1)
""")

    assert (done.stdout.count("handled"), done.stderr.count("most recent call first")) == (3, 3)


def test_a_model_that_holds_its_watcher_can_be_copied_and_pickled():
    model = torch.nn.Linear(2, 2)
    with Watcher(wait=1) as model.watch:
        for step in model.watch.steps(range(9)):
            model.part = model.watch.part("logging")
            if step == 4:
                copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
                with copies[0].watch.part("forward"), copies[1].part:
                    copies[0](torch.ones(2))

    assert model.watch.report().to_dict()["loops"]["train"]["steps"] == 9
    assert [each.watch.report().to_dict()["loops"] for each in copies] == [{}, {}]


@pytest.mark.observes
def test_the_analysis_runs_none_of_the_users_files():
    for name in ("copy", "statistics", "libcst", "numpy"):
        Path(f"{name}.py").write_text(f"open('ran {name}', 'w')")
    Path("scripts").mkdir()
    Path("scripts/yaml.py").write_text("open('ran yaml', 'w')")
    Path("scripts/job.py").write_text("""
import torch
from lit_stallwatch import Watcher, _worker
_worker.work = None  # so that only the other process can make the report
weight = torch.ones(1, requires_grad=True)
with Watcher(device="cpu") as watch:
    for _ in watch.steps(range(30)):
        weight.item()
print(len(watch.report().to_dict()["findings"][0]["sites"]))
""")

    done = python("scripts/job.py")

    assert (done.stdout, list(Path().glob("ran *"))) == ("1\n", []), done.stderr


def test_a_break_leaves_the_users_generator_open(monkeypatch):
    monkeypatch.setenv("STALLWATCH_DISABLE", "1")
    numbers = (number for number in range(5))

    for _ in Watcher().steps(numbers):
        break

    assert list(numbers) == [1, 2, 3, 4]


def test_the_jobs_own_custom_scalars_stand_beside_ours():
    logger = TensorBoardLogger("logs")
    logger.experiment.add_custom_scalars({"Mine": {"Losses": ["Multiline", ["loss"]]}})
    fit(logger=logger, log_every_n_steps=5)

    with tensorboard("logs") as url:

        def titles():
            layout = get(f"{url}data/plugin/custom_scalars/layout")
            return {category["title"] for category in layout.get("category", [])} == {"Mine", "StallWatch"}

        assert eventually(titles)
        ours = next(
            each for each in get(f"{url}data/plugin/custom_scalars/layout")["category"] if each["title"] != "Mine"
        )
        # Two lines of one run would have one colour.
        (drawn,) = ours["chart"][0]["margin"]["series"]
        assert (drawn["value"], drawn["upper"]) == ("stallwatch/train/data_wait_ms", "stallwatch/train/compute_ms")


def test_a_remote_run_can_be_asked_for_a_window_and_leaves_no_local_copy(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr(requests, "_REMOTE_POLL_S", 0)
    remote, files = f"memory://{tmp_path.name}", fsspec.filesystem("memory")

    with Watcher(dirpath=remote, wait=10**9) as watch:
        for step in watch.steps(iter(range(3000))):
            files.touch(f"{remote}/request-window") if not step else time.sleep(0.01)
            if files.exists(f"{remote}/raw"):
                break

    assert any("it was asked for" in caveat for caveat in watch.report().to_dict()["caveats"])
    assert list(scratch.glob("stallwatch-*")) == []


@pytest.mark.usefixtures("fake_clock")
def test_a_remote_run_goes_on_after_its_local_copy_has_gone(tmp_path):
    runner = trainer(watch := StallWatch(dirpath=f"memory://{tmp_path.name}"))
    runner.fit(Net(), loader(25))
    runner.test(Net(), loader(5), verbose=False)

    report = watch.report().to_dict()
    assert ([window["loop"] for window in report["windows"]], report["caveats"]) == (["train", "test"], [])


@pytest.mark.parametrize(("empty_windows", "opened"), [(0, 1), (1, 2), (9, 2)])
def test_a_window_that_recorded_nothing_on_the_gpu_is_repeated_once(empty_windows, opened, monkeypatch):
    close, closed = ProfilerWindow.close, []

    def close_empty(window, target):
        closed.append(target)
        written, window.missed_the_gpu = close(window, target), len(closed) <= empty_windows
        return written

    monkeypatch.setattr(ProfilerWindow, "close", close_empty)

    report = fit(watch=StallWatch())

    assert ([window["steps"] for window in report["windows"]], len(closed)) == ([5], opened)
    assert any("nothing on the GPU" in caveat for caveat in report["caveats"]) == bool(empty_windows)


@pytest.mark.parametrize(("ending", "status"), [("raise", -signal.SIGINT), ("pass", 0)])
def test_the_report_at_the_exit_keeps_the_status_of_ctrl_c(ending, status):
    code = f"""
import atexit, lit_stallwatch
try:
    for step in lit_stallwatch.Watcher(active=0).steps(range(9)):
        if step == 5:
            atexit.register(exec, "'as a late import would'")
            raise KeyboardInterrupt
except KeyboardInterrupt:
    {ending}
"""
    Path("job.py").write_text(code)

    assert python("job.py").returncode == status
