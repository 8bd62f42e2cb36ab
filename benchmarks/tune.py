"""What `stallwatch tune` reports, against what its patch gains when it is applied and timed with no StallWatch.

    python benchmarks/tune.py ["SCRIPT [ARG...]"...] [--side-by-side] [--seconds N] [--turns N] [--keep FOLDER]

A script is tuned in a copy of its folder, and then once more with the patch. By default the scripts are those in
`scripts/`, which need torchvision, timm and transformers. With no GPU they shrink. What the kept folder already holds
is not measured again.
"""

import argparse
import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median, stdev

from side_by_side import SideBySide

START_UP_STEPS = 10
# Choices. A host can slow down for one run by a third, so turns are added until they agree, and their median counts.
PRECISE, MOST_TURNS = 0.02, 7


def print_step_time(script, steps, seconds):
    """Runs in the script's own process, and ends it after that many optimizer steps and that many seconds."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    timed_steps, began_s = -START_UP_STEPS, 0.0

    def drained_time():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def note_step(*_):
        nonlocal timed_steps, began_s
        timed_steps += 1
        if timed_steps == 0:
            began_s = drained_time()
        elif timed_steps >= steps and time.perf_counter() - began_s >= seconds:
            print(f"\n{(drained_time() - began_s) / timed_steps * 1e3}", flush=True)
            os.killpg(0, signal.SIGKILL)  # with its workers

    register_optimizer_step_post_hook(note_step)
    sys.argv, sys.path[0] = script, str(Path.cwd())
    runpy.run_path(script[0], run_name="__main__")


def run_alone(command, **options):
    began = time.monotonic()
    return subprocess.run(command, check=False, **options), time.monotonic() - began


class Script:
    """A command, with a folder for its copies and results."""

    def __init__(self, command, keep, run):
        self.path = Path(command[0]).resolve()
        self.name = self.path.parent.name if self.path.stem == "main" else self.path.stem
        self.command, self.folder, self.run = [self.path.name, *command[1:]], keep / self.name, run
        self.folder.mkdir(parents=True, exist_ok=True)

    def copy(self, name, *, patched):
        copy = shutil.copytree(self.path.parent, self.folder / name, dirs_exist_ok=True)
        if patched:
            outside_any_checkout = os.environ | {"GIT_CEILING_DIRECTORIES": str(self.folder)}
            subprocess.run(["git", "apply", "../first.patch"], cwd=copy, env=outside_any_checkout, check=True)
        return copy

    def tune(self, name, *, patched):
        if not (kept := self.folder / f"{name}.json").exists():
            options = ["--json", "--patch", kept.with_suffix(".patch")]
            command = [sys.executable, "-m", "lit_stallwatch", "tune", *options, *self.command]
            with kept.with_suffix(".log").open("w") as log:
                result, took_s = self.run(
                    command, cwd=self.copy(name, patched=patched), stdout=subprocess.PIPE, stderr=log
                )
            result.check_returncode()
            kept.write_text(json.dumps(json.loads(result.stdout) | {"minutes": took_s / 60}))
        return json.loads(kept.read_text())

    def step_ms(self, copy, steps, seconds):
        options = ["--time-steps", str(steps), "--seconds", str(seconds)]
        command = [sys.executable, str(Path(__file__).resolve()), *options, shlex.join(self.command)]
        result, _ = self.run(command, cwd=copy, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
        if result.returncode != -signal.SIGKILL:
            sys.exit(f"{self.name} ended before {steps} steps had been timed:\n{result.stderr.decode()}")
        return float(result.stdout.splitlines()[-1])

    def time_apart(self, steps, arguments):
        """The speed-up in each turn. The step of the original and of the patched script are kept.

        Side by side, a turn's two forms start at once. They then train closer in time to each other and to `tune`.
        """
        kept = self.folder / "apart.json"
        pairs = json.loads(kept.read_text()) if kept.exists() else []
        copies = self.copy("original", patched=False), self.copy("patched", patched=True)
        while len(pairs) < arguments.turns or (len(pairs) < MOST_TURNS and not is_precise(ratios(pairs))):
            with ThreadPoolExecutor(len(copies) if arguments.side_by_side else 1) as pool:
                pairs.append(list(pool.map(lambda copy: self.step_ms(copy, steps, arguments.seconds), copies)))
            kept.write_text(json.dumps(pairs))
        return ratios(pairs)


def ratios(pairs):
    return [before / after for before, after in pairs]


def is_precise(values):
    """Whether their standard error is a small share of them."""
    return len(values) > 1 and stdev(values) / len(values) ** 0.5 < PRECISE * median(values)


def measure(script, arguments):
    """Prints the script's row, and returns its speed-up."""
    tuning, timed, speed_ups, second = script.tune("first", patched=False), 1.0, ["", ""], ""
    if tuning["patch"]:
        with ThreadPoolExecutor(2 if arguments.side_by_side else 1) as pool:
            apart = pool.submit(script.time_apart, tuning["steps"], arguments)
            again = pool.submit(script.tune, "second", patched=True)
        timed = median(each := apart.result())
        speed_ups = [speed_up(tuning), f"{timed:.2f}x ({min(each):.2f} to {max(each):.2f})"]
        second = speed_up(again.result())
    kept = "; ".join(trial["title"] for trial in tuning["trials"] if trial["kept"]) or "nothing"
    row = [f"`{script.name}`", kept, f"{tuning['before_ms']:.1f}", *speed_ups, f"{tuning['minutes']:.1f}", second]
    print(f"| {' | '.join(row)} |", flush=True)
    return timed


def speed_up(tuning):
    return f"{1 / (1 - tuning['saving']):.2f}x"


def print_table(arguments):
    print("| Script | Kept | Step, ms | Reported | Timed apart | Minutes | A second tune |\n" + "|---" * 7 + "|")
    run = SideBySide().run if arguments.side_by_side else run_alone
    keep = (arguments.keep or Path(tempfile.mkdtemp())).resolve()
    scripts = [Script(command, keep, run) for command in arguments.scripts]
    with ThreadPoolExecutor(len(scripts) if arguments.side_by_side else 1) as pool:
        found = list(pool.map(lambda script: measure(script, arguments), scripts))
    print(f"\nGeometric mean: {geometric_mean(found):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    own_scripts = [[path] for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))]
    parser.add_argument("scripts", nargs="*", type=shlex.split, default=own_scripts)
    parser.add_argument("--keep", type=Path, help="a folder for each result and patch")
    parser.add_argument("--side-by-side", action="store_true", help="start all at once, and let them train in turns")
    parser.add_argument("--seconds", type=float, default=3, help="to time at least, and as many steps as a trial had")
    parser.add_argument("--turns", type=int, default=5, help="the fewest runs of each form")
    parser.add_argument("--time-steps", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time_steps:
        print_step_time(arguments.scripts[0], arguments.time_steps, arguments.seconds)
    else:
        print_table(arguments)


if __name__ == "__main__":
    main()
