"""Picks the advice for a sync, from its library, its operation and its line."""

import ast
import re
from dataclasses import dataclass

from lit_stallwatch._model.report import Site
from lit_stallwatch._model.run import Location
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait
from lit_stallwatch._rules import operations
from lit_stallwatch._rules.edits import called, parse
from lit_stallwatch._rules.libraries import BATCH_TRANSFER, recognise
from lit_stallwatch._rules.operations import Advice

_LOOP_TIMES = 8
_IN_A_LOOP = " In a loop, work on all the items at once (torch.stack them), and read one result at the end."
_COPIES = ("to", "_to_copy", "copy_")
_MOVES = ("to", "cuda", "type_as", "copy_")
_FROM_DATA = ("tensor", "as_tensor", "new_tensor")
_READS = ("item", "float", "int", "bool", "tolist", "cpu", "numpy")
_PLAIN = (*_READS, "", "index", "range", "max", "min", "print", "str")


@dataclass(slots=True)
class Cause:
    """All that is known of one site."""

    location: Location | None
    op: str | None = None
    wait: Wait | None = None
    part: int | None = None
    node: str | None = None  # the backward node that syncs
    near: str | None = None  # the nearest thing to a line that a trace has
    pageable: bool = False
    tiny: bool = False  # a copy of one number
    per_step: float | None = None
    blocked_ms: float | None = None
    longest_ms: float | None = None  # of a step's waits here
    waited_for: str | None = None

    @property
    def in_a_loop(self) -> bool:
        own = not (self.location and self.location.library)
        return own and (self.per_step or 0) >= _LOOP_TIMES and self.wait not in ALLOCATIONS

    @property
    def fixable(self) -> bool:
        return advise(self).fixable and not (self.location and self.location.allowed)


def advise(cause: Cause) -> Advice:
    location = cause.location or Location("", 0)
    if known := recognise(location.library):
        return known
    if location.deferred:
        return operations.by_name(_short(cause.op)) or operations.BACKWARD
    if not location.in_step:
        return operations.LIBRARY_OWN
    # A line that calls into another library says nothing of the operation.
    direct = all(frame.startswith("torch/") for frame in location.library)
    line, expression = (location.text or "", location.expression) if direct else ("", None)
    op, call = _short(cause.op), _outermost(expression, line)
    if cause.wait in ALLOCATIONS and op != "empty_cache":
        return operations.DEVICE_MEMORY if cause.wait == Wait.DEVICE_MEMORY else operations.PINNED_MEMORY
    if upload := _upload(cause, op, call, line):
        return upload
    if by_name := operations.by_name(op or call):
        return by_name
    if cause.wait == Wait.EXPLICIT:
        return operations.EXPLICIT
    if cause.node:
        return operations.BACKWARD
    inside = bool(location.library and not location.library[-1].startswith("torch/_tensor")) or (
        call not in _PLAIN and op == "item"
    )
    return (
        operations.INSIDE if inside and op in ("item", "is_nonzero") and location.expression else _read(op, call, line)
    )


def site_of(cause: Cause) -> Site:
    advice, location = advise(cause), cause.location or Location("", 0)
    edited = advice.edit(location.text, location.expression) if advice.edit and location.text else None
    intended = "It is inside allow_syncs(), so it is taken as intended."
    return Site(
        file=location.file or None,
        line=location.line or None,
        text=location.text,
        function=location.function or cause.near,
        library_frame=_telling_frame(location.library),
        op=cause.op or location.op or _outermost(location.expression, location.text or "") or None,
        per_step=cause.per_step,
        blocked_ms=cause.blocked_ms,
        waited_for=cause.waited_for,
        fix=intended if location.allowed else advice.fix + _IN_A_LOOP * cause.in_a_loop,
        replacement=None if location.allowed else edited or advice.code,
    )


def _short(op: str | None) -> str:
    return re.split(r"::|\.", op or "")[-1]


def _outermost(expression: str | None, line: str) -> str:
    """The function that the expression calls, or "index". With only a line, the first that is known to sync."""
    if isinstance(statement := parse(expression), ast.Expr):
        return "index" if isinstance(statement.value, ast.Subscript) else called(statement.value) or ""
    names = re.findall(r"(\w+)\(", line)
    ordered = [name for known in (_READS, (*_MOVES, *_FROM_DATA, "range", "print")) for name in names if name in known]
    return next(iter(ordered + [name for name in names if operations.by_name(name)]), "")


def _upload(cause: Cause, op: str, call: str, line: str) -> Advice | None:
    if cause.wait not in (Wait.UPLOAD, None):
        return None
    sure = cause.wait == Wait.UPLOAD  # with no trace, only the line gives the direction
    if op == "_to_copy" and (call == "index" or "[" in line) and call not in _MOVES:
        return operations.HOST_INDEX
    if "index" in (op or call) and (sure or re.search(r"\[\[|\[.*,\s*\[", line)):
        return operations.HOST_INDEX
    if call in _FROM_DATA:
        return operations.FROM_PYTHON
    if call in _MOVES:
        return operations.UPLOAD if sure or "cpu" not in line else None
    if op == "copy_" and re.search(r"\]\s*=[^=]", line):
        return operations.ASSIGN
    if not sure:
        return None
    if cause.tiny:
        return operations.FROM_PYTHON
    return BATCH_TRANSFER if cause.part == Part.TRANSFER and cause.pageable and not line else operations.UPLOAD


def _read(op: str, call: str, line: str) -> Advice:
    if call == "tolist":
        return operations.TO_LIST
    if op in _COPIES or call in ("cpu", "numpy", *_MOVES):
        return operations.DOWNLOAD
    if op == "is_nonzero" and call in ("max", "min"):
        return operations.COMPARISON
    if op == "is_nonzero" or re.match(r"(if|elif|while|assert)\b", line):
        return operations.NOT_FINITE if re.search(r"\bis(nan|inf|finite)\(", line) else operations.BRANCH
    if call in ("range", "index") or re.search(r"range\(.*\.item\(\)|\[[^\]]*\.item\(\)", line):
        return operations.SIZE
    printed = re.search(r"\b(print|info|debug|write|set_postfix|add_scalar)\(|\bf[\"']", line)
    return operations.PRINT if printed else operations.READ


def _telling_frame(frames: tuple[str, ...]) -> str | None:
    helpers = ("lightning_utilities/", "torch/_tensor")
    return next((frame for frame in frames if not frame.startswith(helpers)), frames[0] if frames else None)
