"""What watching costs a tiny job, beside other tools, on a GPU if there is one.

    python benchmarks/overhead.py [--steps N] [--copies N] [--unedited | --window [--rounds N]]

A machine's speed drifts by more than is to be measured. So each tool's fit has a process of its own, and they all
take turns. TraceML is among them if it is installed (`pip install traceml-ai`). `--unedited` sets
`stallwatch run` beside the callback and a `Watcher`, and `--window` times a window.
"""

import argparse
import importlib.util
import io
import logging
import random
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from workloads import build

TURN_STEPS = 500  # about a second. What is done once a second would fall in every turn of a shorter length too
PATIENCE_S = 300
OURS = {"StallWatch": {"active": 0}, "StallWatch, after its window": {}}
PROFILERS = {"SimpleProfiler": "simple", "PyTorchProfiler": "pytorch"}
RUN = ["-m", "lit_stallwatch", "run", __file__]
LAUNCHERS = {
    "TraceML": ["-c", "from traceml_ai.launcher.cli import main; main()", "run", __file__, "--args"],
    "run, Lightning": RUN,
    "run, plain loop": RUN,
}
PLAIN_LOOPS = ["bare plain loop", "Watcher", "run, plain loop"]


class Waiting:
    """Waits for the next turn as it is saved. Anywhere else, the wait is a slow step, which gets the loop sampled."""

    def __init__(self, line):
        self.line = line

    def __reduce__(self):
        return str, (self.line.readline(),)


class Perceptron(pl.LightningModule):
    """After each turn it sends its mean step down `line`, and waits there for the next."""

    def __init__(self, line):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.line, self.began = line, time.perf_counter()

    def training_step(self, batch, batch_idx):
        if batch_idx % TURN_STEPS == 0:
            print((time.perf_counter() - self.began) / TURN_STEPS * 1e6, file=self.line, flush=True)
            torch.save(Waiting(self.line), io.BytesIO())
            self.began = time.perf_counter()
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit_with_lightning(tool, model, loader):
    options = {"profiler": PROFILERS.get(tool)}
    if tool in OURS:
        from lit_stallwatch import StallWatch

        options["callbacks"] = [StallWatch(**OURS[tool])]
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    pl.Trainer(max_epochs=1, devices=1, logger=TensorBoardLogger("logs"), **quiet, **options).fit(model, loader)


def fit_in_a_plain_loop(tool, model, loader):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    optimizer = model.to(device).configure_optimizers()
    with ExitStack() as stack:
        if tool == "Watcher":
            from lit_stallwatch import Watcher

            loader = stack.enter_context(Watcher()).steps(loader)
        for index, batch in enumerate(loader):
            optimizer.zero_grad()
            model.training_step([each.to(device) for each in batch], index).backward()
            optimizer.step()


def play(tool, steps, address):
    batches = [(torch.randn(32, 64), torch.randint(10, (32,)))] * (TURN_STEPS + steps + 1)
    fit = fit_in_a_plain_loop if tool in PLAIN_LOOPS else fit_with_lightning
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        print(tool, file=(line := connection.makefile("rw")), flush=True)
        fit(tool, Perceptron(line), torch.utils.data.DataLoader(batches, batch_size=None))


def in_turns(tools, steps):
    """For each tool, the mean step of each of its processes in each turn. The first turn is left out.

    It too is taken alone: beside processes that are still starting, some of its steps would be slow, and get sampled.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(address := f"{folder}/turns")
        server.listen(len(tools))
        socket.setdefaulttimeout(PATIENCE_S)
        server.settimeout(PATIENCE_S)
        for tool in tools:
            options = ["--play", tool, "--steps", str(steps), "--address", address]
            command = [sys.executable, *LAUNCHERS.get(tool, [__file__]), *options]
            stack.enter_context(subprocess.Popen(command, cwd=tempfile.mkdtemp(dir=folder), stdout=subprocess.DEVNULL))
        players = []
        for _ in tools:
            line = stack.enter_context(stack.enter_context(server.accept()[0]).makefile("rw"))
            players.append((line.readline().strip(), line, []))
            line.readline()
        for _ in range(1 + steps // TURN_STEPS):
            for _, line, turns in random.sample(players, len(players)):
                print(file=line, flush=True)
                turns.append(float(line.readline()))
    times = defaultdict(list)
    for tool, _, turns in players:
        times[tool].append(turns[1:])
    return {tool: np.array(times[tool]) for tool in tools}


def compare(tools, steps):
    times = in_turns(tools, steps)
    print("| Tool | Step, µs | Added, µs ± standard error | Added | Each process's step, µs |\n" + "|---" * 5 + "|")
    for tool, us in times.items():
        bare = times["bare plain loop" if tool in PLAIN_LOOPS else "bare"].mean(axis=0)
        added, each = us.mean(axis=0) - bare, ", ".join(f"{mean:.0f}" for mean in us.mean(axis=1))
        cost = f"{added.mean():.0f} ± {added.std() / len(added) ** 0.5:.0f} | {added.mean() / bare.mean():.1%}"
        print(f"| {tool} | {us.mean():.0f} | {cost} | {each} |")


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
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--copies", type=int, default=3, help="processes for bare Lightning and for StallWatch")
    parser.add_argument("--unedited", action="store_true")
    parser.add_argument("--window", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="of --window")
    parser.add_argument("--play", help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if arguments.play:
        play(arguments.play, arguments.steps, arguments.address)
    elif arguments.window:
        time_windows(arguments.rounds)
    elif arguments.unedited:
        tools = ["bare", "StallWatch, after its window", "run, Lightning", *PLAIN_LOOPS]
        compare(tools * arguments.copies, arguments.steps)
    else:
        others = [*PROFILERS] + ["TraceML"] * bool(importlib.util.find_spec("traceml_ai"))
        compare(["bare", *OURS] * arguments.copies + others, arguments.steps)
