"""What a default window costs a launch-bound job, and how fast its steps are afterwards.

python benchmarks/window_cost.py [--rounds N]
"""

import argparse
import logging
import tempfile
import time
import warnings

import lightning.pytorch as pl
import numpy as np
import torch
from workloads import build

from lit_stallwatch import StallWatch


class Starts(pl.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_start(self, *_):
        self.times.append(time.perf_counter())


def time_window():
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [starts := Starts(), StallWatch(wait=150, dirpath=folder)]
        build("launch_bound", small=not torch.cuda.is_available(), callbacks=callbacks, max_steps=300).run()
    step_ms = np.diff(starts.times) * 1e3
    before, after, window = np.median(step_ms[20:148]), np.median(step_ms[162:]), step_ms[148:162]
    paused = window.sum() - len(window) * before
    print(f"before {before:.2f} ms, after {after:.2f} ms ({after / before:.3f}x); the window cost {paused:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for _ in range(rounds):
        time_window()
