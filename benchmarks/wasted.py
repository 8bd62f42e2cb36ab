"""What StallWatch says of each job in `wasted_jobs.py` and of its fixed twin, beside what the fix saves unwatched.

python benchmarks/wasted.py [NAME...] [--keep FOLDER]

On a GPU each job has a process. They start up side by side, and then run one at a time.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from statistics import median
from threading import BrokenBarrierError

import torch
from wasted_jobs import JOBS, ON_GPU

from lit_stallwatch import Watcher

TIMED_STEPS, TURNS = 12, 3
START_UP_LIMIT_S, WARMING_UP_AT_ONCE = 60, 4  # so many fit into 80 GB


def drained_time():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() if ON_GPU else time.process_time()  # other programs may share a CPU


def warmed_up(name, fixed, room):
    job = JOBS[name](fixed)
    with room:
        for batch in job.batches[: job.distinct_batches]:
            job.step(batch)
        torch.cuda.empty_cache()
    return job


def step_ms(job):
    batches = job.batches[: None if job.subject == "growth" else TIMED_STEPS]
    job.step(batches[0])
    began = drained_time()
    for batch in batches:
        job.step(batch)
    took_s = drained_time() - began
    release(job)
    return took_s * 1e3 / len(batches)


def release(job):
    """Leaves the GPU and its memory to the next job."""
    job.outputs = None
    drained_time()
    torch.cuda.empty_cache()


def said(report):
    shown = [each for each in report["findings"] if each["severity"] == "warning" or each["kind"] == "wasted_work"]
    return [
        f"{each['kind']} {each['subject']}, {each['saving'] or 0:.0%}: {each['title']}"
        + "".join(f"\n      | {site['text']}" for site in each["sites"][:1])
        for each in shown
    ]


def measure(name, folder, turn, room, ready=None, *, twins=True):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    kind = JOBS[name]
    jobs = [
        warmed_up(name, fixed, room) for fixed in (False, True)[: 2 if kind.subject or name == "consistency" else 1]
    ]
    if ready:
        with suppress(BrokenBarrierError):  # another job has failed
            ready.wait(START_UP_LIMIT_S)
    with turn:  # with its analyses, which would slow the host for a job beside them
        if kind.subject:
            turns = [list(map(step_ms, jobs)) for _ in range(1 if kind.subject == "growth" else TURNS)]
            slow_ms, fixed_ms = map(median, zip(*turns, strict=True))
            print(
                f"{name}: its fix saves {1 - fixed_ms / slow_ms:.0%}, from {slow_ms:.2f} to {fixed_ms:.2f} ms",
                flush=True,
            )
        for job in jobs if twins else jobs[:1]:
            run = name + "_fixed" * job.fixed
            report = watched(job, Path(folder, run))
            heading = f"{run}, {report['loops']['train']['step_ms']:.2f} ms a step when watched:"
            print("\n    ".join([heading, *(said(report) or ["nothing"])]), flush=True)


def watched(job, folder):
    with Watcher(dirpath=folder) as watch:
        if job.subject == "growth":
            job.__init__(job.fixed)
        for batch in watch.steps(job.batches):
            job.step(batch)
        release(job)
    return watch.report().to_dict()


def main(names, folder):
    processes = multiprocessing.get_context("spawn")
    turn, room = processes.Lock(), processes.Semaphore(WARMING_UP_AT_ONCE)
    if not ON_GPU:
        for name in names:
            measure(name, folder, turn, room)
        return
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # or a growing tensor fills the GPU's memory
    ready = processes.Barrier(len(names))
    started = [processes.Process(target=measure, args=(name, folder, turn, room, ready)) for name in names]
    for process in started:
        process.start()
    for process in started:
        process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[name for name in JOBS if ON_GPU or name != "needed_recompute"])
    parser.add_argument("--keep", help="a folder for the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.names, arguments.keep or scratch)
