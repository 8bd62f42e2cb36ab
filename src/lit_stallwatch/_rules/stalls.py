"""The places at which a graph's host waits, each with its line where one can be found."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._model.run import Copy, Location, WindowEntry
from lit_stallwatch._model.steps import PART_KEYS, Part
from lit_stallwatch._model.trace import covered_until
from lit_stallwatch._replay.context import Context
from lit_stallwatch._replay.graph import ALLOCATIONS, Action, Graph, Wait
from lit_stallwatch._replay.simulate import Moment
from lit_stallwatch._rules.advice import NUMBER_BYTES, Cause, Key, key_of
from lit_stallwatch._rules.code import Code
from lit_stallwatch._rules.counts import RARE, Counted

_MIN_WAIT_US = 50.0


@dataclass(frozen=True, slots=True)
class Lines:
    """What a live run knows of a window's lines."""

    locations: list[Location]
    window: WindowEntry
    counts: dict[tuple[Key, bool], Counted]
    steps: list[int]  # the window's step that each of the graph's steps is
    code: Code

    def node(self, context: Context, step: int) -> tuple[int, str] | None:
        """The location and module of the forward operation with the context's sequence number."""
        at = context.sequence - self.window.sequence_starts[self.steps[step]]
        return next(
            ((line, module) for first, end, line, module in self.window.survey.nodes if first <= at < end), None
        )


@dataclass(slots=True)
class Stall:
    """The waits that one change would remove."""

    number: int
    key: Key
    actions: dict[object, list[int]] = field(default_factory=lambda: defaultdict(list))  # by site
    causes: dict[object, Cause] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)
    weight: float | None = None  # where it is rare: its true rate over its rate in the graph
    drains: bool = False  # it waits for the device, and doesn't just take time

    @property
    def ranked(self) -> list[Cause]:
        return sorted(self.causes.values(), key=lambda c: (c.location is None, bool(c.node), -(c.blocked_ms or 0)))

    @property
    def blocked_ms(self) -> float:
        return sum(cause.blocked_ms or 0 for cause in self.causes.values())

    @property
    def first_use(self) -> bool:
        """An allocator that is still growing, as it does in a job's first steps."""
        return self.weight == 0


def find_stalls(graph: Graph, lines: Lines | None) -> list[Stall]:
    """Also numbers each waiting action with its stall."""
    stalls: dict[Key, Stall] = {}
    forward = {
        action.context.sequence: action.context
        for action in graph.actions
        if action.context and action.context.sequence >= 0 and not action.context.node and (action.wait or not lines)
    }
    for index, action in enumerate(graph.actions):
        if not action.wait:
            continue
        context = action.context or Context()
        cause = _cause(action, context, forward.get(context.sequence) if context.node else None, lines)
        if action.wait in ALLOCATIONS:
            key: Key = (action.wait,)
            site: object = key_of(cause.location) if cause.location else action.call
        else:
            key = key_of(cause.location) if cause.location else (cause.op, cause.near, action.wait, cause.tiny)
            site = bool(context.node)
        stall = stalls.setdefault(key, Stall(len(stalls), key))
        action.stall = stall.number
        known = stall.causes.setdefault(site, cause)
        known.per_step = (known.per_step or 0) + (action.call is not None) / graph.steps
        stall.actions[site].append(index)
        stall.steps.add(action.step)
        stall.drains |= bool(action.streams or action.awaited)
    for stall in stalls.values():
        _set_rate(stall, graph, lines)
    return list(stalls.values())


def measure_waits(stalls: list[Stall], graph: Graph, moments: list[Moment], *, as_traced: bool) -> None:
    """Fills in how long each site holds the host, and which part's work runs meanwhile.

    A replay has no wait for work that the trace doesn't hold. `as_traced` gives the waits as they were recorded.
    """
    size = len(graph.actions)
    table = np.array(moments)
    issued, released = table[-size:, 1], table[-size:, 2]
    waits = np.array([action.traced_wait_us for action in graph.actions]) if as_traced else released - issued
    parts = np.resize([action.part if action.work else -1 for action in graph.actions], len(table))
    during = np.zeros((size, len(PART_KEYS)))
    for part in set(parts.tolist()) - {-1}:
        work = table[parts == part]
        work = work[np.argsort(work[:, 4])]
        during[:, part] = covered_until(work[:, 4], work[:, 5], released) - covered_until(
            work[:, 4], work[:, 5], issued
        )
    for stall in stalls:
        for site, cause in stall.causes.items():
            actions = stall.actions[site]
            scale = (stall.weight or 1.0) / graph.steps / 1e3
            cause.blocked_ms = float(waits[actions].sum()) * scale
            by_part = during[actions].sum(axis=0)
            longest = np.zeros(graph.steps)
            np.maximum.at(longest, [graph.actions[index].step for index in actions], waits[actions])
            cause.longest_ms = float(longest.sum()) * scale
            if by_part.max() > _MIN_WAIT_US * graph.steps and stall.drains:
                # Of the parts that it waits long for, the one queued last is the one whose result it needs.
                long = np.flatnonzero(by_part >= min(by_part.sum() / 4, by_part.max())).tolist()
                cause.waited_for = PART_KEYS[min(long, key=lambda part: ((cause.part or 0) - part) % len(Part))]
            elif cause.wait not in ALLOCATIONS and waits[actions].sum() <= 2 * (released - issued)[actions].sum():
                cause.waited_for = "its own result"


def by_library(stalls: list[Stall]) -> dict[str, list[Stall]]:
    """Those that are some library's own."""
    found: dict[str, list[Stall]] = defaultdict(list)
    for stall in stalls:
        if library := stall.ranked[0].library:
            found[library].append(stall)
    return found


def launching_modules(graph: Graph, lines: Lines | None) -> tuple[Counter[str], str]:
    """Who launches the most, per step, and what is being counted."""
    modules: Counter[str] = Counter()
    ops: Counter[str] = Counter()
    known: dict[tuple[int, int], str] = {}
    for action in graph.actions:
        if action.work and (context := action.context):
            key = context.sequence, action.step
            if context.sequence >= 0 and (context.module or key not in known):
                node = lines.node(context, action.step) if lines else None
                known[key] = context.module or (node[1] if node else "")
            annotation = context.annotation if (context.annotation or "").startswith("Optimizer.step") else None
            modules[
                context.module or known.get(key) or ("the optimizer" if annotation and not context.node else "")
            ] += 1
            ops[context.op or context.node or ""] += 1
    named = sum(count for name, count in modules.items() if name not in ("", "the optimizer"))
    if not named and lines and (calls := Counter(lines.window.survey.calls) - Counter({"": 10**9})):
        return calls, "operations"
    found = modules if named else ops
    return Counter({name: round(count / graph.steps) for name, count in found.items() if name}), "launches"


def _cause(action: Action, context: Context, forward: Context | None, lines: Lines | None) -> Cause:
    forward = None if action.wait in ALLOCATIONS else forward
    number = context.location if context.location is not None else forward.location if forward else None
    location = None
    if lines:
        if number is None and action.wait not in ALLOCATIONS:
            number = _surveyed(action, context, lines)
        location = lines.locations[number] if number is not None and 0 <= number < len(lines.locations) else None
        if location is None and context.node and action.wait not in ALLOCATIONS:
            location = next((each.location for (_, deferred), each in lines.counts.items() if deferred), None)
    elif frame := context.frame or (forward.frame if forward else None):
        inner = context.library
        library = (f"{inner.file}:{inner.line} in {inner.function}",) if inner else ()
        location = Location(frame.file, frame.line, function=frame.function, library=library)
    tiny = action.pageable and action.bytes <= NUMBER_BYTES
    part = Part.FORWARD if tiny and action.part == Part.TRANSFER else action.part  # a number is no batch
    near = context.node or context.module or _readable(context.annotation) or PART_KEYS[part]
    op = (location and location.op) or context.op or action.call
    pageable_bytes = action.bytes if action.pageable else None
    return Cause(
        location, op, action.wait, part, context.node, near, pageable_bytes, code=lines.code if lines else Code()
    )


def _surveyed(action: Action, context: Context, lines: Lines) -> int | None:
    if context.node:
        return (lines.node(context, action.step) or (None,))[0]
    if not action.pageable:
        return None

    def unlikeness(copy: Copy) -> tuple[object, ...]:
        location = lines.locations[copy.location]
        warned = (key_of(location), False) in lines.counts  # then its syncs have their line already
        # Sizes may vary from step to step.
        return (
            copy.part != action.part,
            warned,
            abs(np.log((copy.bytes + 1) / (action.bytes + 1))),
            "non_blocking" not in (location.text or ""),
        )

    copies = [copy for copy in lines.window.survey.copies if copy.upload == (action.wait == Wait.UPLOAD)]
    return min(copies, key=unlikeness).location if copies else None


def _readable(annotation: str | None) -> str | None:
    return annotation and annotation.removeprefix("[pl][profile]")


def _set_rate(stall: Stall, graph: Graph, lines: Lines | None) -> None:
    seen = len(stall.steps) / graph.steps
    if stall.key[0] in ALLOCATIONS:
        frees = any("Free" in (graph.actions[index].call or "") for each in stall.actions.values() for index in each)
        if not graph.looped or (not frees and (seen < RARE or graph.steps == 1)):
            stall.weight = 0.0
            return
    for cause in stall.causes.values() if lines else ():
        counted = cause.location and lines and lines.counts.get((key_of(cause.location), cause.location.deferred))
        if counted and counted.rare_for(graph.steps):
            stall.weight, cause.per_step = counted.share / seen, counted.per_step
        elif counted and cause.wait in ALLOCATIONS:
            cause.per_step = counted.per_step
