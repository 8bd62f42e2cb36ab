"""One rank's journal: a first line that gives the version, then entries, each with its length in front.

It is only ever added to, so whatever kills the job, all but the last entry can be read. Each entry is one
write at the end of the file, so that a loader's worker can add its own. A reader skips the types that it doesn't know.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._model import journal as entries
from lit_stallwatch._model.journal import CallSite, Header, RankJournal
from lit_stallwatch._model.steps import HOST_PAUSES, NOT_A_PAUSE, WIDTH, Array, Cost, Part, StepTable
from lit_stallwatch._store.older import FEWEST_COLUMNS, with_all_columns

VERSION = 1  # of the stored format
_MAGIC = b"stallwatch journal "
_LENGTH_BYTES = 4  # part of the format
_decoder: msgspec.msgpack.Decoder[entries.Entry] = msgspec.msgpack.Decoder(entries.Entry)
_TAGS = {kind.__struct_config__.tag for kind in get_args(entries.Entry)}


class Journal:
    def __init__(self, path: Path, header: Header | None) -> None:
        """With no header, it adds to a journal that is there."""
        self._path = path
        if header is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(b"%s%d\n" % (_MAGIC, VERSION))
        self.add(header)

    def add(self, entry: msgspec.Struct) -> None:
        data = msgspec.msgpack.encode(entry)
        with self._path.open("ab") as file:
            file.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def add_rows(self, values: Array, costs: list[tuple[int, str, int, float]]) -> None:
        self.add(entries.Block(WIDTH, zlib.compress(values.astype("<f4").T.tobytes(), 1), costs))


def read_journal(path: Path) -> RankJournal:
    data = path.read_bytes()
    first_line = data[:64].partition(b"\n")[0]
    version = first_line.removeprefix(_MAGIC)
    if not first_line.startswith(_MAGIC) or not version.isdigit():
        raise StallWatchError(f"{path} is not a StallWatch journal.")
    if int(version) > VERSION:
        raise StallWatchError(f"{path} was written by a newer lit-stallwatch. Upgrade to read it.")

    header, rows = None, 0
    loops: dict[str, entries.LoopEntry] = {}
    sync_counts: dict[tuple[str, int], entries.SyncCounts] = {}
    costs: dict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)
    call_sites: list[CallSite] = []
    sources: dict[str, str] = {}
    undecoded: dict[object, list[memoryview]] = defaultdict(list)
    blocks, windows, caveats = [np.empty((0, WIDTH), np.float32)], [], []
    try:
        for encoded in split_entries(data):
            if (tag := msgspec.msgpack.decode(encoded, type=_Tagged).type) not in _TAGS:
                undecoded[tag].append(encoded)
                continue
            match entry := _decoder.decode(encoded):
                case Header():
                    header = entry
                case entries.LoopEntry():
                    loops[entry.name] = entry
                case entries.Block():
                    blocks.append(_rows_of(entry))
                    for row, name, part, ms in entry.costs:
                        costs[name, part].append((rows + row, ms))
                    rows += len(blocks[-1])
                case entries.SyncCounts():
                    _check(entry.steps > 0 and all(_is_valid(count, len(call_sites)) for count in entry.counts))
                    sync_counts[entry.loop, entry.first_step] = entry
                case entries.NewCallSites():
                    call_sites += entry.added
                    sources |= entry.sources
                case entries.WindowEntry():
                    _check(bool(entry.sequence_starts))
                    _check(all(0 <= copy.location < len(call_sites) for copy in entry.traced_calls.copies))
                    windows.append(entry)
                case entries.Caveat():
                    caveats.append(entry.text)
    except (msgspec.DecodeError, zlib.error, ValueError):
        caveats.append(f"{path.name} is cut short or damaged: it was read as far as it goes.")
    if header is None:
        raise StallWatchError(f"{path} is damaged from its start.")
    named = tuple(_cost(name, part, found) for (name, part), found in costs.items())
    table = StepTable(np.concatenate([block[:, :WIDTH] for block in blocks]), named)
    counts = list(sync_counts.values())
    return RankJournal(
        header, [*loops.values()], table, counts, call_sites, windows, caveats, len(data), sources, undecoded
    )


class _Tagged(msgspec.Struct):
    type: str


def split_entries(data: bytes) -> Iterator[memoryview]:
    view, at = memoryview(data), data.index(b"\n") + 1
    while at < len(data):
        start = at + _LENGTH_BYTES
        at = start + int.from_bytes(view[at:start], "little")
        yield view[start:at]


def _check(is_valid: bool) -> None:
    if not is_valid:
        raise ValueError


def _rows_of(block: entries.Block) -> Array:
    values = np.frombuffer(zlib.decompress(block.values), "<f4").reshape(block.width, -1).T
    _check(block.width >= FEWEST_COLUMNS and bool(np.isfinite(values).all()))
    _check(all(0 <= row < len(values) and 0 <= part < len(Part) and 0 <= ms < 1e12 for row, _, part, ms in block.costs))
    return with_all_columns(values)


def _is_valid(count: entries.SyncCount, call_sites: int) -> bool:
    return 0 <= count.location < call_sites and len(count.steps) == len(count.times) > 0 and min(count.steps) >= 0


def _cost(name: str, part: int, found: list[tuple[int, float]]) -> Cost:
    table = np.array(found)
    return Cost(
        name.removeprefix(NOT_A_PAUSE), Part(part), table[:, 0].astype(np.int64), table[:, 1], name in HOST_PAUSES
    )
