"""Predicted savings against measured ones. Needs a GPU.

    python benchmarks/accuracy.py [NAME...] [--plain] [--repeats N] [--keep FOLDER]

Each job runs once under StallWatch for the prediction. Then its slow and its fixed form run with no callback.
"""

import argparse
import inspect
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from more_workloads import ALL_WORKLOADS
from workloads import SETTLE_STEPS, STEPS, Base, Stopwatch, build

from lit_stallwatch import StallWatch, Watcher


def fit(name, fixed, callback):
    job = build(
        name,
        fixed,
        workloads=ALL_WORKLOADS,
        callbacks=[callback],
        max_steps=-1,
        max_epochs=1,
        limit_train_batches=STEPS,
    )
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
    warned = [finding for finding in report["findings"] if finding["severity"] == "warning"]
    named = {(site["file"], site["line"]) for finding in report["findings"] for site in finding["sites"]}
    kind = ALL_WORKLOADS[name].kind
    kinds = {"sync", "blocking_copy"} if name == "unpinned_and_progress_bar" else {kind}  # its fix removes both
    fixed = [finding["saving"] for finding in warned if finding["kind"] in kinds]
    right = (bool(fixed) if kind else not warned) and planted_lines(name) <= named
    return ", ".join(finding["kind"] for finding in warned) or "none", right, sum(fixed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ALL_WORKLOADS))
    parser.add_argument("--plain", action="store_true", help="watch each job as a plain loop")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each form; 0 only predicts")
    parser.add_argument("--keep", type=Path, help="where to leave the runs' folders")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    root, errors, rows = arguments.keep or Path(tempfile.mkdtemp()), [], []
    for name in arguments.names:
        began = time.monotonic()
        report = (watch_plain if arguments.plain else watch_lightning)(name, root / name)
        warned, right, saving = judge(name, report)
        row = [name, warned, "yes" if right else "NO", f"{saving:.1%}" if saving else ""]
        if arguments.repeats and ALL_WORKLOADS[name].kind not in (None, "launch_bound"):
            runs = [(measure(name, False), measure(name, True)) for _ in range(arguments.repeats)]
            slow, fixed = (statistics.median(times) for times in zip(*runs, strict=True))
            errors.append(100 * abs(saving - (1 - fixed / slow)))
            row += [f"{1 - fixed / slow:.1%}", f"{slow:.2f} → {fixed:.2f}"]
        rows.append("| " + " | ".join(row + [""] * (6 - len(row))) + " |")
        print(rows[-1], f"({time.monotonic() - began:.0f} s)", flush=True)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Job | Warning | Right kind and lines | Predicted | Measured | Step, ms |\n" + "|---" * 6 + "|",
        *rows,
        sep="\n",
    )
    if errors:
        print(
            f"\nError over {len(errors)} jobs: median {statistics.median(errors):.1f} points, worst {max(errors):.1f}"
        )


if __name__ == "__main__":
    main()
