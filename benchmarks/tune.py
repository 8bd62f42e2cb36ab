"""What `stallwatch tune` reports, against what its result gains when it is timed with no StallWatch, and the baseline.

    python benchmarks/tune.py ["SCRIPT [ARG...]" | JOB...] [--side-by-side] [--turns N] [--baseline] [--keep FOLDER]

A script is tuned in a copy of its folder. By default the scripts are those in `scripts/`, which need torchvision, timm
and transformers. With no GPU they shrink. What the kept folder already holds is not measured again.

A JOB is a folder for a public project. Its `prepare.sh DEST` puts the project there, with data. Its `job.json` has the
"command" after `python`, its "cwd" and "env", as "levers" the variables that `baseline.py` needs for it, and how many
batches it "accumulates".
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from side_by_side import SideBySide

BASELINE = Path(__file__).resolve().with_name("baseline.py")
TIMED_MS, USUAL_MS = 1500, 50
FEWEST_STEPS, STEPS_OF_A_SHORT_SCRIPT, MOST_SKIPPED = 8, 20, 80
SMALLEST_LINKED_BYTES = 1024


def run_alone(command, **options):
    began = time.monotonic()
    return subprocess.run(command, check=False, **options), time.monotonic() - began


def link_or_copy(source, target):
    """Small files are copied, as NLTK refuses data that has a second hard link."""
    (shutil.copy2 if Path(source).stat().st_size < SMALLEST_LINKED_BYTES else os.link)(source, target)


class Script:
    """A command, with a folder for its copies and results."""

    def __init__(self, command, keep, run, tune_options=()):
        path, self.run, self.tune_options = Path(command[0]).resolve(), run, tune_options
        self.name = path.parent.name if path.stem == "main" else path.stem
        self.job = {"command": [path.name, *command[1:]], "cwd": ".", "env": {}, "levers": {}}
        self.folder = keep / self.name
        self.folder.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            self.job = json.loads((path / "job.json").read_text())
        if (original := self.folder / "original").exists():
            return
        if path.is_dir():
            subprocess.run([path / "prepare.sh", original], check=True)
        else:
            shutil.copytree(path.parent, original)

    def kept(self, name, measure):
        if not (path := self.folder / f"{name}.json").exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def copy(self, name, of="original"):
        """Its larger files are links, which a patch replaces."""
        if not (copy := self.folder / name).exists():
            shutil.copytree(self.folder / of, copy, symlinks=True, copy_function=link_or_copy)
        return copy / self.job["cwd"]

    def start(self, command, cwd, log, **variables):
        environment = os.environ | self.job["env"] | {name: str(value) for name, value in variables.items()}
        if paths := [each["PYTHONPATH"] for each in (self.job["env"], os.environ) if each.get("PYTHONPATH")]:
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        with (self.folder / f"{log}.log").open("a") as file:
            return self.run([sys.executable, *command], cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=file)

    def tune(self):
        options = ["--json", "--patch", self.folder / "tune.patch", *self.tune_options]
        result, took_s = self.start(
            ["-m", "lit_stallwatch", "tune", *options, *self.job["command"]], self.copy("patched"), "tune"
        )
        tuning = {"saving": 0, "trials": [], "apply_with": None} if result.returncode else json.loads(result.stdout)
        if tuning["apply_with"]:
            outside_any_checkout = os.environ | {"GIT_CEILING_DIRECTORIES": str(self.folder)}
            subprocess.run(shlex.split(tuning["apply_with"]), cwd=self.copy("patched"), env=outside_any_checkout)
        return tuning | {"minutes": took_s / 60}

    def steps_ms(self, name, form, files, command, about_ms):
        """For each rung of that form of the baseline that gets to its end with finite weights.

        Each run has its own copy of `files`, so that it meets no other run's logs or checkpoints.
        """
        usual_steps = max(round(TIMED_MS / about_ms / self.job.get("accumulates", 1)), FEWEST_STEPS)
        variables = self.job["levers"] | {"FADED": "1" if form == "written" and files == "original" else ""}
        for steps in (usual_steps, STEPS_OF_A_SHORT_SCRIPT):
            timer = [BASELINE, form, str(min(steps, MOST_SKIPPED)), str(steps), *command]
            done = self.start(timer, self.copy(f"{name}-{steps}", of=files), form, **variables)[0]
            if done.returncode or done.stdout.count(b"RESULT ") == (3 if form == "ladder" else 1):
                break
        results = re.findall(rb"RESULT (\w+) ([\d.]+) ms finite=True", done.stdout)
        return {rung.decode(): float(ms) for rung, ms in results}

    def forms(self, tuning, turns, *, with_baseline):
        """What to time with no StallWatch, in turns: by name, the other arguments of `steps_ms`."""
        command, forms = self.job["command"], {}
        tuned = shlex.split(tuning["run_with"])[1:] if tuning.get("run_with") else command
        about_ms = tuning.get("before_ms") or USUAL_MS
        for turn in range(turns):
            forms[f"written{turn}"] = "written", "original", command, about_ms
            if tuning["saving"]:
                forms[f"patched{turn}"] = "written", "patched", tuned, tuning["after_ms"]
            for form in ("graphs", "ladder") if with_baseline and not turn else ():
                forms[form] = form, "original", command, about_ms / 2
        return forms


def measure(script, arguments, tuners, timers):
    """Prints the script's row, and returns the speed-ups of `tune` and of the baseline."""
    tuning = tuners.submit(script.kept, "tune", script.tune).result()
    forms = script.forms(tuning, arguments.turns, with_baseline=arguments.baseline)
    runs = {name: timers.submit(script.kept, name, partial(script.steps_ms, name, *forms[name])) for name in forms}
    found = {name: run.result() for name, run in runs.items()}
    written, patched = (
        [ms for name in found if form in name for ms in found[name].values()] for form in ("written", "patched")
    )
    speed_ups = [before / after for before, after in zip(written, patched, strict=False)]
    rungs = {"written": median(written or [1])} | found.get("graphs", {}) | found.get("ladder", {})
    best, reported = min(rungs, key=rungs.get), 1 / (1 - tuning["saving"])
    row = [
        f"`{script.name}`",
        "; ".join(trial["title"] for trial in tuning["trials"] if trial["kept"]) or "nothing",
        f"{tuning['before_ms']:.1f}" if tuning.get("before_ms") else "failed",
        f"{reported:.2f}x",
        f"{median(speed_ups):.2f}x ({min(speed_ups):.2f} to {max(speed_ups):.2f})" if speed_ups else "",
        f"{rungs['written'] / rungs[best]:.2f}x, {best}" if arguments.baseline else "",
        f"{tuning['minutes']:.1f}",
    ]
    print(f"| {' | '.join(row)} |", flush=True)
    return median(speed_ups or [reported]), rungs["written"] / rungs[best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    own_scripts = [[path] for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))]
    parser.add_argument("scripts", nargs="*", type=shlex.split, default=own_scripts)
    parser.add_argument("--keep", type=Path, help="a folder for each result and patch")
    parser.add_argument(
        "--side-by-side", action="store_true", help="start several at once, and let them train in turns"
    )
    sharing = parser.add_argument_group("side by side", "Whatever is paused keeps its memory on the GPU.")
    sharing.add_argument("--tuners", type=int, default=2, help="runs of `tune` at once (default: 2)")
    sharing.add_argument("--timers", type=int, default=2, help="timed forms at once (default: 2)")
    parser.add_argument("--turns", type=int, default=3, help="runs of each form")
    parser.add_argument("--baseline", action="store_true", help="time its forms too")
    parser.add_argument("--minutes", help="for `tune`, in place of its default")
    arguments = parser.parse_args()
    options = ["--minutes", arguments.minutes] if arguments.minutes else []
    run = SideBySide().run if arguments.side_by_side else run_alone
    keep = (arguments.keep or Path(tempfile.mkdtemp())).resolve()
    print("| Script | Kept | Step, ms | Reported | Timed apart | Baseline | Minutes |\n" + "|---" * 7 + "|")
    tuners = ThreadPoolExecutor(arguments.tuners if arguments.side_by_side else 1)
    timers = ThreadPoolExecutor(arguments.timers) if arguments.side_by_side else tuners
    with ThreadPoolExecutor(len(arguments.scripts)) as pool:
        scripts = list(pool.map(lambda command: Script(command, keep, run, options), arguments.scripts))
        found = list(pool.map(lambda script: measure(script, arguments, tuners, timers), scripts))
    ours, baselines = map(geometric_mean, zip(*found, strict=True))
    print(f"\nGeometric mean: {ours:.2f}x" + (f", and the baseline's {baselines:.2f}x" if arguments.baseline else ""))


if __name__ == "__main__":
    main()
