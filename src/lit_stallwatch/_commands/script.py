"""The end of a command line that names a script: `(SCRIPT | -m MODULE | COMMAND) [ARG...]`."""

import os
import re
import shutil
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from lit_stallwatch._config import OFF_SWITCH, switched_off
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._words import listed

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_HARMLESS_FLAGS = ["-u", "-B", "-O", "-OO"]  # others, such as -I, would keep StallWatch and its guards out
_LONGEST_LINE_BYTES = 4096


def add_script(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] (SCRIPT | -m MODULE | COMMAND) [ARG...]"
    parser.allow_abbrev = False  # or one of the script's own flags could be taken for the start of two of ours
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="a module to run, as with `python -m`")
    parser.add_argument("script", nargs=REMAINDER, metavar="SCRIPT", help="or python, torchrun and the like, as usual")


def script_of(arguments: Namespace) -> list[str]:
    """Python's arguments."""
    script: list[str] = arguments.script
    if arguments.module:
        return ["-m", *arguments.module, *script]
    script = script[1:] if script[:1] == ["--"] else script
    if not script:
        raise StallWatchError(f"Name a script, as in `stallwatch {arguments.command} train.py`.")
    is_here = Path(script[0]).is_file() or Path(script[0], "__main__.py").is_file()
    if not (path := script[0] if is_here else shutil.which(script[0])):
        raise StallWatchError(f"There is no script or command {script[0]}.")
    if _PYTHON.fullmatch(Path(path).name):
        return _arguments_of_python(path, script[1:])
    if not _is_python_program(Path(path), is_on_path=path != script[0]):
        raise StallWatchError(
            f"{script[0]} is not a program of this Python, {sys.executable}. Put `stallwatch {arguments.command}` "
            "just before the Python command that it starts."
        )
    return [path, *script[1:]]


def _arguments_of_python(python: str, arguments: list[str]) -> list[str]:
    if not Path(python).parent.samefile(Path(sys.executable).parent):
        raise StallWatchError(f"{python} is another Python than StallWatch's, {sys.executable}. Install it there.")
    first = next((word for word in arguments if word not in _HARMLESS_FLAGS), None)
    if not first or (first.startswith("-") and first != "-m"):
        raise StallWatchError(f"After `python`, give a script or -m. Only {listed(_HARMLESS_FLAGS, 4)} may come first.")
    if first != "-m" and not Path(first).exists():
        raise StallWatchError(f"There is no script {first}.")
    return arguments


def _is_python_program(path: Path, *, is_on_path: bool) -> bool:
    """An installed command, such as torchrun, names its Python in its first two lines."""
    if not path.is_file() or path.suffix == ".py":
        return True
    with path.open("rb") as file:
        start = file.readline(_LONGEST_LINE_BYTES) + file.readline(_LONGEST_LINE_BYTES)
    if is_on_path:
        return os.fsencode(Path(sys.executable).with_name("python")) in start
    return path.suffix != ".sh" and (not start.startswith(b"#!") or b"python" in start.partition(b"\n")[0])


def require_containment(what: str) -> None:
    """`what` is going to cut the script short."""
    if sys.platform == "win32":
        raise StallWatchError(f"{what} needs Linux or macOS, to be sure of keeping your files as they are.")
    if switched_off():
        raise StallWatchError(f"{what} can't count steps while {OFF_SWITCH} is set.")
