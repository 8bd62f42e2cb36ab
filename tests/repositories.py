"""Small git repositories, in the current folder."""

import subprocess
from pathlib import Path


def git(*words, **options):
    who = "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"
    return subprocess.run(["git", *who, *words], check=True, capture_output=True, **options).stdout


def write(files):
    """None removes a file."""
    for name, content in files.items():
        if content is None:
            Path(name).unlink()
        else:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def commit(files):
    git("init")
    write(files)
    git("add", "-A")
    git("commit", "-m", "A change")
