"""A run folder on a remote file system: the run works in a local one, which is copied there."""

import glob
import shutil
import tempfile
from pathlib import Path

import fsspec

from lit_stallwatch._store.folder import RECORDS, run_names

_STAMPS = ("mtime", "created", "LastModified", "last_modified", "updated", "size")  # as file systems name them


def local_path(location: str) -> Path | None:
    protocol, path = fsspec.core.split_protocol(location)
    return Path(path).expanduser().absolute() if protocol in (None, "file", "local") else None


def claim_remote(base: str) -> str:
    files, root = fsspec.core.url_to_fs(base)
    present = [path.split("/")[-2] for path in files.glob(f"{glob.escape(root)}/run_*/{RECORDS}")]
    candidates = (f"{base.rstrip('/')}/{name}".rstrip("/") for name in run_names(present))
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
            if self._copied.get(path) != (version := _version(path)):
                self._files.makedirs(self._remote(path).rpartition("/")[0], exist_ok=True)
                self._files.put_file(str(path), self._remote(path))
                self._copied[path] = version

    def remove(self) -> None:
        """Once all has been uploaded. If that fails, the local folder is the only copy, and stays."""
        self.upload()
        shutil.rmtree(self.local)

    def restore(self) -> None:
        """For a run that goes on, as with a test after a fit."""
        if self.local.exists():
            return
        self.local.mkdir(mode=0o700)
        for path in self._copied:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._remote(path), str(path))
            self._copied[path] = _version(path)

    def stamp(self, path: Path) -> object:
        """What changes when the remote file is written, or None if there is none."""
        self._files.invalidate_cache(self._root)
        try:
            info = self._files.info(self._remote(path))
        except FileNotFoundError:
            return None
        return [info.get(key) for key in _STAMPS]

    def _remote(self, path: Path) -> str:
        return f"{self._root}/{path.relative_to(self.local).as_posix()}"


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
