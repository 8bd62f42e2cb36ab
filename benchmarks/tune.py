"""What `stallwatch tune` reports, against what its patch gains when it is applied and timed with no StallWatch.

    python benchmarks/tune.py ["SCRIPT [ARG...]"...] [--seconds N] [--turns N] [--keep FOLDER]

A script is tuned in a copy of its folder, and then once more with the patch. By default the scripts are those in
`scripts/`, which need torchvision, timm and transformers. With no GPU they shrink.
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
from pathlib import Path
from statistics import fmean, geometric_mean

START_UP_STEPS = 10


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


def step_ms(folder, script, steps, seconds):
    options = ["--time-steps", str(steps), "--seconds", str(seconds)]
    command = [sys.executable, str(Path(__file__).resolve()), *options, shlex.join(script)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, start_new_session=True, check=False)
    if result.returncode != -signal.SIGKILL:
        sys.exit(f"{script} ended before {steps} steps had been timed:\n{result.stderr}")
    return float(result.stdout.splitlines()[-1])


def tune(folder, script, kept):
    command = [sys.executable, "-m", "lit_stallwatch", "tune", "--json", "--patch", kept.with_suffix(".patch"), *script]
    kept.write_bytes(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    return json.loads(kept.read_bytes())


def measure(command, seconds, turns, keep):
    """Prints the script's row, and returns its speed-up."""
    path = Path(command[0]).resolve()
    script, name = [path.name, *command[1:]], path.parent.name if path.stem == "main" else path.stem
    with tempfile.TemporaryDirectory() as scratch:
        original, patched = (shutil.copytree(path.parent, Path(scratch, form)) for form in ("original", "patched"))
        began = time.monotonic()
        tuning = tune(patched, script, keep / f"{name}.json")
        minutes, timed, again = (time.monotonic() - began) / 60, 1.0, ""
        if tuning["patch"]:
            subprocess.run(["git", "apply", tuning["patch"]], cwd=patched, check=True)
            forms, steps = (original, patched), tuning["steps"]
            times = [[step_ms(folder, script, steps, seconds) for folder in forms] for _ in range(turns)]
            timed = fmean(before for before, _ in times) / fmean(after for _, after in times)
            saving_again = tune(patched, script, keep / f"{name}_again.json")["saving"]
            again = f"{1 / (1 - saving_again):.2f}x"
    kept = "; ".join(trial["title"] for trial in tuning["trials"] if trial["kept"]) or "nothing"
    speed_ups = f"{1 / (1 - tuning['saving']):.2f}x | {timed:.2f}x" if tuning["patch"] else " | "
    print(f"| `{name}` | {kept} | {tuning['before_ms']:.1f} | {speed_ups} | {minutes:.1f} | {again} |", flush=True)
    return timed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    own_scripts = [[path] for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))]
    parser.add_argument("scripts", nargs="*", type=shlex.split, default=own_scripts)
    parser.add_argument("--keep", type=Path, help="a folder for each result and patch")
    parser.add_argument("--seconds", type=float, default=4, help="to time at least, and as many steps as a trial had")
    parser.add_argument("--turns", type=int, default=3, help="runs of each form")
    parser.add_argument("--time-steps", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time_steps:
        print_step_time(arguments.scripts[0], arguments.time_steps, arguments.seconds)
    else:
        print("| Script | Kept | Step, ms | Reported | Timed apart | Minutes | A second tune |\n" + "|---" * 7 + "|")
        (keep := (arguments.keep or Path(tempfile.mkdtemp())).resolve()).mkdir(exist_ok=True)
        found = [measure(command, arguments.seconds, arguments.turns, keep) for command in arguments.scripts]
        print(f"\nGeometric mean: {geometric_mean(found):.2f}x")
