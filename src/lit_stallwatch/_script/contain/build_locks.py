"""torch holds a file while it builds an extension. One that a killed run left in the cache would hang later jobs."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_stallwatch._script.request import Request
from lit_stallwatch._torch.patches import Original, patch

_TAKEN = "build-locks"  # for `Request.mark`


def sign_locks(request: Request) -> None:
    """In the run's processes."""

    def acquire(try_acquire: Original, baton: Any) -> Any:
        if has_it := try_acquire(baton):
            request.mark(_TAKEN, str(lock := Path(baton.lock_file_path).absolute()))
            lock.write_text(request.scratch)
        return has_it

    patch("torch.utils.file_baton:FileBaton.try_acquire", acquire)


def release_locks(request: Request) -> None:
    """Once those have ended. Another job may hold one by now."""
    for lock in map(Path, request.notes(_TAKEN)):
        with suppress(OSError):
            if lock.read_text() == request.scratch:
                lock.unlink()
