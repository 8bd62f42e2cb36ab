"""What a command prints."""

import errno
import os
import sys
from typing import TextIO

from lit_stallwatch._words import plain


def show(text: str, *, as_utf8: bool = False) -> None:
    """The command's result."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8" if as_utf8 else None, errors="backslashreplace")
    write(text, sys.stdout)


def tell(message: str) -> None:
    write(f"stallwatch: {plain(message)}", sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """A reader that has gone, such as `head` or a closed terminal, changes nothing about the exit status."""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
