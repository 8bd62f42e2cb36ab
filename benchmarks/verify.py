"""How often `stallwatch verify` takes an edit that costs nothing for a change of speed, and how long it takes.

python benchmarks/verify.py idle-edit [--rounds N]     run it on a busy machine
python benchmarks/verify.py duration [--rounds N]      for a script that starts in ten seconds
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import time
began = time.monotonic()
import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rows = torch.utils.data.TensorDataset(torch.randn(4096, 256), torch.randint(10, (4096,)))
time.sleep(max({start_s} - (time.monotonic() - began), 0))
for epoch in range(1000):
    for features, labels in torch.utils.data.DataLoader(rows, batch_size=128, shuffle=True):
        optimizer.zero_grad()
        outputs = model(features)
        loss = {loss}
        loss.backward()
        optimizer.step()
"""
WHOLE = "torch.nn.functional.cross_entropy(outputs, labels)"
BY_ROWS = "torch.stack([torch.nn.functional.cross_entropy(*row) for row in zip(outputs, labels)]).mean()"
CASES = {"idle-edit": (0, WHOLE, f"{WHOLE}; unused = epoch"), "duration": (10, BY_ROWS, WHOLE)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    start_s, before, after = CASES[arguments.case]
    with tempfile.TemporaryDirectory() as folder:
        for name, loss in (("train.py", before), ("changed", after)):
            Path(folder, name).write_text(SCRIPT.format(start_s=start_s, loss=loss))
        patch = subprocess.run(
            ["diff", "-u", "-L", "train.py", "-L", "train.py", "train.py", "changed"], cwd=folder, capture_output=True
        )
        Path(folder, "a.patch").write_bytes(patch.stdout)
        speeds = [verify_once(folder) for _ in range(arguments.rounds)]
    print({speed: speeds.count(speed) for speed in set(speeds)})


def verify_once(folder):
    command = [sys.executable, "-m", "lit_stallwatch", "verify", "--json", "--patch", "a.patch", "train.py"]
    began = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    found, starts = json.loads(done.stdout), len(done.stderr.splitlines()) - 1
    times = [[round(ms, 2) for ms in found[form]["runs_ms"]] for form in ("before", "after") if found[form]]
    took = f"{time.monotonic() - began:.0f} s, {starts} starts, load {os.getloadavg()[0]:.1f}"
    print(found["speed"], f"same={found['same']}", took, *times or [found["why"]], flush=True)
    return found["speed"]


if __name__ == "__main__":
    main()
