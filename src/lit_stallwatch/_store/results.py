"""Reports on disk, and on their way between ranks."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._model.report import SCHEMA, RankResults, Results
from lit_stallwatch._store.older import StoredRankResults

_MAX_REPORT_BYTES = 64 << 20  # far above any real report, so that a large trace is not read to find out
_STARTS_AS_A_REPORT = re.compile(r'\s*\{\s*"schema"\s*:\s*\d+\s*,\s*"(run|loops)"')


def to_plain(results: Results) -> dict[str, Any]:
    """The report's public format: without what only the page or the command needs."""
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(results))
    del plain["skipped"]
    for loop in plain["loops"].values():
        del loop["series"], loop["headline"], loop["detail"]
    for finding in plain["findings"]:
        del finding["timeline"]
    return plain


def to_json(results: Results) -> bytes:
    return msgspec.json.format(msgspec.json.encode(to_plain(results))) + b"\n"


class _Version(msgspec.Struct):
    schema: int
    loops: dict[str, Any]


def read_report(path: Path) -> Results | None:
    """The report in a file, or None if the file is something else."""
    return None if path.stat().st_size > _MAX_REPORT_BYTES else parse_report(path.read_bytes(), path)


def parse_report(data: bytes, path: Path | str) -> Results | None:
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        version = msgspec.json.decode(text, type=_Version).schema
    except (msgspec.DecodeError, RecursionError) as error:
        if _STARTS_AS_A_REPORT.match(text):
            raise StallWatchError(f"{path} is a damaged report: {error}.") from None
        return None
    if version > SCHEMA:
        raise StallWatchError(f"{path} was written by a newer lit-stallwatch. Upgrade to read it.")
    try:
        results = msgspec.json.decode(text, type=Results)
    except msgspec.DecodeError as error:
        raise StallWatchError(f"{path} is a damaged report: {error}.") from None
    if any(finding.loop not in results.loops for finding in results.findings):
        raise StallWatchError(f"{path} is a damaged report: a finding names a loop that it doesn't have.")
    return results


def pack(value: RankResults) -> bytes:
    return msgspec.msgpack.encode(value)


def pack_peers(messages: list[bytes]) -> bytes:
    return msgspec.msgpack.encode([msgspec.Raw(message) for message in messages])


def read_peers(path: Path) -> list[RankResults]:
    try:
        return [each.upgraded() for each in msgspec.msgpack.decode(path.read_bytes(), type=list[StoredRankResults])]
    except (FileNotFoundError, msgspec.DecodeError):
        return []


def unpack(data: bytes) -> RankResults:
    return msgspec.msgpack.decode(data, type=RankResults)
