"""The time and memory of each command and call, at a usual size and at ten times that. Needs no GPU.

python benchmarks/sizes.py [CASE...] [--keep FOLDER]

Processor time includes that of the processes which a command waits for. Memory is the peak of the largest.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from scale import RECORDED, timed, write_long_trace

from lit_stallwatch._cli import COMMANDS
from lit_stallwatch._store import journal

TRACE = RECORDED.parent / "whole.pt.trace.json.gz"
STALLWATCH = [sys.executable, "-m", "lit_stallwatch"]
JOB = """
import contextlib, sys, torch, lit_stallwatch
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range({modules} // 4)))
optimizer = torch.optim.AdamW(model.parameters())
def train(batches):
    for batch in batches:
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
loader = torch.utils.data.DataLoader(torch.randn(120, 8), batch_size=4)
if "Watcher" in sys.argv:
    with lit_stallwatch.Watcher() as watch:
        train(watch.steps(loader))
elif "find_syncs" in sys.argv:
    with lit_stallwatch.find_syncs():
        train([next(iter(loader))])
else:
    train(loader)
"""


def unused_code(lines):
    """Real training code, in classes that nothing calls."""
    text = Path(__file__).with_name("more_workloads.py").read_text()
    text = text[text.index("\nclass ") :]
    return "".join(re.sub(r"class (\w+)", rf"class \1_{at}", text) for at in range(round(lines / text.count("\n"))))


def copy_run(name, folder):
    shutil.copytree(RECORDED / name, folder)
    return folder / "records" / "rank0.journal"


def rewrite(source, target, change):
    """`change` is given each entry of a journal, as a dictionary."""
    header, *entries = (msgspec.msgpack.decode(each) for each in journal.split_entries(source.read_bytes()))
    target.unlink(missing_ok=True)
    for entry in (header, *entries):
        change(entry)
    written = journal.Journal(target, header)
    for entry in entries:
        written.add(entry)


def reading(folder, path):
    yield "analyze", [*STALLWATCH, "analyze", path]
    yield "analyze --html", [*STALLWATCH, "analyze", path, "--html", folder / "page.html"]
    yield "compare", [*STALLWATCH, "compare", path, path]


def start_up(folder, _):
    yield "python", [sys.executable, "-c", "pass"]
    yield "import lit_stallwatch", [sys.executable, "-c", "import lit_stallwatch"]
    for name in COMMANDS:
        yield f"{name} --help", [*STALLWATCH, name, "--help"]
    yield from reading(folder, TRACE)


def trace_mb(folder, size):
    write_long_trace(TRACE, folder / "trace.json", size)
    yield from reading(folder, folder / "trace.json")


def steps(folder, size):
    path = copy_run("lightning_syncs", folder / "run")
    values = journal.read_journal(path).table.values
    usual, longer = values[values[:, 1] == 0], journal.Journal(path, None)
    for seed in range(size // 40):  # as a job of 25 ms a step writes them
        longer.add_rows(np.random.default_rng(seed).choice(usual, 40), [])
    yield from reading(folder, folder / "run")


def ranks(folder, size):
    """Only the first has a trace, and the others' journals are read from the disk."""
    path = copy_run("even_ranks", folder / "run")
    other = shutil.move(path.with_name("rank1.journal"), folder)
    for rank in range(size):

        def renumber(entry, rank=rank):
            if "world_size" in entry:
                entry.update(rank=rank, world_size=size)

        rewrite(Path(other) if rank else path, path.with_name(f"rank{rank}.journal"), renumber)
    yield from reading(folder, folder / "run")


def lines(folder, size):
    path, more = copy_run("graph_breaks_timed", folder / "run"), unused_code(size)

    def lengthen(entry):
        for key in {"sources", "files"} & entry.keys():
            entry[key] = {file: text + more for file, text in entry[key].items()}

    rewrite(path, path, lengthen)
    yield "analyze, of a GPU's run", [*STALLWATCH, "analyze", folder / "run"]
    (script := folder / "train.py").write_text(f"{JOB.format(modules=20)}sys.exit()\n{more}")
    yield "python", [sys.executable, script]
    yield "run", [*STALLWATCH, "run", script]


def modules(folder, size):
    (script := folder / "train.py").write_text(JOB.format(modules=size))
    yield "python", [sys.executable, script]
    yield "Watcher", [sys.executable, script, "Watcher"]
    yield "find_syncs, one step", [sys.executable, script, "find_syncs"]
    yield "run", [*STALLWATCH, "run", script]


CASES = {start_up: [""], trace_mb: [50, 500], steps: [100_000, 1_000_000], ranks: [16, 160]}
CASES |= {lines: [1000, 10_000], modules: [50, 500, 2000]}


def measure(command, folder):
    try:
        return "{:6.2f} s of processor, {:6.2f} s in all, {:5.0f} MB".format(*timed(command, folder))
    except subprocess.CalledProcessError as error:
        return f"failed: {error.stderr[-300:]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=[case.__name__ for case in CASES])
    parser.add_argument("--keep", help="a new folder for the inputs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case in (case for case in CASES if case.__name__ in arguments.cases):
            for size in CASES[case]:
                (folder := Path(arguments.keep or scratch, f"{case.__name__}{size}").resolve()).mkdir(parents=True)
                for name, command in case(folder, size):
                    print(f"{f'{case.__name__} {size}':16}{name:26}{measure(command, folder)}", flush=True)
