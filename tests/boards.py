"""A real `tensorboard` process on loopback."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def tensorboard(logdir, *options):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logdir), "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, "--load_fast=false", *options], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stderr if (match := re.search(r"http://127\.0\.0\.1:\S+", line)))
        finally:
            process.kill()


def get(url):
    with _DIRECT.open(url, timeout=60) as response:
        return json.load(response)


def eventually(action):
    deadline = time.monotonic() + 90
    while not (result := action()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result
