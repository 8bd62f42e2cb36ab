"""A run's folder and journal, which outlive its stages."""

import logging
import tempfile
from pathlib import Path

from msgspec.structs import replace

from lit_stallwatch._model.journal import Caveat, Entry, Header, NewCallSites
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.probes.profiler.requests import WindowRequests
from lit_stallwatch._record.ranks import Ranks
from lit_stallwatch._record.reporting.log import say
from lit_stallwatch._record.signals import pass_on_signals
from lit_stallwatch._store.folder import RunFolder, claim
from lit_stallwatch._store.journal import Journal
from lit_stallwatch._store.remote import Mirror, claim_remote, local_path
from lit_stallwatch._words import plain


class RunOutput:
    def __init__(self, base: str, ranks: Ranks, header: Header) -> None:
        self.rank = ranks.rank
        self._caveats: set[str] = set()
        self._locations = 0
        self._sources: set[str] = set()
        self.header = header
        refusal = None

        def choose() -> str:
            nonlocal refusal
            try:
                return str(claim(path)) if (path := local_path(base)) else claim_remote(base)
            except OSError as error:
                pass_on_signals(error)
                refusal = error
                return str(claim(Path(tempfile.mkdtemp(prefix="stallwatch-"))))

        self.location = ranks.agree(choose)
        self.mirror = None if local_path(self.location) else Mirror(self.location)
        self.folder = RunFolder(self.mirror.local if self.mirror else Path(self.location))
        self.journal = Journal(self.folder.journal(self.rank), header)
        self.requests = WindowRequests(self.folder.request, self.mirror)
        if refusal:
            self.caveat(f"{base} can't be written to ({refusal}), so files go to {self.location}.", warn=True)

    def add(self, entry: Entry) -> None:
        self.journal.add(entry)

    def add_locations(self, sites: CallSites) -> None:
        added = sites.locations[self._locations :]
        sources = {file: text for file, text in sites.sources.items() if file not in self._sources}
        if added or sources:
            self.add(NewCallSites(added, sources))
            self._locations += len(added)
            self._sources.update(sources)

    def set_cores(self, cores: int) -> None:
        if cores != self.header.cores:
            self.header = replace(self.header, cores=cores)
            self.add(self.header)

    def caveat(self, text: str, *, warn: bool = False) -> None:
        if text not in self._caveats:
            self._caveats.add(text)
            if warn and not self.rank:
                say(logging.WARNING, f"StallWatch: {plain(text)}")
            self.add(Caveat(plain(text)))

    def exported(self, window: str) -> Path:
        return self.folder.exported(window, self.rank)
