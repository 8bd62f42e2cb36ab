"""What `stallwatch tune` reports, against what its result gains when it is timed with no StallWatch, and the baseline.

    python benchmarks/tune.py ["SCRIPT [ARG...]" | JOB...] [--side-by-side] [--turns N] [--baseline] [--keep FOLDER]

A script is tuned in a copy of its folder. By default the scripts are those in `scripts/`, which need torchvision, timm
and transformers. With no GPU they shrink. What the kept folder already holds is not measured again.

A JOB is a folder for a public project. Its `prepare.sh DEST` puts the project there, with data. Its `job.json` has the
"command" after `python`, its "cwd" and "env", and as "levers" the variables that `baseline.py` needs for it.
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
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from side_by_side import SideBySide

BASELINE = Path(__file__).resolve().with_name("baseline.py")
TIMED_MS, FEWEST_STEPS, MOST_SKIPPED = 1500, 8, 80


def run_alone(command, **options):
    began = time.monotonic()
    return subprocess.run(command, check=False, **options), time.monotonic() - began


class Script:
    """A command, with a folder for its copies and results."""

    def __init__(self, command, keep, run, tune_options=()):
        path, self.run, self.tune_options = Path(command[0]).resolve(), run, tune_options
        self.name = path.parent.name if path.stem == "main" else path.stem
        self.job = {"command": [path.name, *command[1:]], "cwd": ".", "env": {}, "levers": {}}
        self.folder, self.copying = keep / self.name, threading.Lock()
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

    def copy(self, name):
        """Its files are links, which a patch replaces."""
        with self.copying:
            if not (copy := self.folder / name).exists():
                subprocess.run(["cp", "-al", self.folder / "original", copy], check=True)
        return copy / self.job["cwd"]

    def start(self, command, cwd, log, **variables):
        settings = [f"{name}={value}" for name, value in (self.job["env"] | variables).items()]
        with (self.folder / f"{log}.log").open("a") as file:
            return self.run(["env", *settings, sys.executable, *command], cwd=cwd, stdout=subprocess.PIPE, stderr=file)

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

    def steps_ms(self, form, cwd, command, about_ms):
        """For each rung of that form of the baseline that gets to its end with finite weights."""
        steps = max(round(TIMED_MS / about_ms), FEWEST_STEPS)
        timer = [BASELINE, form, str(min(steps, MOST_SKIPPED)), str(steps), *command]
        is_original = form == "written" and cwd == self.copy("written")
        output = self.start(timer, cwd, form, FADED="1" if is_original else "", **self.job["levers"])[0].stdout.decode(
            errors="replace"
        )
        return {rung: float(ms) for rung, ms in re.findall(r"RESULT (\w+) ([\d.]+) ms finite=True", output)}

    def baseline(self):
        """The step of the script as written, and of each of the baseline's forms."""
        command = self.job["command"]
        about_ms = self.steps_ms("written", self.copy("written"), command, TIMED_MS).get("written")
        if not about_ms:
            return {"written": 1}
        with ThreadPoolExecutor() as pool:
            speeds = {"written": about_ms, "graphs": about_ms / 2, "ladder": about_ms / 2}
            found = pool.map(lambda form: self.steps_ms(form, self.copy(form), command, speeds[form]), speeds)
        return {rung: ms for each in found for rung, ms in each.items()}

    def pairs(self, tuning, turns, threads):
        """The step of the original and of the result, in each turn."""
        command = self.job["command"]
        tuned = shlex.split(tuning["run_with"])[1:] if tuning["run_with"] else command
        forms = [("written", command, tuning["before_ms"]), ("patched", tuned, tuning["after_ms"])] * turns
        with ThreadPoolExecutor(threads) as pool:
            found = list(pool.map(lambda it: self.steps_ms("written", self.copy(it[0]), *it[1:])["written"], forms))
        return list(zip(found[::2], found[1::2], strict=True))


def measure(script, arguments):
    """Prints the script's row, and returns the speed-ups of `tune` and of the baseline."""
    with ThreadPoolExecutor(2 if arguments.side_by_side else 1) as pool:
        baseline = pool.submit(script.kept, "baseline", script.baseline) if arguments.baseline else None
        tuning, pairs = pool.submit(script.kept, "tune", script.tune).result(), []
        if tuning["saving"] and arguments.turns:
            threads = 2 * arguments.turns if arguments.side_by_side else 1
            pairs = script.kept("apart", lambda: script.pairs(tuning, arguments.turns, threads))
    speed_ups = [before / after for before, after in pairs] or [1 / (1 - tuning["saving"])]
    steps_ms = baseline.result() if baseline else {"written": 1}
    best = min(steps_ms, key=steps_ms.get)
    row = [
        f"`{script.name}`",
        "; ".join(trial["title"] for trial in tuning["trials"] if trial["kept"]) or "nothing",
        f"{tuning['before_ms']:.1f}" if tuning.get("before_ms") else "failed",
        f"{1 / (1 - tuning['saving']):.2f}x",
        f"{median(speed_ups):.2f}x ({min(speed_ups):.2f} to {max(speed_ups):.2f})" if pairs else "",
        f"{steps_ms['written'] / steps_ms[best]:.2f}x, {best}" if baseline else "",
        f"{tuning['minutes']:.1f}",
    ]
    print(f"| {' | '.join(row)} |", flush=True)
    return median(speed_ups), steps_ms["written"] / steps_ms[best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    own_scripts = [[path] for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))]
    parser.add_argument("scripts", nargs="*", type=shlex.split, default=own_scripts)
    parser.add_argument("--keep", type=Path, help="a folder for each result and patch")
    parser.add_argument("--side-by-side", action="store_true", help="start all at once, and let them train in turns")
    parser.add_argument("--turns", type=int, default=3, help="runs of each form")
    parser.add_argument("--baseline", action="store_true", help="time its forms too")
    parser.add_argument("--minutes", help="for `tune`, in place of its default")
    arguments = parser.parse_args()
    options = ["--minutes", arguments.minutes] if arguments.minutes else []
    run = SideBySide().run if arguments.side_by_side else run_alone
    keep = (arguments.keep or Path(tempfile.mkdtemp())).resolve()
    print("| Script | Kept | Step, ms | Reported | Timed apart | Baseline | Minutes |\n" + "|---" * 7 + "|")
    with ThreadPoolExecutor(len(arguments.scripts) if arguments.side_by_side else 1) as pool:
        found = list(
            pool.map(lambda command: measure(Script(command, keep, run, options), arguments), arguments.scripts)
        )
    ours, baselines = map(geometric_mean, zip(*found, strict=True))
    print(f"\nGeometric mean: {ours:.2f}x" + (f", and the baseline's {baselines:.2f}x" if arguments.baseline else ""))


if __name__ == "__main__":
    main()
