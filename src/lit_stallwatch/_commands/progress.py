"""Shows how far a long file has been read."""

import time
from pathlib import Path

from lit_stallwatch._console import tell


class Progress:
    """Silent for what takes less than a second."""

    def __init__(self) -> None:
        self._next = time.monotonic() + 1.0

    def __call__(self, path: Path, done: float) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + 2.0
            tell(f"reading {path.name}: {done:.0%}")
