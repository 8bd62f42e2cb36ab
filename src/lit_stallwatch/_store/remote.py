"""A run folder on a remote file system: the run works in a local one, which is copied there."""

import tempfile
from pathlib import Path

import fsspec

from lit_stallwatch._store.folder import RECORDS, run_names


def local_path(location: str) -> Path | None:
    protocol, path = fsspec.core.split_protocol(location)
    return Path(path).expanduser().absolute() if protocol in (None, "file", "local") else None


def claim_remote(base: str) -> str:
    files, _ = fsspec.core.url_to_fs(base)
    candidates = (f"{base.rstrip('/')}/{name}".rstrip("/") for name in run_names())
    location = next(location for location in candidates if not files.exists(f"{location}/{RECORDS}"))
    files.makedirs(f"{location}/{RECORDS}", exist_ok=True)
    files.pipe_file(f"{location}/{RECORDS}/claimed", b"")  # object stores have no empty folders
    return location


class Mirror:
    def __init__(self, location: str) -> None:
        self.local = Path(tempfile.mkdtemp(prefix="stallwatch-"))
        self._files, self._root = fsspec.core.url_to_fs(location)
        self._copied: dict[Path, tuple[int, int]] = {}

    def upload(self) -> None:
        for path in sorted(self.local.rglob("[!.]*")):
            if not path.is_file() or (path.parent.name == RECORDS and ".json" in path.name):
                continue  # a trace is uploaded once it has been packed
            status = path.stat()
            if self._copied.get(path) != (version := (status.st_size, status.st_mtime_ns)):
                target = f"{self._root}/{path.relative_to(self.local).as_posix()}"
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._files.put_file(str(path), target)
                self._copied[path] = version
