"""What a command asks of the script's processes. It travels in their environment."""

import json
import os
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "STALLWATCH_RUN"  # startup/sitecustomize.py reads it
_STARTUP = Path(__file__).parent / "startup"
_WOULD_HIDE_US = ("-E", "-I", "-S")  # with these, Python would not load our `sitecustomize`


def _new_scratch() -> str:
    return str(Path(tempfile.gettempdir()) / f"stallwatch-{os.urandom(8).hex()}")


@dataclass(frozen=True)
class Request:
    options: dict[str, Any]  # of `Options`
    steps: int | None = None  # the training steps after which the script is stopped
    trial: dict[str, Any] | None = None  # under `tune`: the `checks`, `enough_s` and `other_dropout` of `Trials.run`
    scratch: str = field(default_factory=_new_scratch)  # a folder that the processes share, made once it is needed
    folder: str = field(default_factory=os.getcwd)  # that the command was given in
    python: str = sys.prefix  # a script may start another Python, which is left alone
    began: float = field(default_factory=time.time)
    root: int | None = None  # the id of the script's first process. That process fills it in for its children

    def environment(self) -> dict[str, str]:
        paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), VARIABLE: self.as_json()}

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def in_root(self) -> bool:
        return self.root == os.getpid()

    def mark(self, name: str) -> None:
        """Leaves word for the script's other processes."""
        Path(self.scratch).mkdir(mode=0o700, exist_ok=True)
        Path(self.scratch, name).touch()

    def is_marked(self, name: str) -> bool:
        return Path(self.scratch, name).exists()


def python_flags() -> list[str]:
    return sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]


def python_command(script: list[str]) -> list[str]:
    """This Python, with the flags that it was given, such as the `-u` of torchrun."""
    flags = python_flags()
    if flags and flags[-1].startswith("-") and flags[-1][-1] in "mc":  # it named us, and may end a group: `-um`
        flags[-1] = flags[-1][:-1]
    return [sys.executable, *(flag for flag in flags if flag not in ("-", *_WOULD_HIDE_US)), *script]
