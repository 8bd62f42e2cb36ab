"""A run's folder and journal, which outlive its stages."""

import logging
import os
import tempfile
from pathlib import Path

import torch
from msgspec import Struct
from msgspec.structs import replace

from lit_stallwatch._model.journal import Caveat, Header, NewCallSites
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.cores import cores_per_rank
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._record.ranks import Ranks
from lit_stallwatch._record.reporting.log import say
from lit_stallwatch._record.signals import pass_on_signals
from lit_stallwatch._store.folder import RunFolder, claim
from lit_stallwatch._store.journal import Journal
from lit_stallwatch._store.remote import Mirror, claim_remote, local_path
from lit_stallwatch._store.staging import stage
from lit_stallwatch._torch.versions import library_versions
from lit_stallwatch._words import plain


class RunOutput:
    def __init__(self, base: str, min_saving: float) -> None:
        self.ranks = ranks = Ranks()
        self.rank = ranks.rank
        self._caveats: set[str] = set()
        self._written_sites = 0
        self._sources: set[str] = set()
        self._neighbours = 1, 1
        cores = cores_per_rank(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
        self._header = Header(
            ranks.rank, ranks.world_size, str(torch.__version__), min_saving, cores, library_versions()
        )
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
        self.mirror = None if overrides.staging or local_path(self.location) else Mirror(self.location)
        local = stage(overrides.staging, self.location) if overrides.staging else Path(self.location)
        self.folder = RunFolder(self.mirror.local if self.mirror else local)
        self.journal = Journal(self.folder.journal(self.rank), self._header)
        if refusal:
            self.warn(f"{base} can't be written to ({refusal}), so files go to {self.location}.")

    def add(self, entry: Struct) -> None:
        self.journal.add(entry)

    def add_call_sites(self, sites: CallSites) -> None:
        added = sites.locations[self._written_sites :]
        sources = {file: text for file, text in sites.sources.items() if file not in self._sources}
        if added or sources:
            self.add(NewCallSites(added, sources))
            self._written_sites += len(added)
            self._sources.update(sources)

    def count_ranks(self) -> tuple[int, int]:
        """The ranks on this machine, and those on this rank's very cores. They join at their own pace."""
        try:
            self._neighbours = self.ranks.neighbours() or self._neighbours
        except RuntimeError as error:  # the store has gone
            pass_on_signals(error)
        return max(self._neighbours[0], int(os.environ.get("LOCAL_WORLD_SIZE") or 1)), self._neighbours[1]

    def count_cores(self) -> None:
        if self.ranks.world_size > 1 and (cores := cores_per_rank(*self.count_ranks())) != self._header.cores:
            self._header = replace(self._header, cores=cores)
            self.add(self._header)

    def warn(self, text: str) -> None:
        """A caveat that is also written to the log."""
        if text not in self._caveats and not self.rank:
            say(logging.WARNING, f"StallWatch: {plain(text)}")
        self.caveat(text)

    def caveat(self, text: str) -> None:
        if text not in self._caveats:
            self._caveats.add(text)
            self.add(Caveat(plain(text)))
