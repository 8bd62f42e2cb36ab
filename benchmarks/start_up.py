"""What `stallwatch run` adds to the time until a script's first step has ended.

    python benchmarks/start_up.py [--turns N]

The forms take turns, each in a fresh process. What is added is the median, over the turns, of a form's difference from
`python`.
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import lit_stallwatch

SCRIPT = """
import os, time
import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader([(torch.randn(32, 64), torch.randint(10, (32,)))] * 100, batch_size=None)

def end():
    print(time.time(), flush=True)
    os._exit(0)
"""
PLAIN_LOOP = """
for features, labels in loader:
    torch.nn.functional.cross_entropy(model(features), labels).backward()
    optimizer.step()
    end()
"""
LIGHTNING = """
import lightning.pytorch as pl

class Job(pl.LightningModule):
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        end()

    def configure_optimizers(self):
        return optimizer

pl.Trainer(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False).fit(Job(), loader)
"""
LOOPS = {"A plain loop": PLAIN_LOOP, "Lightning": LIGHTNING}
FORMS = (["job.py"], ["-m", "lit_stallwatch", "run", "job.py"])


def start_up_s(arguments, folder):
    began = time.time()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1]) - began


def measure(loop, count):
    """For each turn, the start-up of each form. A first turn only fills the caches."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(SCRIPT + loop)
        return [[start_up_s(form, folder) for form in FORMS] for _ in range(1 + count)][1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=12)
    count = parser.parse_args().turns
    # As pip does. With PYTHONDONTWRITEBYTECODE set, a checkout would be compiled at every start.
    compileall.compile_dir(Path(lit_stallwatch.__file__).parent, quiet=1)
    print("| Script | `python`, s | Added by `run`, s |\n" + "|---" * 3 + "|")
    for title, loop in LOOPS.items():
        turns = measure(loop, count)
        bare_s, added_s = median(bare for bare, _ in turns), median(watched - bare for bare, watched in turns)
        print(f"| {title} | {bare_s:.2f} | {added_s:.2f} |", flush=True)
