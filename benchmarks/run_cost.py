"""What `stallwatch run` adds to a script's start-up, and to each step of a tiny plain loop.

    python benchmarks/run_cost.py [--turns N]

The forms take turns, each in a new process, and the figures are medians. Start-up lasts until the first step ends.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SCRIPT = """
import contextlib, sys, time
import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader([(torch.randn(32, 64), torch.randint(10, (32,)))] * 4000, batch_size=None)
watch, ends = None, []
if "--watcher" in sys.argv:
    from lit_stallwatch import Watcher

    watch = Watcher(active=0)
with watch or contextlib.nullcontext():
    for features, labels in watch.steps(loader) if watch else loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        ends.append(time.time())
blocks = sorted(ends[at + 100] - ends[at] for at in range(1000, 3900, 100))
print(ends[0], blocks[len(blocks) // 4] / 100)  # a neighbour only ever slows a block
"""
FORMS = {
    "`python`": ["job.py"],
    "`python`, with a `Watcher`": ["job.py", "--watcher"],
    "`stallwatch run`": ["-m", "lit_stallwatch", "run", "--active", "0", "job.py"],
}


def once(arguments, folder):
    """Seconds of start-up, and of a step."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    began = time.time()
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, check=True)
    first_step, step_s = map(float, result.stdout.split())
    return first_step - began, step_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=12)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(SCRIPT)
        # The first turn only fills the caches.
        turns = [[once(form, folder) for form in FORMS.values()] for _ in range(1 + parser.parse_args().turns)][1:]
    print("| Form | Start-up, s | Added | Step, µs | Added |\n" + "|---" * 5 + "|")
    for at, name in enumerate(FORMS):
        start_s, step_s = (median(turn[at][which] for turn in turns) for which in (0, 1))
        more_start_s, more_step_s = (median(turn[at][which] - turn[0][which] for turn in turns) for which in (0, 1))
        print(f"| {name} | {start_s:.2f} | {more_start_s:.2f} | {step_s * 1e6:.0f} | {more_step_s * 1e6:.0f} |")
