"""The simplest commands on files, done in Python, so that they use the cut run's view where there is no overlay."""

import os
import re
import shutil
import sys

_OPTIONS = {"mkdir": "pv", "rm": "rRfv", "cp": "rRafpv", "mv": "fv", "touch": ""}  # that each obeys, or can ignore


def commands() -> dict[str, list[str]]:
    return {name: [sys.executable, "-c", f"import {__name__} as it; it.main()", name] for name in _OPTIONS}


def can_do(words: list[str]) -> bool:
    """`words` are a command's, which finds its program on the PATH."""
    options = (word for word in words[1:] if word.startswith("-"))
    return words[0] in _OPTIONS and all(re.fullmatch(f"-[-{_OPTIONS[words[0]]}]*", each) for each in options)


def main() -> None:
    name, *arguments = sys.argv[1:]
    if not can_do([name, *arguments]):
        sys.exit(f"{name}: StallWatch can't keep this command's writes aside")
    options = "".join(word for word in arguments if word.startswith("-"))
    paths = [word for word in arguments if not word.startswith("-")]
    target = paths.pop() if name in ("cp", "mv") else ""
    try:
        for path in paths:
            _do(name, options, path, target)
    except OSError as error:
        sys.exit(f"{name}: {error}")


def _do(name: str, options: str, path: str, target: str) -> None:
    is_whole_folder = os.path.isdir(path) and not os.path.islink(path) and bool(re.search("[rRa]", options))
    if os.path.isdir(target):
        target = os.path.join(target, os.path.basename(path.rstrip("/")))
    match name:
        case "mkdir":
            os.makedirs(path, exist_ok=True) if "p" in options else os.mkdir(path)
        case "rm" if is_whole_folder:
            shutil.rmtree(path)
        case "rm" if os.path.lexists(path) or "f" not in options:
            os.remove(path)
        case "cp" if is_whole_folder:
            shutil.copytree(path, target, symlinks=True, dirs_exist_ok=True)
        case "cp":
            shutil.copy(path, target)
        case "mv":
            os.replace(path, target)
        case "touch":
            open(path, "a").close()
            os.utime(path)
