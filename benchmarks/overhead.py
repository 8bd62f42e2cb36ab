"""What watching costs a tiny job, beside other tools, on a GPU if there is one.

    python benchmarks/overhead.py [--rounds N] [--steps N] [--window]

The tools take turns, and the median of the rounds is given. PyTorchProfiler and TraceML (`pip install traceml-ai`)
change their process for good, so each round of theirs gets a new one. `--window` times a window instead.
"""

import argparse
import importlib.util
import logging
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from workloads import build

SETTLE_STEPS = 100


class Perceptron(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.starts = []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def step_us(tool, steps):
    with tempfile.TemporaryDirectory() as folder:
        options = {"SimpleProfiler": {"profiler": "simple"}, "PyTorchProfiler": {"profiler": "pytorch"}}.get(tool, {})
        if tool == "StallWatch":
            from lit_stallwatch import StallWatch

            options = {"callbacks": [StallWatch(active=0)]}
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
        batches = [(torch.randn(32, 64), torch.randint(10, (32,)))] * (SETTLE_STEPS + steps + 1)
        trainer = pl.Trainer(max_epochs=1, devices=1, logger=TensorBoardLogger(folder), **quiet, **options)
        trainer.fit(model := Perceptron(), torch.utils.data.DataLoader(batches, batch_size=None))
    return (model.starts[-1] - model.starts[SETTLE_STEPS]) / steps * 1e6


def in_new_process(tool, steps):
    launcher = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", __file__, "--args"]
    command = [sys.executable, *(launcher if tool == "TraceML" else [__file__]), "--one", tool, "--steps", str(steps)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if not (found := re.search(r"step_us=([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(f"{tool} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    return float(found[1])


def compare_tools(rounds, steps, outside_rounds):
    times = {tool: [] for tool in ("bare", "StallWatch", "SimpleProfiler")}
    for turn in range(rounds):
        for tool in list(times)[:: 1 if turn % 2 else -1]:
            times[tool].append(step_us(tool, steps))
    outside = ["TraceML"] * bool(importlib.util.find_spec("traceml_ai")) + ["PyTorchProfiler"]
    bare = statistics.median(times["bare"])
    print("| Tool | Step, µs | Added, µs | Added | Range of the rounds, µs |\n" + "|---" * 5 + "|")
    for tool in [*times, *outside * bool(outside_rounds)]:
        found = times.get(tool) or [in_new_process(tool, 6 * steps) for _ in range(outside_rounds)]
        us = statistics.median(found)
        # A machine's speed drifts, so a round is set against the bare round beside it.
        added = statistics.median(np.subtract(found, times["bare"])) if tool in times else us - bare
        print(
            f"| {tool} | {us:.0f} | {added:.0f} | {added / bare:.1%} | {min(found):.0f} to {max(found):.0f} |",
            flush=True,
        )


class Starts(pl.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_start(self, *_):
        self.times.append(time.perf_counter())


def time_windows(rounds):
    from lit_stallwatch import StallWatch

    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [starts := Starts(), StallWatch(wait=150, dirpath=folder)]
            build("launch_bound", small=not torch.cuda.is_available(), callbacks=callbacks, max_steps=300).run()
        step_ms = np.diff(starts.times) * 1e3
        before, after, window = np.median(step_ms[20:148]), np.median(step_ms[162:]), step_ms[148:162]
        paused = window.sum() - len(window) * before
        print(f"before {before:.2f} ms, after {after:.2f} ms ({after / before:.3f}x); the window cost {paused:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--outside-rounds", type=int, default=1, help="for the tools that need a new process")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--window", action="store_true")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if arguments.one:
        print(f"step_us={step_us(arguments.one, arguments.steps)}")
    elif arguments.window:
        time_windows(arguments.rounds)
    else:
        compare_tools(arguments.rounds, arguments.steps, arguments.outside_rounds)
