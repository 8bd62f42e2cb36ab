"""Predicted savings against measured ones. Needs a GPU.

    python benchmarks/accuracy.py [NAME...] [--plain] [--repeats N] [--minutes M] [--keep FOLDER]

A repeat runs a job under StallWatch for the prediction, and then its fixed and its slow form with no callback.
A shared host's speed changes from one second to the next. So the jobs take turns, and each is repeated three times,
and then for as long as its savings scatter widely. How far apart prediction and measurement are plays no part in that.
A job's figures are means of its repeats, less the highest and the lowest.
"""

import argparse
import gc
import inspect
import json
import logging
import math
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from more_workloads import ALL_WORKLOADS
from workloads import SETTLE_STEPS, STEPS, Base, Stopwatch, build

from lit_stallwatch import StallWatch, Watcher

LEAST_REPEATS = 3
PRECISE_ENOUGH = 0.005  # the standard error, in shares of a step


def fit(name, fixed, callback):
    class OnTheGpu(ALL_WORKLOADS[name]):
        """Making the weights on the CPU, and taking them back there, can take longer than the run."""

        def make(self):
            with torch.device("cuda"):
                net, batch = super().make()
            return net, [tensor.cpu() for tensor in batch]

    gc.collect()  # the last job's memory
    options = {"callbacks": [callback], "max_steps": -1, "max_epochs": 1, "limit_train_batches": STEPS}
    job = build(name, fixed, workloads={name: OnTheGpu}, **options)
    job.trainer.strategy.teardown = lambda: None
    job.run()


class BatchStopwatch(Stopwatch):
    """Counts batches, which are not optimizer steps where gradients accumulate."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == SETTLE_STEPS:
            self.start = self.drained_time()
        elif batch_idx == STEPS - 1:
            self.step_ms = (self.drained_time() - self.start) * 1e3 / (batch_idx - SETTLE_STEPS)


def measure(name, fixed):
    fit(name, fixed, stopwatch := BatchStopwatch())
    return stopwatch.step_ms


def watch_lightning(name, folder):
    fit(name, False, watch := StallWatch(dirpath=folder))
    return watch.report().to_dict()


def watch_plain(name, folder):
    """The same job as a loop of one's own."""
    module = build(name, workloads=ALL_WORKLOADS).module.cuda()
    optimizer = module.configure_optimizers()
    with Watcher(dirpath=folder) as watch:
        for index, batch in enumerate(watch.steps(module.train_dataloader())):
            batch = [tensor.to("cuda", non_blocking=True) for tensor in batch]
            loss = module.training_step(batch, index)
            optimizer.zero_grad()
            loss.backward()
            module.on_before_optimizer_step(optimizer)
            optimizer.step()
            module.on_train_batch_end({"loss": loss.detach()}, batch, index)
            if index == STEPS - 1:
                break
    return watch.report().to_dict()


def planted_lines(name):
    files = {inspect.getfile(kind) for kind in (ALL_WORKLOADS[name], Base)}
    lines = [(file, *numbered) for file in files for numbered in enumerate(Path(file).read_text().splitlines(), 1)]
    return {(file, number) for file, number, line in lines if line.endswith(f"# stall: {name}")}


def judge(name, report):
    """The warnings, whether they have the job's kind and every planted line, and the saving given for its fix."""
    # `busy` stands for work that a job needs, and is rightly named wherever it holds the GPU up.
    warned = [each for each in report["findings"] if each["severity"] == "warning" and each["subject"] != "busy"]
    named = {(site["file"], site["line"]) for finding in report["findings"] for site in finding["sites"]}
    kind = ALL_WORKLOADS[name].kind
    kinds = {"sync", "blocking_copy"} if name == "unpinned_and_progress_bar" else {kind}  # its fix removes both
    fixed = [finding["saving"] or 0 for finding in report["findings"] if finding["kind"] in kinds]
    right = (any(finding["kind"] in kinds for finding in warned) if kind else not warned) and planted_lines(
        name
    ) <= named
    return ", ".join(finding["kind"] for finding in warned) or "none", right, sum(fixed)


def has_fix(name):
    return ALL_WORKLOADS[name].kind not in (None, "launch_bound")


def repeats_of(name, root):
    return json.loads(path.read_text()) if (path := root / f"{name}.json").exists() else []


def repeat(name, root, done, *, plain):
    run = {"lightning": judge(name, watch_lightning(name, root / f"{name}_{len(done)}"))}
    if plain:
        run["plain"] = judge(name, watch_plain(name, root / f"{name}_plain_{len(done)}"))
    if has_fix(name):
        run |= {"fixed": measure(name, True), "slow": measure(name, False)}
    (root / f"{name}.json").write_text(json.dumps([*done, run]))
    print(name, run, file=sys.stderr, flush=True)


def savings(runs):
    """Predicted and measured, in each repeat."""
    return np.array([(run["lightning"][2], 1 - run["fixed"] / run["slow"]) for run in runs])


def settled(name, runs):
    if not has_fix(name):
        return bool(runs)
    return len(runs) >= LEAST_REPEATS and savings(runs).var(axis=0, ddof=1).sum() / len(runs) < PRECISE_ENOUGH**2


def middle(values):
    return np.mean(sorted(values)[1:-1] or values)


def spread(shares):
    extremes = f" ({100 * min(shares):.1f} to {100 * max(shares):.1f})" if len(shares) > 1 else ""
    return f"{100 * middle(shares):.1f}{extremes}"


def cells(name, judged):
    warned, right, predicted = zip(*judged, strict=True)
    kinds = dict.fromkeys(kind for listed in warned for kind in listed.split(", "))
    return [", ".join(kinds), f"{sum(right)} of {len(right)}", spread(predicted) if has_fix(name) else ""]


def print_table(names, root, *, plain):
    heads = ["Job", "Warnings", "Right kind and lines", "Predicted, %", "Measured, %", "Step, ms"]
    heads += ["Plain: warnings", "Right kind and lines", "Predicted, %"] * plain
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    of_jobs, of_runs = [], []
    for name in names:
        if not (runs := repeats_of(name, root)):
            continue
        measured = ["", ""]
        if has_fix(name):
            predicted, saved = savings(runs).T
            of_jobs.append(middle(predicted) - middle(saved))
            of_runs += list(predicted - middle(saved))
            slow, fixed = (middle([run[form] for run in runs]) for form in ("slow", "fixed"))
            measured = [spread(saved), f"{slow:.1f} → {fixed:.1f}"]
        row = [f"`{name}`", *cells(name, [run["lightning"] for run in runs]), *measured]
        print("|", " | ".join(row + (cells(name, [run["plain"] for run in runs]) if plain else [])), "|")
    for what, errors in (("jobs", of_jobs), ("single runs", of_runs)) if of_jobs else ():
        points = 100 * np.abs(errors)
        print(f"\nError over {len(points)} {what}: median {np.median(points):.2f} points, worst {points.max():.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ALL_WORKLOADS))
    parser.add_argument("--plain", action="store_true", help="watch each job as a plain loop too")
    parser.add_argument("--repeats", type=int, default=12, help="of a job, at most")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no repeat after this long")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those that it already has are counted")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    root, deadline = arguments.keep or Path(tempfile.mkdtemp()), time.monotonic() + 60 * arguments.minutes
    for turn in range(arguments.repeats):
        gc.collect()
        gc.freeze()  # so that collecting is quick
        for name in arguments.names:
            runs = repeats_of(name, root)
            if len(runs) <= turn and not settled(name, runs) and time.monotonic() < deadline:
                repeat(name, root, runs, plain=arguments.plain)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_table(arguments.names, root, plain=arguments.plain)


if __name__ == "__main__":
    main()
