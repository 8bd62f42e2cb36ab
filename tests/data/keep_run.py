"""Makes a run's folder into a fixture: `python tests/data/keep_run.py RUN...`.

Paths become relative, and what the analysis doesn't read is dropped from the traces.
"""

import gzip
import json
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lit_stallwatch._analysis.publish import publish
from lit_stallwatch._model.journal import NewCallSites
from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._store import journal
from lit_stallwatch._store.folder import RunFolder

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KEPT_ARGS = (
    "correlation",
    "Sequence number",
    "bytes",
    "wait_on_cuda_event_record_corr_id",
    "Input Dims",
    "Input type",
    "Concrete Inputs",
)


def keep_location(location):
    in_libraries = (replace(each, file=each.file.rpartition("-packages/")[2]) for each in location.library_sources)
    return replace(location, file=Path(location.file).name, library_sources=tuple(in_libraries))


def without_folders(value):
    """For the entries of probes, whose lines each start with their file."""
    if isinstance(value, dict):
        return {without_folders(key): without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_folders, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def keep_journal(source, target):
    header, *entries = journal.split_entries(source.read_bytes())
    target.unlink(missing_ok=True)
    kept = journal.Journal(target, journal._decoder.decode(header))
    for encoded in entries:
        entry = without_folders(msgspec.msgpack.decode(encoded))
        if entry["type"] == SettingSources.__struct_config__.tag:
            entry["files"] = {file: text for file, text in entry["files"].items() if (BENCHMARKS / file).exists()}
        if entry["type"] == NewCallSites.__struct_config__.tag:
            entry = journal._decoder.decode(encoded)
            sources = {Path(file).name: text for file, text in entry.sources.items()}
            entry = NewCallSites(list(map(keep_location, entry.added)), sources)
        kept.add(entry)


def keep_trace(source, target):
    trace = json.loads(gzip.decompress(source.read_bytes()))
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X" and event["cat"] != "gpu_user_annotation"]
    origin = min(span["ts"] for span in spans) - 1
    for span in spans:
        span["args"] = {key: value for key, value in span.get("args", {}).items() if key in KEPT_ARGS}
        span["name"], span["ts"] = span["name"][:100], round(span["ts"] - origin, 2)
    target.parent.mkdir(parents=True, exist_ok=True)
    ranks = {key: value for key, value in trace.get("distributedInfo", {}).items() if key in ("rank", "world_size")}
    devices = trace.get("deviceProperties", [])[:1]
    text = json.dumps({"deviceProperties": devices, "distributedInfo": ranks, "traceEvents": spans})
    target.write_bytes(gzip.compress(text.encode(), mtime=0))


for run in map(Path, sys.argv[1:]):
    fixture = Path(__file__).parent / "runs" / run.name
    for path in RunFolder(run).journals():
        keep_journal(path, fixture / path.relative_to(run))
        written = journal.read_journal(path)
        for window in written.windows:
            publish(RunFolder(run), window.name, written.header.rank)
    for path in run.glob("raw/*/*.json.gz"):
        keep_trace(path, fixture / path.relative_to(run))
