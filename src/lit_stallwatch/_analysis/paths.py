"""From the paths that a user gives to results: run folders, reports, traces, and folders of traces."""

import fnmatch
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from lit_stallwatch._analysis.diagnose import analyse_journal, analyse_trace
from lit_stallwatch._analysis.merge import merge
from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._model.comparison import ComparedRun
from lit_stallwatch._model.report import TRACE_LOOP, RankResults, Results, Window
from lit_stallwatch._store.folder import RECORDS, RunFolder
from lit_stallwatch._store.journal import read_journal
from lit_stallwatch._store.results import read_peers, read_report
from lit_stallwatch._traces.reader import read_trace
from lit_stallwatch._traces.scanner import starts_like_a_trace
from lit_stallwatch._traces.source import CHUNK_BYTES, Progress, starts_like_json
from lit_stallwatch._words import encodable, plain

_NUMBERED = re.compile(r"(run|version)_(\d+)")


def analyse_paths(paths: Sequence[Path], step_ms: float | None = None, progress: Progress | None = None) -> Results:
    with _readable(paths[0]), ExitStack() as copies:
        given = {str(copies.enter_context(_as_file(path))): str(path) for path in paths}
        paths = list(map(Path, given))
        stored = [found for path in paths if (found := _stored(path))]
        if stored and len(paths) > 1:
            raise StallWatchError(
                "A run folder or a report is analysed by itself. To set two side by side, use compare."
            )
        if stored:
            unused = "The given step time was not used: the run has its own."
            return stored[0].with_caveats(unused) if step_ms else stored[0]
        results = _analyse_traces(paths, step_ms, progress)
        windows = [replace(each, path=encodable(given.get(each.path, each.path))) for each in results.windows]
        return replace(results, windows=windows)


def analyse_side(path: Path, other: Path, progress: Progress | None = None, *, is_before: bool) -> ComparedRun:
    """One side of a comparison: a folder's latest run, leaving out the one that `other` names."""
    with _readable(path):
        runs = find_runs(path) if path.is_dir() else []
        if not runs:
            return ComparedRun(path, analyse_paths([path], None, progress))
        named = other.resolve().parent if other.name == RunFolder(path).report.name else other.resolve()
        if path.resolve() in named.parents:
            others = [run for run in runs if not run.path.resolve().is_relative_to(named)]
            runs = [RunFolder(path)] if is_before and RunFolder(path) in others else others or runs
        results = analyse_run(runs[-1])
        if "train" in results.loops or len(runs) < 2 or "train" not in _last_written(runs[-2]).loops:
            return ComparedRun(runs[-1].path, results)
        # As after trainer.fit() and trainer.validate(), which are a run each.
        doubt = plain(f"The latest run in {path} has no train loop. To compare that, name {runs[-2].report}")
        return ComparedRun(runs[-1].path, results.with_caveats(f"{doubt}."), doubt)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StallWatchError(f"{error.filename or path} can't be read: {error.strerror or error}.") from None


@contextmanager
def _as_file(path: Path) -> Iterator[Path]:
    """A pipe can be read only once, so it is copied."""
    if not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder, path.open("rb") as pipe:
        (copy := Path(folder, path.name)).write_bytes(pipe.read(CHUNK_BYTES))
        if starts_like_json(copy):  # anything else may have no end
            with copy.open("ab") as file:
                shutil.copyfileobj(pipe, file)
        try:
            yield copy
        except StallWatchError as error:
            raise StallWatchError(str(error).replace(str(copy), str(path))) from None


def analyse_run(folder: RunFolder) -> Results:
    """From the journals where there are any, so that a run that was killed gives a report too."""
    known = known_windows(folder)
    untraced = any(not window.rank and not (folder.path / window.path).exists() for window in known)
    if (not folder.journals() or (untraced and not folder.has_traces())) and (stored := read_report(folder.report)):
        return stored
    ranks, min_saving, problems = analyse_journals(folder, read_peers(folder.peers))
    if not ranks:
        raise StallWatchError(problems[0] if problems else f"{folder.path} holds no journal.")
    return merge(list(ranks.values()), min_saving).with_caveats(*problems)


def analyse_journals(
    folder: RunFolder, peers: list[RankResults], skip: int | None = None
) -> tuple[dict[int, RankResults], float, list[str]]:
    """Each rank's results, from its journal where that has more than it sent; the run's `min_saving`; any problems."""
    known, ranks = known_windows(folder), {each.rank: each for each in peers}
    min_saving, problems = MIN_SAVING, []
    for path in folder.journals():
        sent = ranks.get(folder.rank_of(path))
        if folder.rank_of(path) == skip or (sent and sent.journal_size >= path.stat().st_size):
            continue
        try:
            journal = read_journal(path)
        except StallWatchError as error:
            problems.append(str(error))
            continue
        min_saving, ranks[journal.header.rank] = journal.header.min_saving, analyse_journal(journal, folder, known)
    return ranks, min_saving, problems


def known_windows(folder: RunFolder) -> list[Window]:
    return _last_written(folder).windows


def _last_written(folder: RunFolder) -> Results:
    """The run's stored report, or an empty one where it can't be read."""
    with suppress(OSError, StallWatchError):
        return read_report(folder.report) or Results()
    return Results()


def find_runs(root: Path) -> list[RunFolder]:
    """The runs under a folder, the oldest first."""
    folders, seen = {}, set()
    for folder, inside, files in os.walk(root, followlinks=True):  # as TensorBoard does
        seen.add(Path(folder).resolve())
        inside[:] = [name for name in sorted(inside) if Path(folder, name).resolve() not in seen]
        if Path(folder).name == RECORDS and fnmatch.filter(files, "rank*.journal"):
            folders[Path(folder).parent] = Path(folder).stat().st_mtime
        if "report.json" in files and _is_report(report := Path(folder, "report.json")):
            folders[Path(folder)] = report.stat().st_mtime
    # Copying a folder changes its files' times. So runs that differ only in their numbers go by those.
    latest: dict[Path, float] = {}
    for path, time in folders.items():
        latest[_series(path)] = max(time, latest.get(_series(path), time))

    def age(path: Path) -> tuple[float, list[int]]:
        return latest[_series(path)], [int(match[2]) for part in path.parts if (match := _NUMBERED.fullmatch(part))]

    return [RunFolder(path) for path in sorted(folders, key=age)]


def _series(run: Path) -> Path:
    return Path(*(part for part in run.parts if not _NUMBERED.fullmatch(part)))


def _is_report(path: Path) -> bool:
    try:
        return read_report(path) is not None
    except StallWatchError:
        return True  # whoever opens it is told why it can't be read
    except OSError:
        return False


def _stored(path: Path) -> Results | None:
    if not path.is_dir():
        return None if starts_like_a_trace(path) else read_report(path)
    if not (runs := find_runs(path)):
        return None
    run = RunFolder(path) if RunFolder(path) in runs else runs[-1]
    several = [f"{path} holds {len(runs)} runs. This is the one in {run.path}."] if len(runs) > 1 else []
    return analyse_run(run).with_caveats(*several)


def _analyse_traces(paths: Sequence[Path], step_ms: float | None, progress: Progress | None) -> Results:
    by_rank: dict[int, RankResults] = {}
    windows: list[Window] = []
    skipped: list[str] = []
    for path in paths:
        before, in_folder = len(windows), path.is_dir()
        for file in _files_in(path) if in_folder else [path]:
            try:
                found = analyse_trace(read_trace(file, progress), file, step_ms)
            except StallWatchError as error:
                if not in_folder:
                    raise
                skipped.append(encodable(f"Skipped: {error}"))
                continue
            windows += found.results.windows
            skipped += found.results.skipped
            earlier = by_rank.get(found.rank, found)
            by_rank[found.rank] = max(found, earlier, key=lambda each: each.results.loops[TRACE_LOOP].steps)
        if len(windows) == before:
            raise StallWatchError(f"{path} holds no profiler trace and no StallWatch run.")
    caveats = list(skipped)
    if len(windows) > len(by_rank):
        used = ", ".join(Path(each.results.windows[0].path).name for each in list(by_rank.values())[:3])
        caveats.append(f"Of several traces of one rank, the findings are from the last of the longest ({used}).")
    merged = merge(list(by_rank.values()), MIN_SAVING, from_traces=True)
    return replace(merged, windows=windows, skipped=skipped, caveats=[]).with_caveats(*merged.caveats, *caveats)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file() and starts_like_json(path))
