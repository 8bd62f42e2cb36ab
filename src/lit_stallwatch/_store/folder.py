"""Says where a run's files go. A file appears complete or not at all, and no run touches another run's files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

RECORDS = "records"


@dataclass(frozen=True, slots=True)
class RunFolder:
    path: Path

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def request(self) -> Path:
        return self.path / "request-window"

    @property
    def peers(self) -> Path:
        """The file that holds the other ranks' results, as they may share no disk with rank 0."""
        return self.path / RECORDS / "peers.msgpack"

    @property
    def is_reported(self) -> bool:
        """Whether the report has all that the first rank measured."""
        return self.report.exists() and self.report.stat().st_mtime_ns >= self.journal(0).stat().st_mtime_ns

    def journal(self, rank: int) -> Path:
        return self.path / RECORDS / f"rank{rank}.journal"

    def journals(self) -> list[Path]:
        return sorted((self.path / RECORDS).glob("rank*.journal"), key=lambda path: (len(path.name), path.name))

    def rank_of(self, journal: Path) -> int:
        number = journal.stem.removeprefix("rank")
        return int(number) if number.isdecimal() else -1

    def exported(self, window: str, rank: int) -> Path:
        """Returns the path where the profiler writes a trace. It stays there until the analysis has compressed it."""
        return self.path / RECORDS / f"{window}.rank{rank}.json"

    def has_traces(self) -> bool:
        return (self.path / "raw").exists() or any((self.path / RECORDS).glob("*.json"))

    def raw(self, window: str, rank: int) -> Path:
        return self.path / "raw" / window / f"rank{rank}.json.gz"

    def for_tab(self, window: str, rank: int) -> Path:
        return self.path / "traces" / window / f"rank{rank}.pt.trace.json.gz"


def run_names(present: Iterable[str]) -> Iterator[str]:
    """Yields the folder names that a new run may try, given the names already present.

    The first run uses the base folder itself. Later runs go inside it, and the latest has the highest number.
    """
    numbers = [int(match[1]) for name in present if (match := re.fullmatch(r"run_(\d+)", name))]
    if not numbers:
        yield ""
    yield from (f"run_{number}" for number in count(max([1, *numbers]) + 1))


def claim(base: Path) -> Path:
    """Reserves a folder for a new run, and returns it. `mkdir` is atomic, so two runs never get the same one."""
    for name in run_names(path.parent.name for path in base.glob(f"run_*/{RECORDS}")):
        (base / name).mkdir(parents=True, exist_ok=True)
        if RunFolder(base / name).report.exists():
            continue
        try:
            (base / name / RECORDS).mkdir()
        except FileExistsError:
            continue
        return base / name
    raise AssertionError


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for writing, which appears at `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
