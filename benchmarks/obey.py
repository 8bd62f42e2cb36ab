"""Does doing what the log says gain what it promised? Needs a GPU.

    python benchmarks/obey.py [NAME...] [--repeats N] [--minutes M] [--keep FOLDER]

A repeat watches a job of library_jobs.py, makes the changes that its warnings give in a copy of that file, and times
the copy and the original with no callback. Where there is no warning, it takes those of the notes. The jobs take turns.
"""

import argparse
import gc
import json
import logging
import math
import runpy
import sys
import tempfile
import time
import warnings
from pathlib import Path

import library_jobs
import lightning.pytorch as pl
import numpy as np
import torch
from accuracy import BatchStopwatch, middle, repeats_of, spread
from workloads import STEPS

from lit_stallwatch import StallWatch

SOURCE = Path(library_jobs.__file__)


def fit(job, callback):
    gc.collect()  # the last job's memory
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    trainer = pl.Trainer(callbacks=[callback], devices=1, max_epochs=1, limit_train_batches=STEPS, **quiet)
    trainer.strategy.teardown = lambda: None  # the weights stay on the GPU
    trainer.fit(job)
    return callback


def promise(report):
    """The findings to act on, and the saving that is given for them."""
    priced = [
        each for each in report["findings"] if each["saving"] and each["basis"] != "bound" and each["kind"] != "setting"
    ]
    warned = [each for each in priced if each["severity"] == "warning"]
    return warned or priced, warned[0]["saving"] if len(warned) == 1 else report["saving_if_all_fixed"] or 0


def edited(findings):
    lines = SOURCE.read_text().splitlines(keepends=True)
    sites = {site["line"]: site for each in findings for site in each["sites"] if site["replacement"]}
    for number in sorted(sites, reverse=True):
        rest = "".join(lines[number - 1 :]).replace(sites[number]["text"], sites[number]["replacement"], 1)
        lines[number - 1 :] = [rest]
    text = "".join(lines)
    # A loader's finding has no line to edit. It names the setting in words.
    if any("Set pin_memory=True" in f"{each['message']} {each['fix']}" for each in findings):
        text = text.replace("num_workers=WORKERS)", "num_workers=WORKERS, pin_memory=True)")
    return text


def repeat(name, made, folder):
    job = library_jobs.JOBS[name]
    report = fit(job(made), StallWatch(dirpath=folder)).report().to_dict()
    findings, promised = promise(report)
    run = {"warnings": [each["kind"] for each in report["findings"] if each["severity"] == "warning"]}
    if job is library_jobs.Photos:
        return run
    (copy := folder / SOURCE.name).write_text(edited(findings))
    fixed = runpy.run_path(str(copy))["JOBS"][name]
    times = {form: fit(kind(made), BatchStopwatch()).step_ms for form, kind in (("fixed", fixed), ("slow", job))}
    return {**run, "promised": promised, **times}


def print_table(names, root):
    print("| Job | Warnings | Promised, % | Measured, % | Step, ms |\n|---|---|---|---|---|")
    errors = []
    for name in names:
        runs = repeats_of(name, root)
        kinds = ", ".join(dict.fromkeys(kind for run in runs for kind in run["warnings"])) or "none"
        cells = ["", "", ""]
        if runs and "promised" in runs[0]:
            promised, saved = [run["promised"] for run in runs], [1 - run["fixed"] / run["slow"] for run in runs]
            slow, fixed = (middle([run[form] for run in runs]) for form in ("slow", "fixed"))
            cells = [spread(promised), spread(saved), f"{slow:.1f} → {fixed:.1f}"]
            errors.append(100 * abs(middle(promised) - middle(saved)))
        print(f"| `{name}` | {kinds} | {' | '.join(cells)} |")
    if errors:
        print(f"\nError over {len(errors)} jobs: median {np.median(errors):.2f} points, worst {max(errors):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(library_jobs.JOBS))
    parser.add_argument("--repeats", type=int, default=5, help="of a job")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no repeat after this long")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those that it already has are counted")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    root, deadline = arguments.keep or Path(tempfile.mkdtemp()), time.monotonic() + 60 * arguments.minutes
    made = {}
    for turn in range(arguments.repeats):
        for name in arguments.names:
            runs = repeats_of(name, root)
            if len(runs) <= turn and not (runs and name == "photos") and time.monotonic() < deadline:
                if name not in made:
                    job = library_jobs.JOBS[name]()
                    made[name] = job.net, job.batch
                    gc.freeze()  # so that collecting is quick
                run = repeat(name, made[name], root / f"{name}_{len(runs)}")
                (root / f"{name}.json").write_text(json.dumps([*runs, run]))
                print(name, run, file=sys.stderr, flush=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_table(arguments.names, root)


if __name__ == "__main__":
    main()
