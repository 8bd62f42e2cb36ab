"""Notices when the user touches `request-window`. The file is left there, so that every rank sees it."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from lit_stallwatch._store.remote import Mirror

_LOCAL_POLL_S, _REMOTE_POLL_S = 0.25, 2.0


class WindowRequests:
    def __init__(self, path: Path, mirror: Mirror | None) -> None:
        self._path, self._mirror = path, mirror
        self._seen: object = None
        self._latest: object = None
        self._poll_at = 0.0
        self._poller: threading.Thread | None = None
        if not mirror:
            self._look()
            self._seen = self._latest

    def arrived(self) -> bool:
        """Returns True once for each touch of the file. It never waits for a remote file system."""
        if (now := time.monotonic()) > self._poll_at and not (self._poller and self._poller.is_alive()):
            self._poll_at = now + (_REMOTE_POLL_S if self._mirror else _LOCAL_POLL_S)
            if self._mirror:
                self._poller = threading.Thread(target=self._look, name="stallwatch-requests", daemon=True)
                self._poller.start()
            else:
                self._look()
        before, self._seen = self._seen, self._latest
        return self._seen not in (before, None)

    def _look(self) -> None:
        if self._mirror:
            with suppress(Exception):  # each file system has its own errors, and the next poll may get through
                self._latest = self._mirror.stamp(self._path)
        else:
            with suppress(FileNotFoundError, PermissionError):
                self._latest = self._path.stat().st_mtime_ns
