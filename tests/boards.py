"""A real `tensorboard` process on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from clocks import eventually

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# If pytest is killed, no `finally` runs. Its end of the pipe closes all the same, and the group then ends itself.
_UNTIL_STDIN_CLOSES = """
import os, signal, threading
threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
from tensorboard.main import run_main
run_main()
"""


@contextmanager
def tensorboard(logdir, *options):
    """Gives its URL. It has a process group of its own, as the Profiler tab forks children that would outlive it."""
    command = [sys.executable, "-c", _UNTIL_STDIN_CLOSES, "--logdir", str(logdir), "--host=127.0.0.1", "--port=0"]
    command += ["--load_fast=false", *options]
    with (
        tempfile.NamedTemporaryFile() as log,  # a pipe that nobody reads would fill up and block it
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, start_new_session=True) as process,
    ):

        def announced():
            said = Path(log.name).read_text()
            assert process.poll() is None, said
            return re.search(r"(http://127\.0\.0\.1:\S+)\s", said)

        try:
            yield eventually(announced)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def get(url):
    with _DIRECT.open(url, timeout=300) as response:
        return json.load(response)
