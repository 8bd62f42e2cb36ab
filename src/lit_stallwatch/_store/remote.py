"""Supports a run folder on a remote file system. The run writes to a local folder, which is copied there."""

import glob
import shutil
import tempfile
from pathlib import Path

import fsspec

from lit_stallwatch._store.folder import RECORDS, run_names

# The keys of a file's info that change when it is written. Each file system has its own names for them.
_CHANGE_KEYS = ("mtime", "created", "LastModified", "last_modified", "updated", "size")


def local_path(location: str) -> Path | None:
    """Returns the location as a local path, or None if it is on a remote file system."""
    protocol, path = fsspec.core.split_protocol(location)
    return Path(path).expanduser().absolute() if protocol in (None, "file", "local") else None


def claim_remote(base: str) -> str:
    """Reserves a remote folder for a new run, and returns its URL."""
    files, root = fsspec.core.url_to_fs(base)
    present = [path.split("/")[-2] for path in files.glob(f"{glob.escape(root)}/run_*/{RECORDS}")]
    candidates = (f"{base.rstrip('/')}/{name}".rstrip("/") for name in run_names(present))
    location = next(location for location in candidates if not files.exists(f"{location}/{RECORDS}"))
    files.makedirs(f"{location}/{RECORDS}", exist_ok=True)
    files.pipe_file(f"{location}/{RECORDS}/claimed", b"")  # object stores have no empty folders
    return location


class Mirror:
    """A local folder, by default a new temporary one, whose files are copied to a remote one."""

    def __init__(self, location: str, local: Path | None = None) -> None:
        self.local = local or Path(tempfile.mkdtemp(prefix="stallwatch-"))
        self._files, self._root = fsspec.core.url_to_fs(location)
        self._copied: dict[Path, tuple[int, int]] = {}

    def upload(self) -> None:
        for path in sorted(self.local.rglob("[!.]*")):
            if not path.is_file() or (path.parent.name == RECORDS and ".json" in path.name):
                continue  # a trace is uploaded only once it has been compressed
            if self._copied.get(path) != (version := _version(path)):
                self._files.makedirs(self._remote(path).rpartition("/")[0], exist_ok=True)
                self._files.put_file(str(path), self._remote(path))
                self._copied[path] = version

    def remove(self) -> None:
        """Uploads what is left, and deletes the local folder.

        If the upload fails, the folder stays, as the only copy.
        """
        self.upload()
        shutil.rmtree(self.local)

    def restore(self) -> None:
        """Downloads the files again after `remove`, for a run that continues, as with a test after a fit."""
        if self.local.exists():
            return
        self.local.mkdir(mode=0o700)
        for path in self._copied:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._remote(path), str(path))
            self._copied[path] = _version(path)

    def stamp(self, path: Path) -> object:
        """Returns a value that changes whenever the remote file is written. It raises if there is no such file."""
        self._files.invalidate_cache(self._root)
        info = self._files.info(self._remote(path))
        return [info.get(key) for key in _CHANGE_KEYS]

    def _remote(self, path: Path) -> str:
        return f"{self._root}/{path.relative_to(self.local).as_posix()}"


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
