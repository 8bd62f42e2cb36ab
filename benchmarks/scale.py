"""How time, memory and disk grow. Needs no GPU.

python benchmarks/scale.py trace [--mb 200]     # a full analysis, against json.load
python benchmarks/scale.py steps [--steps 1000000]
python benchmarks/scale.py ranks [--ranks 1024]
"""

import argparse
import gzip
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

RECORDED = Path(__file__).parent.parent / "tests" / "data" / "runs"
ANALYSE = "import sys, lit_stallwatch; lit_stallwatch.analyze(sys.argv[1])"
LOAD = "import sys, json; json.load(open(sys.argv[1]))"
# A process's peak memory starts at its parent's, so a small one starts the command.
TIME = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print([used.ru_utime + used.ru_stime, time.perf_counter() - began, used.ru_maxrss / 1e3])
"""


def write_long_trace(source, path, megabytes):
    """A real trace, laid end to end with its steps and correlations renumbered."""
    events = [event for event in json.loads(gzip.decompress(source.read_bytes()))["traceEvents"] if "ts" in event]
    steps = [event for event in events if event.get("cat") == "user_annotation" and "ProfilerStep" in event["name"]]
    span = max(step["ts"] + step["dur"] for step in steps) - min(step["ts"] for step in steps)
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        while file.tell() < megabytes * 1e6:
            for event in events:
                event["ts"] += span
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 10**6
                if event["name"].startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{int(event['name'][13:]) + len(steps)}"
            file.write(",\n".join(map(json.dumps, events)) + ",\n")
        file.write('{"ph": "i", "name": "end"}]}')


def timed(command, folder):
    """Seconds of the processor and of the clock, and the peak in MB."""
    done = subprocess.run([sys.executable, "-c", TIME, *command], cwd=folder, capture_output=True, check=True)
    return json.loads(done.stdout)


def trace(arguments, folder):
    write_long_trace(arguments.source, path := folder / "long.json", arguments.mb)
    found = defaultdict(list)
    for name, code in [("stallwatch", ANALYSE), ("json.load", LOAD)] * 3:  # in turns, as a machine's speed drifts
        found[name].append(timed([sys.executable, "-c", code, path], folder))
    medians = {name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in found.items()}
    for name, (processor_s, wall_s, megabytes) in medians.items():
        print(f"{name}: {processor_s:.2f} s of processor, {wall_s:.2f} s in all, {megabytes:.0f} MB")
    print(f"{medians['stallwatch'][0] / medians['json.load'][0]:.2f} of json.load's processor time")


def steps(arguments, folder):
    from lit_stallwatch import Watcher

    logging.disable(logging.WARNING)
    with Watcher(dirpath=folder, active=0, device="cpu") as watch:
        for step in watch.steps(range(arguments.steps)):
            with watch.part("forward"), watch.part("backward"), watch.part("optimizer"):
                pass
            if step % (arguments.steps // 5) == arguments.steps // 10:
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                print(f"step {step:,}: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f} MB resident")
    for pattern in ("records/*.journal", "events.*", "report.html"):
        size = sum(path.stat().st_size for path in folder.glob(pattern))
        print(f"{pattern}: {size / 1e6:.1f} MB, {size / arguments.steps:.1f} bytes a step")


def ranks(arguments, folder):
    from msgspec.structs import replace

    from lit_stallwatch._analysis.merge import merge
    from lit_stallwatch._analysis.paths import analyse_paths
    from lit_stallwatch._model.report import RankResults
    from lit_stallwatch._store.results import pack, pack_peers, read_peers, to_json

    one = analyse_paths([RECORDED / "timer_callback"])
    loop, messages = replace(one.loops["train"], series=None, calls=[]), []
    for rank in range(arguments.ranks):
        parts = {**loop.breakdown_ms, "forward": loop.breakdown_ms["forward"] + 10 * (rank == arguments.ranks // 2)}
        findings = [replace(finding, timeline=None) for finding in one.findings]
        results = replace(
            one, loops={"train": replace(loop, breakdown_ms=parts)}, findings=findings, windows=one.windows * (not rank)
        )
        messages.append(pack(RankResults(rank, results)))
    (folder / "peers").write_bytes(pack_peers(messages))
    began = time.perf_counter()
    merged = merge(read_peers(folder / "peers"), 0.05)
    size = len(to_json(merged))
    print(f"{arguments.ranks} ranks, {len(messages[1])} bytes each: merged in {time.perf_counter() - began:.2f} s")
    print(f"report.json: {size / 1e3:.0f} kB. {merged.findings[0].title}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["trace", "steps", "ranks"])
    parser.add_argument("--source", type=Path, default=RECORDED.parent / "whole.pt.trace.json.gz")
    parser.add_argument("--mb", type=int, default=200)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=1024)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        globals()[arguments.what](arguments, Path(folder))
