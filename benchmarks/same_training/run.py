"""Runs `stallwatch verify` on harmless and on wrong speed-ups, and counts its answers.

    python benchmarks/same_training/run.py --device cuda --jobs 8 [--edits later_edits] [--untimed] [WORD ...]

Each WORD picks the edits that have it in their name or their script's. `--untimed` asks only whether the training is
the same, and runs each original once for all its edits. `--keep` saves those runs, as in tests/data/behaviours.
"""

import argparse
import difflib
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import msgspec

from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.reference import Reference
from lit_stallwatch._judge.runner import OutOfTime, Runner
from lit_stallwatch._judge.trials import Trials
from lit_stallwatch._source.variant import Variant

HERE = Path(__file__).resolve().parent


def source_of(script):
    return next(
        path for folder in (HERE, HERE.parent) if (path := folder / "scripts" / f"{script}.py").exists()
    ).read_text()


def edited(script, *changes):
    text = source_of(script)
    for old, new in changes:
        assert old in text, old
        text = text.replace(old, new)
    return text


def by_verify(minutes, cases):
    for _, _, edit in cases:
        lines = (text.splitlines(keepends=True) for text in (source_of(edit[0]), edited(*edit)))
        Path("edit.patch").write_text("".join(difflib.unified_diff(*lines, "a/train.py", "b/train.py")))
        options = ["--json", "--patch", "edit.patch", "--minutes", str(minutes)]
        result = subprocess.run(
            [sys.executable, "-m", "lit_stallwatch", "verify", *options, "train.py"], capture_output=True, text=True
        )
        found = json.loads(result.stdout or "{}")
        yield found.get("same"), found.get("why", result.stderr[-300:]), found.get("checked", [])


class KeepingRunner(Runner):
    runs: list

    def run(self, form, **plan):
        run = super().run(form, **plan)
        self.runs.append((bool(form.edited), plan.get("check"), run.record.behaviour))
        return run


def untimed(minutes, keep, cases):
    runner = KeepingRunner(Trials(["train.py"]), 60 * minutes * len(cases))
    reference, runner.runs = Reference(runner, Variant()), []
    try:
        for _, name, edit in cases:
            runner.runs = [(is_edited, *rest) for is_edited, *rest in runner.runs if not is_edited]
            form = Variant(edited={str(Path("train.py").resolve()): edited(*edit)})
            try:
                found = reference.compare(form, exact=False, may_be_slow=True)
            except (TrialFailed, OutOfTime) as failure:
                found = None, f"it {failure}", []
            if keep:
                path = keep / f"{edit[0]} {name}.msgpack.xz".replace(" ", "_")
                path.write_bytes(lzma.compress(msgspec.msgpack.encode(runner.runs), preset=0))
            yield found
    finally:
        runner.trials.discard()


def judge(way, script, cases):
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(source_of(script))
        began = time.monotonic()
        for (kind, name, _), (same, why, _) in zip(cases, way(cases), strict=True):
            answers.append((kind, answer := {True: "same", False: "different", None: "unknown"}[same]))
            print(f"{kind:8} {answer:9} {time.monotonic() - began:4.0f} s  {script}, {name}: {why}", flush=True)
            began = time.monotonic()
        os.chdir(HERE)
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--edits", choices=[path.stem for path in HERE.glob("*edits.py")], default="edits")
    parser.add_argument("--minutes", type=float, default=10, help="for each edit")
    parser.add_argument("--untimed", action="store_true")
    parser.add_argument("--keep", type=lambda text: Path(text).resolve(), metavar="FOLDER")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif subprocess.run([sys.executable, "-c", "import torch; torch.cuda.init()"]).returncode:
        parser.error("there is no GPU")

    edits, groups = import_module(options.edits), defaultdict(list)
    for kind, named in (("harmless", edits.HARMLESS), ("wrong", edits.WRONG)):
        for name, edit in named.items():
            if not options.words or any(word in f"{edit[0]} {name}" for word in options.words):
                groups[edit[0]].append((kind, name, edit))
    shares = max(options.jobs // len(groups), 1) if options.untimed else max(map(len, groups.values()))
    parts = [(script, cases[at::shares]) for script, cases in groups.items() for at in range(min(shares, len(cases)))]
    way = partial(untimed, options.minutes, options.keep) if options.untimed else partial(by_verify, options.minutes)
    with ProcessPoolExecutor(options.jobs) as pool:
        futures = [pool.submit(judge, way, *part) for part in parts]
        counts = Counter(answer for future in futures for answer in future.result())
    for (kind, answer), count in sorted(counts.items()):
        print(f"{kind}, called {answer}: {count}")


if __name__ == "__main__":
    main()
