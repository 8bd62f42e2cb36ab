"""What watching costs a tiny job, beside other tools, on a GPU if there is one.

    python benchmarks/overhead.py [--steps N] [--window [--rounds N]]

A machine's speed drifts by more than is to be measured. So the fits all run at once, and take turns of 100 steps.
PyTorchProfiler and TraceML (`pip install traceml-ai`) change their process for good, so each gets a new one, in
which it runs alone. `--window` times a window instead.
"""

import argparse
import importlib.util
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from workloads import build

TURN_STEPS = 100


class Turns:
    """Lets one thread run at a time, each on the same core."""

    def __init__(self, players):
        self.queue, self.changed = deque(players), threading.Condition()

    def wait(self, player):
        with self.changed:
            self.changed.wait_for(lambda: self.queue[0] == player)
        if hasattr(os, "sched_setaffinity"):
            cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {max(cores)})
            os.sched_setaffinity(0, cores)

    def hand_over(self, again=True):
        with self.changed:
            player = self.queue.popleft()
            self.queue.extend([player] * again)
            self.changed.notify_all()


class Perceptron(pl.LightningModule):
    def __init__(self, between_turns):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.between_turns, self.turn_us, self.began = between_turns, [], time.perf_counter()

    def training_step(self, batch, batch_idx):
        if batch_idx % TURN_STEPS == 0:
            self.turn_us.append((time.perf_counter() - self.began) / TURN_STEPS * 1e6)
            self.between_turns()
            self.began = time.perf_counter()
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def step_us(tool, steps, between_turns=lambda: None):
    """The mean step of each turn, but for start-up and the first turn."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"SimpleProfiler": {"profiler": "simple"}, "PyTorchProfiler": {"profiler": "pytorch"}}.get(tool, {})
        if tool.startswith("StallWatch"):
            from lit_stallwatch import StallWatch

            options = {"callbacks": [StallWatch(active=0)]}
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
        batches = [(torch.randn(32, 64), torch.randint(10, (32,)))] * (TURN_STEPS + steps + 1)
        trainer = pl.Trainer(max_epochs=1, devices=1, logger=TensorBoardLogger(folder), **quiet, **options)
        trainer.fit(model := Perceptron(between_turns), torch.utils.data.DataLoader(batches, batch_size=None))
    return np.array(model.turn_us[2:])


def in_turns(tools, steps):
    turns = Turns(tools)

    def play(tool):
        turns.wait(tool)
        try:
            return step_us(tool, steps, lambda: (turns.hand_over(), turns.wait(tool)))
        finally:
            turns.hand_over(again=False)

    with ThreadPoolExecutor(len(tools)) as pool:
        return dict(zip(tools, pool.map(play, tools), strict=True))


def in_new_process(tool, steps):
    launcher = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", __file__, "--args"]
    command = [sys.executable, *(launcher if tool == "TraceML" else [__file__]), "--one", tool, "--steps", str(steps)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if not (found := re.search(r"step_us=([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(f"{tool} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    return float(found[1])


def compare_tools(steps):
    times = in_turns(["bare", "StallWatch", "bare again", "SimpleProfiler"], steps)
    bare = (times["bare"] + times["bare again"]) / 2

    def show(tool, added, error=""):
        print(f"| {tool} | {bare.mean() + added:.0f} | {added:.0f}{error} | {added / bare.mean():.1%} |", flush=True)

    print("| Tool | Step, µs | Added, µs ± standard error | Added |\n" + "|---" * 4 + "|")
    for tool, us in times.items():
        show(tool, (us - bare).mean(), f" ± {(us - bare).std() / len(us) ** 0.5:.0f}")
    for tool in ["TraceML"] * bool(importlib.util.find_spec("traceml_ai")) + ["PyTorchProfiler"]:
        show(tool, in_new_process(tool, min(steps, 3000)) - bare.mean())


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
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--window", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="of --window")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if arguments.one:
        print(f"step_us={step_us(arguments.one, arguments.steps).mean()}")
    elif arguments.window:
        time_windows(arguments.rounds)
    else:
        compare_tools(arguments.steps)
