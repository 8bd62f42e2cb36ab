"""The end of a command line that names a script: `(SCRIPT | -m MODULE) [ARG...]`."""

import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from lit_stallwatch._config import OFF_SWITCH, switched_off
from lit_stallwatch._errors import StallWatchError


def add_script(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARG...]"
    parser.allow_abbrev = False  # or one of the script's own flags could be taken for the start of two of ours
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="a module to run, as with `python -m`")
    parser.add_argument("script", nargs=REMAINDER, metavar="SCRIPT", help="whatever follows it is the script's")


def script_of(arguments: Namespace) -> list[str]:
    """Python's arguments."""
    script: list[str] = arguments.script
    if arguments.module:
        return ["-m", *arguments.module, *script]
    script = script[1:] if script[:1] == ["--"] else script
    if not script:
        raise StallWatchError(f"Name a script, as in `stallwatch {arguments.command} train.py`.")
    if not Path(script[0]).exists():
        hint = f" Leave out `{script[0]}`: the script follows at once." if script[0].startswith("python") else ""
        hint = " Use `torchrun ... -m lit_stallwatch run train.py`." if script[0] == "torchrun" else hint
        raise StallWatchError(f"There is no script {script[0]}.{hint}")
    return script


def require_containment(what: str) -> None:
    """`what` is going to cut the script short."""
    if sys.platform == "win32":
        raise StallWatchError(f"{what} needs Linux or macOS, to be sure of keeping your files as they are.")
    if switched_off():
        raise StallWatchError(f"{what} can't count steps while {OFF_SWITCH} is set.")
