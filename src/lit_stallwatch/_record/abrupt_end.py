"""Has the run reported if its process ends abruptly: by a signal, a crash, `os._exit` or `exec`.

No code of ours runs in the process then. So a shell waits on a pipe, which the system closes however the process ends,
and starts the analysis if a stage was under way. The job's signals and exit status are left alone.
"""

import logging
import os
import shlex
import subprocess
from contextlib import ExitStack, suppress

import msgspec

from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.own_python import own_python
from lit_stallwatch._record.reporting.log import logger
from lit_stallwatch._store.last_steps import LastSteps
from lit_stallwatch._torch.patches import process_lock
from lit_stallwatch._words import plain
from lit_stallwatch._worker import AbandonedRun

# It goes into the background, as a child of the job's would hold up a loop of `os.wait()`. Each message is two lines,
# and the last message counts. A scheduler sends its signals to every process of a job.
_WAIT = """
trap '' TERM USR1 USR2
exec 3<&0
{
    while read -r first && read -r second; do notice=$first run=$second; done <&3
    [ -n "$run" ] || exit
    [ -z "$notice" ] || printf '%s\\n' "$notice" >&2
    exec "$@" "$run"
} &
"""
_NO_STAGE = b"\n\n"


class WaitingShell:
    """One waiting shell. Later stages use it again, as not every container clears ended processes away."""

    def __init__(self) -> None:
        self.is_busy, self.last_steps = False, LastSteps()
        with ExitStack() as undo:
            undo.callback(os.close, self.last_steps.file)
            # The reading end stays open here too, so that a write can never bring the job a SIGPIPE.
            reader, self.pipe = os.pipe()
            undo.callback(os.close, reader)
            undo.callback(os.close, self.pipe)
            os.set_blocking(self.pipe, False)
            command, environment = own_python("report_abandoned")
            subprocess.run(
                ["/bin/sh", "-c", _WAIT, "stallwatch", *command],
                stdin=reader,
                stdout=self.last_steps.file,
                env=environment,
                start_new_session=True,  # so that a signal to the job's group spares it
                check=True,
            )
            self._close, self._opened = undo.pop_all().close, os.fstat(self.pipe)

    @property
    def is_connected(self) -> bool:
        """The job may have closed all its descriptors, and have opened a file of its own under that number."""
        with suppress(OSError):
            return self in _shells and os.path.samestat(os.fstat(self.pipe), self._opened)
        return False

    def dismiss(self) -> None:
        """The stage has been reported."""
        with suppress(BlockingIOError):  # the shell has been killed, and the pipe has filled up since
            if self.is_connected:
                os.write(self.pipe, _NO_STAGE)
        self.is_busy = False

    def close(self) -> None:
        if self.is_connected:
            self._close()


_shells: list[WaitingShell] = []


def shell_for(output: RunOutput, steps: int) -> WaitingShell | None:
    """For a stage that begins after that many of the run's `steps`. None where no shell can be started."""
    if os.name != "posix":
        return None
    notice = (
        f"StallWatch: process {os.getpid()} ended abruptly. If no summary follows, "
        f"run `stallwatch analyze {shlex.quote(output.location)}`."
    )
    notice = plain(notice).replace("\n", " ") if not output.rank and logger.isEnabledFor(logging.WARNING) else ""
    folder, location = os.fsencode(output.folder.path), os.fsencode(output.location)
    run = AbandonedRun(folder, location, bool(output.mirror), output.rank, logger.isEnabledFor(logging.INFO))
    with process_lock(), suppress(OSError, subprocess.SubprocessError):
        if not (shell := next((each for each in _shells if not each.is_busy and each.is_connected), None)):
            _shells.append(shell := WaitingShell())
        shell.is_busy = True
        shell.last_steps.count_from(steps)
        os.write(shell.pipe, b"%s\n%s\n" % (notice.encode(errors="replace"), msgspec.json.encode(run)))
        return shell
    return None


def pipes() -> list[int]:
    """An analysis holds these open, so that it has ended before a shell's begins, and can't overwrite that."""
    return [each.pipe for each in _shells if each.is_connected]


def _close_in_child() -> None:
    """Or the shell would wait for the child's end too."""
    for each in _shells:
        each.close()
    _shells.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
