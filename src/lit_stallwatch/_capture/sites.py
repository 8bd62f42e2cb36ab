"""From a frame to the user's line that led to it."""

import linecache
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from itertools import islice
from types import FrameType
from typing import Any

from lit_stallwatch._capture.allow import allowed
from lit_stallwatch._model.run import Location

_LIBRARIES = frozenset(
    ("torch", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torchmetrics",
     "torchvision", "transformers", "accelerate", "lit_stallwatch")
)  # fmt: skip
_PLUMBING = ("torch._compile", "torch._dynamo.eval_frame", "torch._ops", "torch.overrides")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|torchinductor_|^<(frozen|eval_with_key)")
_STANDARD = sysconfig.get_paths()["stdlib"]
_MAX_LIBRARY_FRAMES = 12
_MAX_TEXT = 300
_OURS, _LIBRARY, _USER = range(3)

# Given the library frames behind a sync, innermost first: the user's line that asked for it earlier, if any.
Resolver = Callable[[list[FrameType]], Location | None]


class Sites:
    """Numbers the locations of one run. Made inside the call that starts the loop, such as `trainer.fit`."""

    def __init__(self) -> None:
        self.locations: list[Location] = []
        self.resolver: Resolver | None = None
        self._packages: set[str] = set()
        self._kinds: dict[str, int] = {}
        self._numbers: dict[Location, int] = {}
        self._known: dict[tuple[Any, ...], int] = {}
        self._starters: set[tuple[str, int]] = set()

    def adopt(self, owners: Iterable[Any]) -> None:
        """The packages of these objects are the user's own code, even where they are installed."""
        self._packages |= {type(owner).__module__.partition(".")[0] for owner in owners} - _LIBRARIES
        self._kinds.clear()

    def adopt_caller(self) -> None:
        """So is the package that has called us, unless it is only a progress bar."""
        frame: FrameType | None = sys._getframe()
        while frame and (package := _package(frame)) in ("lit_stallwatch", "tqdm", "rich"):
            frame = frame.f_back
        self._packages |= {package} - _LIBRARIES
        self._kinds.clear()

    def mark_start(self) -> None:
        """The user's line that is running now only starts the loop: no sync is its fault."""
        frame = self._walk(sys._getframe())[1]
        if frame:
            self._starters.add((frame.f_code.co_filename, frame.f_lineno))

    def find(self, frame: FrameType, op: str | None = None, region: str | None = None) -> int:
        library, user = self._walk(frame)
        asked = self.resolver(library) if self.resolver and library else None
        chain = [*library[:_MAX_LIBRARY_FRAMES], user] if user else library
        key = (
            op,
            region,
            allowed(),
            asked,
            *[(each.f_code.co_filename, each.f_lasti, each.f_lineno) for each in chain],
        )
        number = self._known.get(key)
        if number is None:
            location = self._describe(library, user or frame, asked, op, region)
            number = self._known[key] = self._numbers.setdefault(location, len(self.locations))
            if number == len(self.locations):
                self.locations.append(location)
        return number

    def user_line(self, frame: FrameType) -> Location:
        return line_of(self._walk(frame)[1] or frame)

    def _walk(self, frame: FrameType | None) -> tuple[list[FrameType], FrameType | None]:
        library = []
        while frame:
            kind = self._kinds.get(frame.f_code.co_filename)
            if kind is None:
                kind = self._kinds[frame.f_code.co_filename] = self._kind(frame)
            if kind == _USER:
                break
            if kind == _LIBRARY:
                library.append(frame)
            frame = frame.f_back
        return library, frame

    def _kind(self, frame: FrameType) -> int:
        package, file = _package(frame), frame.f_code.co_filename
        if package == "lit_stallwatch":
            return _USER if file.endswith("_demo.py") else _OURS
        if frame.f_globals.get("__name__") in _PLUMBING:
            return _OURS
        if package in self._packages and not file.startswith(("<eval_with_key", "<frozen")):
            return _USER
        return _LIBRARY if package in _LIBRARIES or _INSTALLED.search(file) or file.startswith(_STANDARD) else _USER

    def _describe(
        self, library: list[FrameType], user: FrameType, asked: Location | None, op: str | None, region: str | None
    ) -> Location:
        line = asked or line_of(user)
        frames = tuple(
            f"{_module_path(frame)}:{frame.f_lineno} in {frame.f_code.co_name}"
            for frame in library[:_MAX_LIBRARY_FRAMES]
        )
        in_step = bool(asked) or (user.f_code.co_filename, user.f_lineno) not in self._starters
        return Location(
            line.file, line.line, line.text, line.expression, line.function, frames, in_step, region, op, allowed()
        )


def line_of(frame: FrameType) -> Location:
    code, number = frame.f_code, frame.f_lineno or 0
    line = linecache.getline(code.co_filename, number, frame.f_globals)
    expression = None
    if hasattr(code, "co_positions") and frame.f_lasti >= 0:
        first, last, start, end = next(islice(code.co_positions(), frame.f_lasti // 2, None), (None,) * 4)
        if first == last == number and start is not None:
            expression = line.encode(errors="replace")[start:end].decode(errors="replace")[:_MAX_TEXT] or None
    text = _printable(line.strip()[:_MAX_TEXT]) or None
    return Location(_printable(_cell_name(code.co_filename)), number, text, expression, code.co_name)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _module_path(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__")).replace(".", "/")
    return f"{module}/__init__.py" if frame.f_code.co_filename.endswith("__init__.py") else f"{module}.py"


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _cell_name(file: str) -> str:
    """A notebook's cell runs from a temporary file, whose name says nothing to its author."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell.compile.format_code_name(file) if shell and hasattr(shell.compile, "format_code_name") else None
    return " ".join(name) if name else file
