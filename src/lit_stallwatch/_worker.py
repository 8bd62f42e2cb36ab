"""The analysis of a live run, in a process of its own. It imports no torch."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lit_stallwatch._analysis.diagnose import analyse_journal
from lit_stallwatch._analysis.merge import merge
from lit_stallwatch._analysis.paths import analyse_journals, known_windows
from lit_stallwatch._analysis.publish import publish
from lit_stallwatch._model.journal import Caveat
from lit_stallwatch._model.report import RankResults
from lit_stallwatch._model.steps import GAP
from lit_stallwatch._report.page import to_html
from lit_stallwatch._report.summary import Whereabouts, closing_summary
from lit_stallwatch._store.folder import RunFolder, whole_file
from lit_stallwatch._store.journal import Journal, read_journal
from lit_stallwatch._store.last_steps import rows_after
from lit_stallwatch._store.results import pack, read_peers, to_json

MARKER = b"\nstallwatch results\n"  # whatever a site's start-up scripts print comes before it
_WAIT_FOR_OTHER_RANKS_S = 2.0  # after an abrupt end, so that they can add their last steps


class AbandonedRun(msgspec.Struct):
    """A run whose process has ended in the middle of a stage."""

    folder: bytes
    location: bytes  # where the user finds its files
    is_mirrored: bool  # the location is remote, and the folder a temporary copy
    rank: int
    prints_summary: bool


def work(folder: RunFolder, rank: int, from_disk: bool) -> RankResults:
    """Rank 0 writes the report of all ranks. The others give their own, without what only the page draws.

    `from_disk` has rank 0 analyse the other ranks' journals too, where they could not send their results.
    """
    journal = read_journal(folder.journal(rank))
    for window in journal.windows:
        publish(folder, window.name, rank)
    own = analyse_journal(journal, folder, [] if rank else known_windows(folder))
    if rank:
        loops = {name: replace(loop, series=None) for name, loop in own.results.loops.items()}
        return replace(own, results=replace(own.results, loops=loops))
    peers = read_peers(folder.peers)
    if from_disk:
        peers = list(analyse_journals(folder, peers, skip=rank)[0].values())
    results = merge([own, *peers], journal.header.min_saving)
    for path, data in ((folder.report, to_json(results)), (folder.page, to_html(results).encode())):
        with whole_file(path) as file:
            file.write(data)
    return replace(own, results=results)


def report_abandoned() -> None:
    """It is given an `AbandonedRun`, and its standard output is the file of the job's `LastSteps`."""
    last_steps = os.dup(sys.stdout.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    with suppress(Exception):  # as when its folder has been removed. The log has said what to do if no summary comes
        _finish(msgspec.json.decode(sys.argv[1], type=AbandonedRun), last_steps)


def _finish(run: AbandonedRun, last_steps: int) -> None:
    folder, location = RunFolder(Path(os.fsdecode(run.folder))), os.fsdecode(run.location)
    written, journal = read_journal(folder.journal(run.rank)), Journal(folder.journal(run.rank), None)
    caveat = "The process ended abruptly, as by a signal, `os._exit` or `exec`."
    if len(rows := rows_after(last_steps, int((~written.table.flagged(GAP)).sum()))):
        journal.add_rows(rows, [])
        caveat += " Its last steps are counted, but left out of the means."
    journal.add(Caveat(caveat))
    has_peers = written.header.world_size > 1
    if has_peers and not run.rank:
        time.sleep(_WAIT_FOR_OTHER_RANKS_S)
    results = work(folder, run.rank, from_disk=has_peers).results
    if run.is_mirrored:
        from lit_stallwatch._store.remote import Mirror

        Mirror(location, folder.path).remove()
    if run.prints_summary and not run.rank and results.loops:
        print(closing_summary(results, list(results.loops), Whereabouts(location, location, None), {}), file=sys.stderr)


def main() -> None:
    """It is given `FOLDER RANK disk|store`."""
    path, rank, peers = sys.argv[1:]
    sys.stdout.buffer.write(MARKER + pack(work(RunFolder(Path(path)), int(rank), peers == "disk")))
