"""From a frame to the user's line that led to it."""

import math
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Protocol

from msgspec.structs import replace

from lit_stallwatch._installed import is_installed
from lit_stallwatch._model.journal import CallSite, LibrarySource, Operand
from lit_stallwatch._model.samples import Line
from lit_stallwatch._record.allow import allowed
from lit_stallwatch._record.source_lines import source_line, source_lines
from lit_stallwatch._torch import versions

_LIBRARIES = frozenset(
    ("torch", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torchmetrics",
     "torchvision", "transformers", "accelerate", "lit_stallwatch", "timm", "peft", "trl", "diffusers", "torchaudio",
     "torch_geometric", "sentence_transformers", "deepspeed")
)  # fmt: skip
_PLUMBING = (
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch._ops",
    "torch.overrides",
    "lightning_utilities.core.apply_func",
)
_NEVER_SHOWN = ("torch", *sys.stdlib_module_names)
_GENERATED = re.compile(r"torchinductor_|^<(frozen|eval_with_key)")
_MAX_LIBRARY_FRAMES = 12
_MAX_LINE_CHARACTERS = 300
_MAX_FILE_CHARACTERS = 500_000  # some 12,000 lines, which LibCST parses in about two seconds
_MAX_OPERANDS_PER_CALL = 16
_OURS, _LIBRARY, _USER = range(3)


class Resolver(Protocol):
    """Leads the syncs that a framework makes on the user's behalf back to the line that asked for them."""

    def follow(self, on: bool) -> None:
        """Told when syncs start and stop being counted."""

    def resolve(self, library: list[FrameType]) -> CallSite | None:
        """Given the library frames behind a sync, innermost first."""


class CallSites:
    """Numbers the call sites of one run. Made inside the call that starts the loop, such as `trainer.fit`."""

    def __init__(self) -> None:
        self.locations: list[CallSite] = []
        self.sources: dict[str, str] = {}  # of the user's files that sync
        self.resolver: Resolver | None = None
        self._packages: set[str] = set()
        self._kinds: dict[str, int] = {}
        self._numbers: dict[CallSite, int] = {}
        self._known: dict[tuple[Any, ...], int] = {}
        self._operands: dict[tuple[Any, ...], tuple[Operand, ...]] = {}  # by call
        self._calls: dict[int, tuple[Any, ...]] = {}  # by location
        self._paths: dict[str, str] = {}  # by the name that a file is shown under
        self._starters: set[tuple[str, int]] = set()

    def adopt(self, owners: Iterable[Any]) -> None:
        """The packages of these objects are the user's own code, even where they are installed."""
        for owner in owners:
            self.adopt_package(type(owner).__module__.partition(".")[0])

    def adopt_package(self, package: str) -> None:
        self._packages |= {package} - _LIBRARIES
        self._kinds.clear()

    def adopt_caller(self) -> None:
        """The package that has called us is the user's own code too, unless it is only a progress bar."""
        frame: FrameType | None = sys._getframe()
        while frame and (package := _package(frame)) in ("lit_stallwatch", "tqdm", "rich"):
            frame = frame.f_back
        self.adopt_package(package)

    def mark_start(self) -> None:
        """The user's line that is running now only starts the loop: no sync is its fault."""
        frame = self._walk(sys._getframe())[1]
        while frame:  # nor that of the lines that led to it
            self._starters.add((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back

    def note_operand(self, frame: FrameType, operand: Operand) -> None:
        """What the call that `frame` is making has been given. Its later locations include that."""
        call = _call_of(*self._walk(frame))
        known = self._operands.get(call, ())
        if operand not in known and len(known) < _MAX_OPERANDS_PER_CALL:
            self._operands[call] = (*known, operand)

    def find(self, frame: FrameType, op: str | None = None, region: str | None = None) -> int:
        library, user = self._walk(frame)
        asked = self.resolver.resolve(library) if self.resolver and library else None
        call = _call_of(library, user)
        operands = self._operands.get(call, ())
        frames = [(each.f_code.co_filename, each.f_lasti, each.f_lineno) for each in _chain(library, user)]
        key = (op, region, allowed(), asked, operands, *frames)
        number = self._known.get(key)
        if number is None:
            location = self._describe(library, user or frame, asked)
            number = self._number(replace(location, region=region, op=op, allowed=allowed(), operands=operands))
            self._known[key], self._calls[number] = number, call
        return number

    def find_sync(self, frame: FrameType, op: str | None, operand: Operand | None, region: str | None = None) -> int:
        """As `find`, and keeps what an edit of that call needs: its tensor, if that is known, and its file."""
        if operand:
            self.note_operand(frame, operand)
        self.keep_source(number := self.find(frame, op, region))
        return number

    def with_all_operands(self, number: int) -> int:
        return self._number(replace(self.locations[number], operands=self._operands.get(self._calls[number], ())))

    def keep_source(self, number: int) -> None:
        """Edits are worked out later, and perhaps elsewhere, from the file as it is now."""
        file = self.locations[number].file
        if (path := self._paths.pop(file, None)) and (text := self.source_of(path)[1]):
            self.sources.setdefault(file, text)

    def source_of(self, path: str) -> tuple[str, str | None]:
        """The name that a file is shown under, and its text unless that is too long."""
        text = _printable("".join(source_lines(path)))
        return _printable(_cell_name(path)), text if 0 < len(text) <= _MAX_FILE_CHARACTERS else None

    def number_line(self, frame: FrameType, line: int | None = None) -> int:
        """The location of the user's innermost line, whatever it calls; -1 if that only started the loop."""
        user = self._walk(frame)[1]
        if not user or (user.f_code.co_filename, user.f_lineno) in self._starters:
            return -1
        key = (user.f_code.co_filename, line if line and user is frame else user.f_lineno)
        if key not in self._known:
            self._known[key] = self._number(self.line_at(user.f_code, key[1], user.f_globals))
        return self._known[key]

    def number_lines(self, frame: FrameType) -> list[int]:
        """The locations of all the user's lines that led to the frame, innermost first."""
        found, user = [], self._walk(frame)[1]
        while user and (location := self.number_line(user)) >= 0:
            found.append(location)
            user = self._walk(user.f_back)[1]
        return found

    def number_place(self, file: str, line: int, function: str) -> int:
        return self._number(CallSite(_printable(_cell_name(file)), line, _text_at(file, line), function=function))

    def user_line(self, frame: FrameType) -> CallSite:
        return self._line_of(self._walk(frame)[1] or frame)

    def is_users(self, module: str, file: str) -> bool:
        return self._kind(module, file) == _USER

    def users_lines(self, lines: Iterable[Line]) -> list[Line]:
        return [line for line in lines if self.is_users(line.module, line.file)]

    def complete(self, line: Line) -> Line:
        """Adds whose a sampled line is, and its text. The user's line that only starts the loop is no one's."""
        is_users = self.is_users(line.module, line.file) and (line.file, line.number) not in self._starters
        text = _text_at(line.file, line.number)
        loop_line = _loop_around(line.file, line.number) if is_users else None
        return replace(line, file=_printable(_cell_name(line.file)), is_users=is_users, text=text, loop_line=loop_line)

    def line_at(self, code: CodeType, number: int, namespace: dict[str, Any] | None = None) -> CallSite:
        file = _printable(_cell_name(code.co_filename))
        if file not in self.sources:
            self._paths[file] = code.co_filename
        return CallSite(file, number, _text_at(code.co_filename, number, namespace), function=code.co_name)

    def _line_of(self, frame: FrameType) -> CallSite:
        line = self.line_at(frame.f_code, frame.f_lineno or 0, frame.f_globals)
        return replace(line, span=_span_of(frame.f_code, frame.f_lasti))

    def _number(self, location: CallSite) -> int:
        number = self._numbers.setdefault(location, len(self.locations))
        if number == len(self.locations):
            self.locations.append(location)
        return number

    def _walk(self, frame: FrameType | None) -> tuple[list[FrameType], FrameType | None]:
        library = []
        while frame:
            kind = self._kinds.get(frame.f_code.co_filename)
            if kind is None:
                kind = self._kinds[frame.f_code.co_filename] = self._kind(
                    str(frame.f_globals.get("__name__")), frame.f_code.co_filename
                )
            if kind == _USER:
                break
            if kind == _LIBRARY:
                library.append(frame)
            frame = frame.f_back
        return library, frame

    def _kind(self, module: str, file: str) -> int:
        package = module.partition(".")[0]
        if package == "lit_stallwatch":
            return _USER if file.endswith("_demo.py") else _OURS
        if module in _PLUMBING:
            return _OURS
        if package in self._packages and not file.startswith(("<eval_with_key", "<frozen")):
            return _USER
        return _LIBRARY if package in _LIBRARIES or is_installed(file) or _GENERATED.search(file) else _USER

    def _describe(self, library: list[FrameType], user: FrameType, asked: CallSite | None) -> CallSite:
        library = library[:_MAX_LIBRARY_FRAMES]
        # A library's own sync is shown at its innermost frame outside torch, or at one inside it.
        shown = next(
            (depth for depth, frame in enumerate(library) if _package(frame) not in _NEVER_SHOWN), len(library)
        )
        return replace(
            asked or self._line_of(user),
            library=tuple(f"{_module_path(frame)}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in library),
            library_sources=tuple(_library_source(frame) for frame in library[: shown + 1]),
            in_step=bool(asked) or (user.f_code.co_filename, user.f_lineno) not in self._starters,
        )


def _loop_around(file: str, number: int) -> int | None:
    """The line of the innermost loop that a line is in, going by indentation. A comprehension is its own loop."""
    lines, depth = source_lines(file)[:number], math.inf
    if lines and re.search(r"\bfor\b.*\bin\b", lines[-1].partition("#")[0]):
        return number
    for at in range(len(lines), 0, -1):
        code = lines[at - 1].lstrip()
        if code[:1] not in ("", "#", ")", "]", "}") and (indent := len(lines[at - 1]) - len(code)) < depth:
            if code.startswith(("for ", "while ", "def ", "async def ")):
                return None if "def " in code[:10] else at
            depth = indent
    return None


def _chain(library: list[FrameType], user: FrameType | None) -> list[FrameType]:
    return [*library[:_MAX_LIBRARY_FRAMES], user] if user else library


def _call_of(library: list[FrameType], user: FrameType | None) -> tuple[Any, ...]:
    """A key for one call and its callers. A library's line serves many: Lightning moves batches and metrics at one."""
    return tuple(
        (frame.f_code.co_filename, _span_of(frame.f_code, frame.f_lasti) or frame.f_lineno)
        for frame in _chain(library, user)
    )


def _library_source(frame: FrameType) -> LibrarySource:
    return LibrarySource(_printable(file := frame.f_code.co_filename), _text_at(file, frame.f_lineno or 0))


def _text_at(file: str, number: int, namespace: dict[str, Any] | None = None) -> str | None:
    return _printable(source_line(file, number, namespace).strip()[:_MAX_LINE_CHARACTERS]) or None


@lru_cache(maxsize=4096)
def _span_of(code: CodeType, offset: int) -> tuple[int, int, int, int] | None:
    """The span of one instruction's source, with columns in characters."""
    if not (position := versions.position_of(code, offset)):
        return None
    first, last, start, end = position

    def column(line: int, in_bytes: int) -> int:
        text = source_line(code.co_filename, line)
        return len(text.encode(errors="replace")[:in_bytes].decode(errors="replace")) if text else in_bytes

    return first, column(first, start), last, column(last, end)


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
