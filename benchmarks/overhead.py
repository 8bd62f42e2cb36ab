"""What watching costs a tiny job, beside other tools, on a GPU if there is one.

    python benchmarks/overhead.py [TOOL...] [--seconds N] [--copies N]

A machine's speed drifts by more than is to be measured. So each tool's fit has a process of its own, and they all
take short turns. The processes are forked from this one, since those that start afresh differ in speed by as much
again. TraceML, which has a launcher, is among the tools if it is installed (`pip install traceml-ai`).
"""

import argparse
import importlib.util
import io
import logging
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack
from importlib import import_module

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

TURN_STEPS = 50
FIRST_TURNS = 8  # are left out. They hold the window, and the steps in which syncs are counted
ANALYSIS_S = 3  # for the last window's analysis to end in
MOST_STEPS, PATIENCE_S = 100_000, 300
CALLBACKS = {"StallWatch": {}, "StallWatch, active=0": {"active": 0}}
PROFILERS = {"SimpleProfiler": "simple", "PyTorchProfiler": "pytorch"}
UNEDITED = ["run", "run, plain loop"]
PLAIN_LOOPS = ["bare plain loop", "Watcher", "run, plain loop"]
OURS = ["StallWatch", "StallWatch, active=0", "Watcher", *UNEDITED]
TRACEML = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", os.path.realpath(__file__), "--args"]
# What StallWatch does by the clock: the seconds between its writes, between its probes' turns, and before an analysis.
INTERVALS = {"_record.driver": ["_DRAIN_S", "_PROBE_S"], "_record.reporting.reporter": ["_FIRST_ANALYSIS_S"]}


class Waiting:
    """Waits for the next turn as it is saved. Anywhere else, the wait is a slow step, which gets the loop sampled."""

    def __init__(self, line):
        self.line, self.goes_on = line, True

    def __reduce__(self):
        self.goes_on = bool(self.line.readline())
        return str, ()


class Perceptron(pl.LightningModule):
    """After each turn it sends its mean step down `line`, and waits there for the next."""

    def __init__(self, line):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.line, self.began = line, time.perf_counter()

    def training_step(self, batch, batch_idx):
        if batch_idx % TURN_STEPS == 0:
            print((time.perf_counter() - self.began) / TURN_STEPS * 1e6, file=self.line, flush=True)
            torch.save(waiting := Waiting(self.line), io.BytesIO())
            if not waiting.goes_on:
                os._exit(0)
            self.began = time.perf_counter()
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit_with_lightning(tool, model, loader):
    options = {"profiler": PROFILERS.get(tool)}
    if tool in CALLBACKS:
        options["callbacks"] = [import_module("lit_stallwatch").StallWatch(**CALLBACKS[tool])]
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    pl.Trainer(max_epochs=1, devices=1, logger=TensorBoardLogger("logs"), **quiet, **options).fit(model, loader)


def fit_in_a_plain_loop(tool, model, loader):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    optimizer = model.to(device).configure_optimizers()
    if tool == "Watcher":
        loader = import_module("lit_stallwatch").Watcher().steps(loader)
    for index, batch in enumerate(loader):
        optimizer.zero_grad()
        model.training_step([each.to(device) for each in batch], index).backward()
        optimizer.step()


def widen_intervals(factor):
    """A process runs for only a share of the time. This makes what goes by the clock come as often per step as ever."""
    for name, constants in INTERVALS.items():
        module = import_module(f"lit_stallwatch.{name}")
        for constant in constants:
            setattr(module, constant, factor * getattr(module, constant))


def play(tool, folder, processes=1):
    os.chdir(tempfile.mkdtemp(dir=folder))
    if tool in UNEDITED:
        import_module("lit_stallwatch._script.install").install({"options": {}})  # as `run` does when Python starts
    if tool in OURS:
        widen_intervals(processes)
    batches = [(torch.randn(32, 64), torch.randint(10, (32,)))] * MOST_STEPS
    fit = fit_in_a_plain_loop if tool in PLAIN_LOOPS else fit_with_lightning
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{folder}/turns")
        print(tool, file=(line := connection.makefile("rw")), flush=True)
        fit(tool, Perceptron(line), torch.utils.data.DataLoader(batches, batch_size=None))


def take_turn(line):
    print(file=line, flush=True)
    return float(line.readline())


def in_turns(tools, seconds):
    """For each tool, the mean step of each of its processes in each turn."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(f"{folder}/turns")
        server.listen(len(tools))
        server.settimeout(PATIENCE_S)
        for tool in tools:
            if tool == "TraceML":
                command = [sys.executable, *TRACEML, "--play-in", folder]
                stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
            else:
                arguments = (tool, folder, len(tools))
                multiprocessing.get_context("fork").Process(target=play, args=arguments, daemon=True).start()
        players = []
        for _ in tools:
            line = stack.enter_context(stack.enter_context(server.accept()[0]).makefile("rw"))
            players.append((line.readline().strip(), line, []))
        for _, line, _ in players:
            line.readline()
        for _, line, _ in players:
            for _ in range(FIRST_TURNS):
                take_turn(line)
        time.sleep(ANALYSIS_S)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _, line, turns in random.sample(players, len(players)):
                turns.append(take_turn(line))
    times = defaultdict(list)
    for tool, _, turns in players:
        times[tool].append(turns)
    return {tool: np.array(times[tool]) for tool in tools}


def print_table(times):
    print("| Tool | Step, µs | Added, µs ± standard error | Added | Each process's step, µs |\n" + "|---" * 5 + "|")
    for tool, us in times.items():
        bare = times["bare plain loop" if tool in PLAIN_LOOPS else "bare"].mean(axis=0)
        added, each = us.mean(axis=0) - bare, ", ".join(f"{mean:.0f}" for mean in us.mean(axis=1))
        cost = f"{added.mean():.0f} ± {added.std() / len(added) ** 0.5:.0f} | {added.mean() / bare.mean():.1%}"
        print(f"| {tool} | {us.mean():.0f} | {cost} | {each} |")
    print(f"\nEach process took {us.shape[1] * TURN_STEPS} steps.", flush=True)


def main():
    others = [*PROFILERS] + ["TraceML"] * bool(importlib.util.find_spec("traceml_ai"))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tools", nargs="*", default=OURS + others, help="of: " + "; ".join(OURS + others))
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--copies", type=int, default=3, help="processes for each bare loop and each form of ours")
    parser.add_argument("--play-in", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if arguments.play_in:
        play("TraceML", arguments.play_in)
    else:
        import_module("torch._dynamo")  # as an optimizer does, so that the processes share it
        tools = ["bare", *arguments.tools]
        tools += ["bare plain loop"] * any(tool in PLAIN_LOOPS for tool in tools)
        copies = [tool for tool in tools for _ in range(1 if tool in others else arguments.copies)]
        print_table(in_turns(copies, arguments.seconds))


if __name__ == "__main__":
    main()
