"""A step's operators, each with its time on the device, its module and its line."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._evidence.work import OpCost, can_count, count
from lit_stallwatch._model.journal import CallSite, WindowEntry
from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import CALL_ROLES, HOST_ROLES, Inputs, Role, Trace
from lit_stallwatch._replay.layout import Layout

OPTIMIZER, COMPILED = "the optimizer", "compiled or custom kernels"  # those that no operator launches
ANOMALY_CHECKS = ("aten::isnan", "aten::_is_any_true", "aten::item")  # of each gradient, in anomaly mode
_SUBSCRIPTS = ("select", "slice", "index", "index_put_", "unsqueeze", "copy_", "fill_")
NO_COMPUTE = (Part.DATA_WAIT, Part.TRANSFER, Part.CHECKPOINT)


@dataclass(slots=True, eq=False)
class Piece:
    """The part of an operator that does one kind of work. On a GPU it is the launches that one inner operator makes."""

    name: str  # of that inner operator
    inputs: Inputs | None
    counted: OpCost | None
    caller: str | None = None  # the operator that it is in
    us: float = 0.0
    launches: list[tuple[int, str, float]] = field(default_factory=list)  # each call's row, its kernel and its time
    span: tuple[float, float] = (0.0, 0.0)  # on the host
    is_recomputed: bool = False  # it is in a backward pass, and autograd records it


@dataclass(slots=True, eq=False)
class Operator:
    """One call of an outermost operator, or one node of a backward pass."""

    name: str  # for a node, that of its forward operator where the trace has it
    row: int
    step: int
    part: int
    module: str | None = None
    location: CallSite | None = None
    forward: "Operator | None" = None  # of a node
    is_node: bool = False
    makes_node: bool = False
    has_backward: bool = False  # its node was run
    pieces: list[Piece] = field(default_factory=list)
    us: float = 0.0  # of all its pieces
    host_us: float = 0.0  # without its launches, which may wait for room in the queue
    tunes: bool = False  # cuDNN times its algorithms in it
    span: tuple[float, float] = (0.0, 0.0)  # on the host
    inputs: Inputs | None = None
    sequence: int = -1  # autograd's number for the next node as it began. For a node, its own
    call: int | None = None  # its number among the calls into torch of the step that was followed

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("aten::")


def find_operators(
    trace: Trace,
    layout: Layout,
    steps: list[int],
    window: WindowEntry | None = None,
    sites: list[CallSite] | None = None,
) -> list[Operator]:
    """In the order of their calls. A live run's `window` and `sites` give their modules and lines."""
    operators, creators = _Sweep(trace, layout, steps).run()
    if window:
        _add_lines(operators, creators, window, sites or [])
    for operator in creators.values():
        operator.makes_node = True
    for node in (each for each in operators if each.is_node):
        if forward := creators.get(int(trace.link[node.row])):
            node.forward, forward.has_backward = forward, True
            node.name, node.module, node.location = forward.name, forward.module, forward.location
    return [each for each in operators if each.part not in NO_COMPUTE]


def _add_lines(
    operators: list[Operator], creators: dict[int, Operator], window: WindowEntry, sites: list[CallSite]
) -> None:
    """Each step is taken to make the calls of the one that was followed."""
    calls, seen = window.traced_calls, Counter[tuple[int, str]]()

    def put(operator: Operator, location: int, module: str) -> None:
        operator.module = module or operator.module
        operator.location = sites[location] if 0 <= location < len(sites) else operator.location

    by_name = [each for each in operators if not each.is_node and each.part != Part.OPTIMIZER]
    totals = Counter((each.step, each.name) for each in by_name)
    for operator in by_name:
        followed, key = calls.functions.get(operator.name.removeprefix("aten::"), []), (operator.step, operator.name)
        if len(followed) == totals[key]:
            put(operator, *followed[seen[key]])
            operator.call = next(iter(calls.order.get(operator.short_name, [])[seen[key] : seen[key] + 1]), None)
        seen[key] += 1
    # Python's own operators, such as `x[i]`, are known only by the autograd nodes that they make.
    ends = [end for _, end, _, _ in calls.nodes]
    for sequence, operator in creators.items():
        number = sequence - window.sequence_starts[min(operator.step, len(window.sequence_starts) - 1)]
        if not operator.location and (at := bisect_right(ends, number)) < len(ends) and number >= calls.nodes[at][0]:
            is_subscript = operator.short_name in _SUBSCRIPTS and number in calls.subscripts
            lines = calls.subscripts if is_subscript else calls.operators
            put(operator, lines.get(number, calls.nodes[at][2]), calls.nodes[at][3])


class _Sweep:
    """Goes through the host's spans in order, keeping those that are open on each thread."""

    def __init__(self, trace: Trace, layout: Layout, steps: list[int]) -> None:
        self._trace, self._layout, self._on_gpu = trace, layout, bool(len(layout.work))
        rows = trace.rows(*HOST_ROLES)
        rows = rows[np.isin(trace.lane[rows], layout.lanes)]
        self._rows = rows[np.isin(layout.step_at(trace.start[rows]), steps)]
        computes = np.isin(trace.role[layout.work], (Role.KERNEL, Role.DEVICE_COPY))
        launched = computes & np.isin(layout.launch, self._rows)
        self._kernels: dict[int, list[int]] = {}
        for call, work in zip(layout.launch[launched].tolist(), layout.work[launched].tolist(), strict=True):
            self._kernels.setdefault(call, []).append(work)

    def run(self) -> tuple[list[Operator], dict[int, Operator]]:
        """The operators, and the one that made each autograd node, by its sequence number."""
        trace, layout, rows = self._trace, self._layout, self._rows
        operators: list[Operator] = []
        creators: dict[int, Operator] = {}
        # For each thread, its open spans: when each ends, and the operator, piece and module that are inside it.
        open_spans: dict[int, list[tuple[float, Operator | None, Piece | None, str | None]]] = {}
        columns = [each[rows] for each in (trace.lane, trace.start, trace.end, trace.role, trace.link)]
        columns += [layout.step_at(trace.start[rows]), layout.part_at(trace.start[rows])]
        for row, lane, start, end, role, link, step, part in zip(
            rows.tolist(), *(each.tolist() for each in columns), strict=True
        ):
            spans = open_spans.setdefault(lane, [(np.inf, None, None, None)])
            while spans[-1][0] <= start:
                spans.pop()
            _, operator, piece, module = spans[-1]
            name = trace.name(row)
            if role >= CALL_ROLES[0]:
                if operator and piece and role == Role.EVENT_SYNC and "convolution" in piece.name:
                    operator.tunes = True
                if row in self._kernels:
                    if not operator:
                        operators.append(operator := Operator(COMPILED, row, step, part, module, span=(start, end)))
                    self._add_launch(operator, piece, row)
                    operator.host_us = max(operator.host_us - (end - start), 0)
                continue
            is_operator = role == Role.OP and "::" in name
            if not operator and (is_operator or role == Role.BACKWARD):
                module = OPTIMIZER if part == Part.OPTIMIZER else module
                operators.append(operator := Operator(name, row, step, part, module, is_node=role == Role.BACKWARD))
                operator.host_us = end - start
                operator.span, operator.inputs, operator.sequence = (start, end), trace.inputs_of(row), link
            if operator and link >= 0 and not operator.is_node:
                creators[link] = operator  # earlier operators that made no node show the same number
            elif role == Role.OP and not operator:
                creators.pop(link, None)  # compiled code, or an autograd function of the user's, has made this one
            if operator and is_operator and not (piece and can_count(piece.name)):
                # An operator has a sequence number only while gradients are being recorded.
                is_recomputed = bool(piece and piece.is_recomputed) or (
                    operator.is_node and link >= 0 and "aten::" in name
                )
                piece = self._inner_piece(operator, piece, row, end - start)
                piece.span, piece.is_recomputed = (start, end), is_recomputed
            spans.append((end, operator, piece, name if role == Role.MODULE else module))
        for operator in operators:
            operator.pieces = [piece for piece in operator.pieces if piece.us > 0]
            operator.us = sum(piece.us for piece in operator.pieces)
        return operators, creators

    def _inner_piece(self, operator: Operator, outer: Piece | None, row: int, us: float) -> Piece:
        name, inputs = self._trace.name(row), self._trace.inputs_of(row)
        operator.pieces.append(piece := Piece(name, inputs, count(name, inputs), outer.name if outer else None))
        if outer and outer.name in ANOMALY_CHECKS:
            piece.name = outer.name
        if not self._on_gpu:  # where a piece's time is its own, without that of the pieces in it
            piece.us = us
            if outer:
                outer.us -= us
        return piece

    def _add_launch(self, operator: Operator, piece: Piece | None, row: int) -> None:
        trace, kernels = self._trace, self._kernels[row]
        if not piece:
            operator.pieces.append(piece := Piece(COMPILED, None, None))
        us = float((trace.end[kernels] - trace.start[kernels]).sum())
        piece.us += us
        piece.launches.append((row, trace.name(kernels[0]), us))
