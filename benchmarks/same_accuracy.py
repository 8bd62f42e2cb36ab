"""Trains a small model to its end for several seeds, as it is written and with the patch that `tune` gives.

    python benchmarks/same_accuracy.py [KEEP]

KEEP is a folder as for `tune.py`, whose patch is used if it has one.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

from tune import Script, run_alone

SEEDS = range(5)

keep = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()).resolve()
script = Script([Path(__file__).with_name("scripts") / "patterns_plain.py"], keep, run_alone)
print("Kept:", "; ".join(trial["title"] for trial in script.kept("tune", script.tune)["trials"] if trial["kept"]))
with ThreadPoolExecutor(len(SEEDS)) as pool:
    runs = {
        form: [pool.submit(script.start, script.job["command"], script.copy(form), form, SEED=seed) for seed in SEEDS]
        for form in ("written", "patched")
    }
for form, its in runs.items():
    found = [float(run.result()[0].stdout.split()[-1]) for run in its]
    print(f"{form}: {fmean(found):.2%} ± {stdev(found):.2%}, from {found}")
