"""One rank's journal: a first line that gives the version, then entries, each with its length in front.

It is only ever added to, so whatever kills the job, all but the last entry can be read.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._model.journal import (
    Block,
    CallSite,
    Caveat,
    Entry,
    Header,
    LoopEntry,
    NewCallSites,
    RankJournal,
    SyncCount,
    SyncCounts,
    WindowEntry,
)
from lit_stallwatch._model.steps import NOT_A_PAUSE, PAUSES, POWER, WIDTH, Array, Cost, Part, StepTable

VERSION = 1
_MAGIC = b"stallwatch journal "
_LENGTH_BYTES = 4
_decoder: msgspec.msgpack.Decoder[Entry] = msgspec.msgpack.Decoder(Entry)


class Journal:
    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(b"%s%d\n" % (_MAGIC, VERSION))
        self.add(header)

    def add(self, entry: Entry) -> None:
        data = msgspec.msgpack.encode(entry)
        with self._path.open("ab") as file:
            file.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def add_rows(self, values: Array, costs: list[tuple[int, str, int, float]]) -> None:
        self.add(Block(WIDTH, zlib.compress(values.astype("<f4").T.tobytes(), 1), costs))


def read_journal(path: Path) -> RankJournal:
    data = path.read_bytes()
    first_line = data[:64].partition(b"\n")[0]
    version = first_line.removeprefix(_MAGIC)
    if not first_line.startswith(_MAGIC) or not version.isdigit():
        raise StallWatchError(f"{path} is not a StallWatch journal.")
    if int(version) > VERSION:
        raise StallWatchError(f"{path} was written by a newer lit-stallwatch. Upgrade to read it.")

    header, rows = None, 0
    loops: dict[str, LoopEntry] = {}
    censuses: dict[tuple[str, int], SyncCounts] = {}
    costs: dict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)
    locations: list[CallSite] = []
    sources: dict[str, str] = {}
    blocks, windows, caveats = [np.empty((0, WIDTH), np.float32)], [], []
    try:
        for entry in _entries(data, len(first_line) + 1):
            match entry:
                case Header():
                    header = entry
                case LoopEntry():
                    loops[entry.name] = entry
                case Block():
                    blocks.append(_checked(entry))
                    for row, name, part, ms in entry.costs:
                        costs[name, part].append((rows + row, ms))
                    rows += len(blocks[-1])
                case SyncCounts():
                    _check(entry.steps > 0 and all(_fits(count, len(locations)) for count in entry.counts))
                    censuses[entry.loop, entry.first_step] = entry
                case NewCallSites():
                    locations += entry.added
                    sources |= entry.sources
                case WindowEntry():
                    _check(bool(entry.sequence_starts))
                    _check(all(0 <= copy.location < len(locations) for copy in entry.survey.copies))
                    windows.append(entry)
                case Caveat():
                    caveats.append(entry.text)
    except (msgspec.DecodeError, zlib.error, ValueError):
        caveats.append(f"{path.name} is cut short or damaged: it was read as far as it goes.")
    if header is None:
        raise StallWatchError(f"{path} is damaged from its start.")
    named = tuple(_cost(name, part, found) for (name, part), found in costs.items())
    table = StepTable(np.concatenate([block[:, :WIDTH] for block in blocks]), named)
    return RankJournal(
        header, list(loops.values()), table, list(censuses.values()), locations, windows, caveats, len(data), sources
    )


def _entries(data: bytes, at: int) -> Iterator[Entry]:
    view = memoryview(data)
    while at < len(data):
        start = at + _LENGTH_BYTES
        at = start + int.from_bytes(view[at:start], "little")
        yield _decoder.decode(view[start:at])


def _check(sound: bool) -> None:
    if not sound:
        raise ValueError


def _checked(block: Block) -> Array:
    values = np.frombuffer(zlib.decompress(block.values), "<f4").reshape(block.width, -1).T
    _check(block.width >= POWER and bool(np.isfinite(values).all()))
    _check(all(0 <= row < len(values) and 0 <= part < len(Part) and 0 <= ms < 1e12 for row, _, part, ms in block.costs))
    return np.pad(values, ((0, 0), (0, max(WIDTH - block.width, 0))))


def _fits(count: SyncCount, locations: int) -> bool:
    return 0 <= count.location < locations and len(count.steps) == len(count.times) > 0 and min(count.steps) >= 0


def _cost(name: str, part: int, found: list[tuple[int, float]]) -> Cost:
    table = np.array(found)
    return Cost(name.removeprefix(NOT_A_PAUSE), Part(part), table[:, 0].astype(np.int64), table[:, 1], name in PAUSES)
