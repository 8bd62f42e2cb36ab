"""Finds, for each runtime call, the operation, module and Python frame that the host was in."""

import re
from typing import NamedTuple

from lit_stallwatch._installed import is_installed
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import CALL_ROLES, Frame, Role, Trace

# The profiler strips the folders on sys.path from file names, so libraries are known by name too.
_LIBRARY = re.compile(
    r"^<(?!ipython)|[/\\]lib[/\\]python\d|torchinductor_"
    r"|^(torch\w*|lightning\w*|pytorch_lightning|transformers|accelerate|numpy|tqdm|triton|logging|lit_stallwatch)[/\\]"
    r"|^(threading|contextlib|runpy|functools|typing|queue)\.py$"
)
_WAITS = (Role.BLOCKING_COPY, Role.STREAM_SYNC)


class Context(NamedTuple):
    op: str | None = None  # the outermost operation
    op_row: int = -1
    sequence: int = -1  # autograd's sequence number of the operation, or in a backward pass, of its forward operation
    node: str | None = None  # the backward node
    annotation: str | None = None
    module: str | None = None
    frame: Frame | None = None  # the innermost frame in the user's code
    library: Frame | None = None  # the innermost library frame that was called from `frame`
    location: int | None = None  # the number of the call site, from the marks that a live run adds to its trace


def contexts(trace: Trace, rows: Array, warned: frozenset[int]) -> dict[int, Context]:
    """Returns the context of each runtime call among `rows`, by row.

    The mark of a call site in `warned` comes just after its sync. Any other mark applies only to the calls inside it.
    """
    found: dict[int, Context] = {}
    stacks: dict[int, list[tuple[float, Context]]] = {}
    unclaimed: dict[int, list[int]] = {}
    columns = (trace.lane, trace.start, trace.end, trace.role)
    for row, lane, start, end, role in zip(rows.tolist(), *(c[rows].tolist() for c in columns), strict=True):
        stack = stacks.setdefault(lane, [(float("inf"), Context())])
        while stack[-1][0] <= start:
            stack.pop()
        outer = stack[-1][1]
        if role >= CALL_ROLES[0]:
            found[row] = outer
            if role in _WAITS and outer.location is None:
                unclaimed.setdefault(lane, []).append(row)
        elif role != Role.OP or outer.op_row < 0:
            inner = _enter(trace, row, role, outer)
            stack.append((end, inner))
            # A sync's warning reaches Python, and is marked, once the call that synced has returned.
            if role == Role.SITE_MARK and inner.location in warned and (waiting := unclaimed.get(lane)):
                claimed = waiting.pop()
                found[claimed] = found[claimed]._replace(location=inner.location)
    return found


def _enter(trace: Trace, row: int, role: int, outer: Context) -> Context:
    """Returns the context inside the span at `row`, given the context around it."""
    label = trace.labels[trace.label[row]]
    if role == Role.OP:
        # A compiled region or an autograd function is no operator, so an operator inside it may still replace it.
        if "::" not in label.name:
            return outer._replace(op=label.name)
        outer = outer._replace(op=label.name, op_row=row)
        if outer.node is None:
            outer = outer._replace(sequence=int(trace.link[row]))
        if 0 <= trace.detail[row] < len(trace.stacks):
            for frame in reversed(trace.stacks[trace.detail[row]]):
                outer = _in_frame(outer, frame)
        return outer
    if role == Role.BACKWARD:
        return outer if outer.node else outer._replace(node=label.name, sequence=int(trace.link[row]))
    if role == Role.ANNOTATION:
        return outer._replace(annotation=label.name)
    if role == Role.MODULE:
        return outer._replace(module=label.name)
    if role == Role.SITE_MARK:
        return outer._replace(location=label.number)
    return _in_frame(outer, label.frame) if label.frame else outer


def _in_frame(outer: Context, frame: Frame) -> Context:
    is_library = is_installed(frame.file) or _LIBRARY.search(frame.file)
    return outer._replace(library=frame) if is_library else outer._replace(frame=frame, library=None)
