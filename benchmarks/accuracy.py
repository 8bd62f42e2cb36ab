"""Predicted savings against measured ones. Needs a GPU.

    python benchmarks/accuracy.py [NAME...] [--plain] [--repeats N] [--keep FOLDER]

A repeat runs a job under StallWatch for the prediction, and then its slow and its fixed form with no callback.
The measured saving is from the median steps of the repeats, and a job's error is that of its median prediction.
"""

import argparse
import inspect
import json
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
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
    fixed = [finding["saving"] or 0 for finding in report["findings"] if finding["kind"] in kinds]
    right = (any(finding["kind"] in kinds for finding in warned) if kind else not warned) and planted_lines(
        name
    ) <= named
    return ", ".join(finding["kind"] for finding in warned) or "none", right, sum(fixed)


def run_job(name, repeats, root, *, plain, measured):
    """Each repeat's judgement as a Lightning job and as a plain loop, and its slow and its fixed step."""
    watched, as_plain, steps = [], [], []
    for repeat in range(repeats):
        watched.append(judge(name, watch_lightning(name, root / f"{name}_{repeat}")))
        if plain:
            as_plain.append(judge(name, watch_plain(name, root / f"{name}_plain_{repeat}")))
        if measured:
            steps.append((measure(name, False), measure(name, True)))
    (root / f"{name}.json").write_text(json.dumps({"lightning": watched, "plain": as_plain, "steps": steps}))
    return watched, as_plain, steps


def cells(judged):
    warned, right, savings = zip(*judged, strict=True)
    predicted = ", ".join(f"{saving:.1%}" for saving in savings) if any(savings) else ""
    return [" / ".join(dict.fromkeys(warned)), f"{sum(right)} of {len(right)}", predicted]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ALL_WORKLOADS))
    parser.add_argument("--plain", action="store_true", help="watch each job as a plain loop too")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="where to leave the runs' folders")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    root, errors = arguments.keep or Path(tempfile.mkdtemp()), []
    heads = ["Job", "Warnings", "Right kind and lines", "Predicted", "Measured", "Step, ms"]
    heads += ["Plain: warnings", "Right kind and lines", "Predicted"] * arguments.plain
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|"
    )
    for name in arguments.names:
        has_fix = ALL_WORKLOADS[name].kind not in (None, "launch_bound")
        repeats = arguments.repeats if has_fix else 1
        watched, as_plain, steps = run_job(name, repeats, root, plain=arguments.plain, measured=has_fix)
        measured = ["", ""]
        if steps:
            slow, fixed = np.median(steps, axis=0)
            errors.append([100 * (saving - (1 - fixed / slow)) for _, _, saving in watched])
            measured = [f"{1 - fixed / slow:.1%}", f"{slow:.1f} → {fixed:.1f}"]
        print("|", " | ".join([name, *cells(watched), *measured, *(as_plain and cells(as_plain))]), "|", flush=True)
    for what, found in (("jobs", np.median(errors, axis=1)), ("single runs", np.ravel(errors))) if errors else ():
        print(
            f"\nError over {len(found)} {what}: median {np.median(abs(found)):.1f} points, worst {max(abs(found)):.1f}"
        )


if __name__ == "__main__":
    main()
