"""A loader's lines against exact timers, and the advised number of workers against what it gains.

    python benchmarks/loaders.py [NAME...] [--repeats N] [--workers N] [--keep FOLDER]

A repeat watches a job, and then times it with no watching, as it is and with the advised workers.
"""

import argparse
import logging
import re
import statistics
import sys
import tempfile
import time
import warnings
from itertools import islice
from pathlib import Path

import torch
from loader_jobs import JOBS
from torch import nn

from lit_stallwatch import Watcher

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WATCHED_STEPS = 50
TURNS, TIMED_STEPS = (1, 36) if DEVICE == "cuda" else (3, 40)  # a few shared cores drift the most


def make_step():
    """About 11 ms on an H100, and 25 on one core."""
    width, rows = (4096, 768) if DEVICE == "cuda" else (512, 256)
    net = nn.Sequential(*(nn.Linear(width, width, device=DEVICE) for _ in range(6 if DEVICE == "cuda" else 3)))
    optimizer, inputs = torch.optim.SGD(net.parameters(), 1e-4), torch.randn(rows, width, device=DEVICE)

    def step():
        optimizer.zero_grad()
        net(inputs).square().mean().backward()
        optimizer.step()

    return step


def drained_time():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def step_ms(job, workers, step):
    """Workers deliver in rounds, so whole rounds are timed, once those that were ready at the start are used up."""
    batches, steps = iter(job.loader(workers)), TIMED_STEPS + -TIMED_STEPS % max(workers, 1)
    for _ in islice(batches, 4 + 3 * workers):
        step()
    began = drained_time()
    for _ in islice(batches, steps):
        step()
    return (drained_time() - began) * 1e3 / steps


def watch(job, step, folder):
    with Watcher(dirpath=folder) as watcher:
        for _ in islice(watcher.steps(job.loader(job.workers)), WATCHED_STEPS):
            step()
    return next(each for each in watcher.report().to_dict()["findings"] if each["kind"] == "data_wait")


def part_of(site):
    marked = re.search(r"# part: (\w+)", site["text"] or "")
    return site["op"] or (marked and marked[1])


def repeat(job, step, folder):
    exact, finding = job.time_exactly(), watch(job, step, folder)
    shares = {part_of(site): site["share"] for site in reversed(finding["sites"])}
    first = part_of(finding["sites"][0]) if finding["sites"] else None
    found = {"first": first, "right": first == next(iter(exact)), "exact": exact.get(first), "share": shares.get(first)}
    found["off"] = max(abs(shares.get(name, 0) - share) for name, share in exact.items())
    if advised := re.match(r"Set num_workers=(\d+)", finding["fix"]):
        turns = [(step_ms(job, int(advised[1]), step), step_ms(job, job.workers, step)) for _ in range(TURNS)]
        after, before = map(statistics.median, zip(*turns, strict=True))
        found |= {"workers": int(advised[1]), "predicted": finding["saving"], "measured": 1 - after / before}
    print(found, file=sys.stderr, flush=True)
    return found


def points(runs, key):
    values = [run[key] for run in runs if run.get(key) is not None]
    return f"{100 * statistics.median(values):.0f}" if values else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="of the loop")
    parser.add_argument("--workers", type=int, help="to start from (default: each job's own)")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(arguments.threads)
    root, step, rows = arguments.keep or Path(tempfile.mkdtemp()), make_step(), []
    for name in arguments.names:
        job = JOBS[name]()
        job.workers = job.workers if arguments.workers is None else arguments.workers
        runs = [repeat(job, step, root / name) for _ in range(arguments.repeats)]
        advised = " or ".join(sorted({str(run["workers"]) for run in runs if "workers" in run}))
        cells = [f"`{name}`", f"{runs[0]['first']}, {sum(run['right'] for run in runs)} of {len(runs)}"]
        cells += [points(runs, key) for key in ("share", "exact", "off")]
        rows.append(
            [*cells, advised and f"{job.workers} → {advised}", points(runs, "predicted"), points(runs, "measured")]
        )
    heads = [
        "Job",
        "First site, and right in",
        "Share, %",
        "Exact, %",
        "Worst line, points off",
        "Workers",
        "Predicted, %",
        "Measured, %",
    ]
    print(*(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows]), sep="\n")


if __name__ == "__main__":
    main()
