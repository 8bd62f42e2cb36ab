"""Holds back other programs' uploads. Each such program gets a stand-in that comes first on the run's PATH."""

import os
import re
import shutil
import sys
from itertools import pairwise
from pathlib import Path

from lit_stallwatch._script.contain.publishing import publishes

_COPIERS = ("aws", "azcopy", "gcloud", "gsutil", "mc", "rclone", "rsync", "s3cmd", "s5cmd", "scp")
_PUBLISHING_SUBCOMMANDS = {
    "git": {"push"},
    "dvc": {"push"},
    "docker": {"push"},
    "hf": {"upload"},
    "huggingface-cli": {"upload"},
}
_WRITING_SUBCOMMAND = re.compile(r"(rm|mv|mb|rb|del|delete|purge|remove|move|put|create|upload)(-.*)?")
_READING_SUBCOMMANDS = {"ls", "cat", "du", "stat"}
_REMOTE = re.compile(r"[^/]+:.*")
_METHOD = re.compile(r" (?:-\w*X|--request|--method)[ =]?(\w+)")
_BODY_OPTIONS = {
    "curl": re.compile(r" (-[a-zA-Z]*[dF]|--data|--form|--json)|(?P<put> -[a-zA-Z]*T| --upload-file)"),
    "wget": re.compile(r" --(post|body)-(data|file)"),
}


def commands(notes: Path) -> dict[str, list[str]]:
    """The command for each that is installed. What it holds back is added to `notes`, a line for each."""
    code = f"import sys; sys.path[0] = {str(Path(__file__).parents[3])!a}; import {__name__} as it; it.main()"
    installed = {name: shutil.which(name) for name in (*_COPIERS, *_PUBLISHING_SUBCOMMANDS, *_BODY_OPTIONS)}
    return {name: [sys.executable, "-S", "-c", code, str(notes), path] for name, path in installed.items() if path}


def main() -> None:
    notes, program, *arguments = sys.argv[1:]
    if not uploads(name := Path(program).name, arguments):
        os.execv(program, [program, *arguments])
    with Path(notes).open("a") as file:
        file.write(f"an upload by {name}\n")


def uploads(program: str, arguments: list[str]) -> bool:
    if program in _PUBLISHING_SUBCOMMANDS:
        return not _PUBLISHING_SUBCOMMANDS[program].isdisjoint(arguments)
    if program in _BODY_OPTIONS:
        line = " ".join(["", *arguments])
        given, sends = _METHOD.search(line), _BODY_OPTIONS[program].search(line)
        method = given[1] if given else "GET" if not sends else "PUT" if sends.lastgroup == "put" else "POST"
        return any(publishes(method, url) for url in [each for each in arguments if "://" in each] or [""])
    words = [each for each in arguments if not each.startswith("-")]
    if any(map(_WRITING_SUBCOMMAND.fullmatch, words)):
        return True
    paths = [word for before, word in pairwise(["", *arguments]) if word in words and not before.startswith("--")]
    targets = paths[-1:] + words[-1:]  # what follows an option may be its value, or not
    return _READING_SUBCOMMANDS.isdisjoint(words) and any(map(_REMOTE.fullmatch, targets))
