"""The `stallwatch` command. Exit status: 0 done, 1 a gate failed, 2 bad input. `run` exits as its script does."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from lit_stallwatch._console import tell
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._version import __version__

# Only the one that is named is imported: `run` must not load NumPy or torch before its script does.
COMMANDS = {
    "run": "run a script as it is, and say why it is slow",
    "tune": "try fixes on a script, and write a patch of those that pay",
    "verify": "say whether your change is faster, and still the same training",
    "analyze": "analyse torch.profiler traces, or a StallWatch run's folder",
    "compare": "show what changed between two runs, reports or traces",
    "demo": "train a small job with planted stalls, and show what was found",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StallWatchError(f"{message}. See `{self.prog} --help`.")


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="stallwatch", description="Finds what stalls a PyTorch job, and what fixing it would save.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name in argv[:1]:
            module = import_module(f"lit_stallwatch._commands.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        arguments = _parser(argv).parse_args(argv)
        return int(arguments.main(arguments))
    except (StallWatchError, OSError) as error:
        tell(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
