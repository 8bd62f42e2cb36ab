"""Gives a trial a terminal of its own, where the script would have had one. Its output goes to a log."""

import fcntl
import os
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL
from typing import Any, BinaryIO

_ENDS_OF_INPUT = b"\x04" * 100  # each answers one prompt, which would otherwise wait for ever
_READ_BYTES = 1 << 16
_LAST_OUTPUT_S = 1.0  # a limit on the wait for the last output, once the trial's processes have ended


@contextmanager
def streams_into(log: BinaryIO) -> Iterator[dict[str, Any]]:
    """The options for `Popen`. The trial has its own session, as Ctrl-C would make the script save its model."""
    if (users := next(filter(os.isatty, range(3)), None)) is None:
        yield {"stdin": DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
        return
    ours, its = os.openpty()
    fcntl.ioctl(its, termios.TIOCSWINSZ, fcntl.ioctl(users, termios.TIOCGWINSZ, bytes(8)))
    os.write(ours, _ENDS_OF_INPUT)
    copying = threading.Thread(target=_copy, args=(ours, log), daemon=True)
    copying.start()
    try:
        yield {"stdin": its, "stdout": its, "stderr": its, "start_new_session": True, "preexec_fn": _take_terminal}
    finally:
        os.close(its)
        copying.join(_LAST_OUTPUT_S)


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _copy(terminal: int, log: BinaryIO) -> None:
    with suppress(OSError, ValueError):  # as the other end closes
        while output := os.read(terminal, _READ_BYTES):
            log.write(output)
    os.close(terminal)
