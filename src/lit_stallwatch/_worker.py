"""The analysis of a live run, in a process that is given `FOLDER RANK disk|store`. It imports no torch."""

import sys
from pathlib import Path

from msgspec.structs import replace

from lit_stallwatch._analysis.diagnose import analyse_journal
from lit_stallwatch._analysis.merge import merge
from lit_stallwatch._analysis.paths import analyse_journals, known_windows
from lit_stallwatch._analysis.publish import publish
from lit_stallwatch._model.report import RankResults
from lit_stallwatch._report.page import to_html
from lit_stallwatch._store.folder import RunFolder, whole_file
from lit_stallwatch._store.journal import read_journal
from lit_stallwatch._store.results import pack, read_peers, to_json

MARKER = b"\nstallwatch results\n"  # whatever a site's start-up scripts print comes before it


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


def main() -> None:
    path, rank, peers = sys.argv[1:]
    sys.stdout.buffer.write(MARKER + pack(work(RunFolder(Path(path)), int(rank), peers == "disk")))
