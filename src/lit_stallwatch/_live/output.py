"""A run's folder and journal, which outlive its stages."""

import logging
import tempfile
from pathlib import Path

from lit_stallwatch._capture.ranks import Ranks
from lit_stallwatch._live.log import say
from lit_stallwatch._model.run import Caveat, Entry, Header, Location, Locations
from lit_stallwatch._store.folder import RunFolder, claim
from lit_stallwatch._store.journal import Journal
from lit_stallwatch._store.remote import Mirror, claim_remote, local_path
from lit_stallwatch._words import plain


class Output:
    def __init__(self, base: str, ranks: Ranks, header: Header) -> None:
        self.rank = ranks.rank
        self._caveats: set[str] = set()
        self._locations = 0
        refusal = None

        def choose() -> str:
            nonlocal refusal
            try:
                return str(claim(path)) if (path := local_path(base)) else claim_remote(base)
            except OSError as error:
                refusal = error
                return str(claim(Path(tempfile.mkdtemp(prefix="stallwatch-"))))

        self.location = ranks.agree(choose)
        self.mirror = None if local_path(self.location) else Mirror(self.location)
        self.folder = RunFolder(self.mirror.local if self.mirror else Path(self.location))
        self.journal = Journal(self.folder.journal(self.rank), header)
        self._requested = self._request_time()
        if refusal:
            self.caveat(f"{base} can't be written to ({refusal}), so files go to {self.location}.", warn=True)

    def add(self, entry: Entry) -> None:
        self.journal.add(entry)

    def add_locations(self, locations: list[Location]) -> None:
        if added := locations[self._locations :]:
            self.add(Locations(added))
            self._locations += len(added)

    def caveat(self, text: str, *, warn: bool = False) -> None:
        if text not in self._caveats:
            self._caveats.add(text)
            if warn and not self.rank:
                say(logging.WARNING, f"StallWatch: {plain(text)}")
            self.add(Caveat(plain(text)))

    def exported(self, window: str) -> Path:
        return self.folder.exported(window, self.rank)

    def window_requested(self) -> bool:
        """Once for each touch of the file. It is left there, so that every rank sees it."""
        before, self._requested = self._requested, self._request_time()
        return self._requested not in (before, None)

    def _request_time(self) -> int | None:
        try:
            return self.folder.request.stat().st_mtime_ns
        except OSError:
            return None
