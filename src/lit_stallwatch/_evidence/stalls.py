"""The places at which a graph's host waits, each with its line where one can be found."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._evidence.sync_rates import RARE, SyncRate
from lit_stallwatch._evidence.syncs import NUMBER_BYTES, KeyOf, Sync, SyncKey
from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._model.journal import CallSite, Copy, WindowEntry
from lit_stallwatch._model.spans import covered_until
from lit_stallwatch._model.steps import PART_KEYS, Part
from lit_stallwatch._replay.context import Context
from lit_stallwatch._replay.graph import ALLOCATIONS, Action, Graph, Wait
from lit_stallwatch._replay.simulator import Moment

_MIN_WAIT_US = 50.0  # about what reading a value takes from an idle GPU


@dataclass(frozen=True, slots=True)
class WindowLines:
    """What a live run knows of a window's lines."""

    call_sites: list[CallSite]
    window: WindowEntry
    rates: dict[tuple[SyncKey, bool], SyncRate]
    steps: list[int]  # the window's step that each of the graph's steps is
    code: UserCode
    key_of: KeyOf

    def node(self, context: Context, step: int) -> tuple[int, str] | None:
        """The location and module of the forward operation with the context's sequence number."""
        at = context.sequence - self.window.sequence_starts[self.steps[step]]
        nodes = self.window.traced_calls.nodes
        return next(((line, module) for first, end, line, module in nodes if first <= at < end), None)


@dataclass(slots=True, eq=False)
class SyncStall:
    """The waits that one change would remove."""

    number: int
    key: SyncKey
    actions: dict[object, list[int]] = field(default_factory=lambda: defaultdict(list))  # by site
    syncs: dict[object, Sync] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)
    weight: float | None = None  # where it is rare: its true rate over its rate in the graph
    drains: bool = False  # it waits for the device, and doesn't just take time

    @property
    def ranked(self) -> list[Sync]:
        return sorted(self.syncs.values(), key=lambda one: (not one.location, bool(one.node), -(one.blocked_ms or 0)))

    @property
    def blocked_ms(self) -> float:
        return sum(sync.blocked_ms or 0 for sync in self.syncs.values())

    @property
    def first_use(self) -> bool:
        """Whether it is an allocator that is still growing, as it does in a job's first steps."""
        return self.weight == 0


def find_stalls(graph: Graph, lines: WindowLines | None, key_of: KeyOf) -> list[SyncStall]:
    """Groups the graph's waits into stalls, and numbers each waiting action with its stall."""
    stalls: dict[SyncKey, SyncStall] = {}
    forward = {
        action.context.sequence: action.context
        for action in graph.actions
        if action.context and action.context.sequence >= 0 and not action.context.node and (action.wait or not lines)
    }
    for index, action in enumerate(graph.actions):
        if not action.wait:
            continue
        context = action.context or Context()
        sync = _sync_of(action, context, forward.get(context.sequence) if context.node else None, lines)
        if action.wait in ALLOCATIONS:
            key: SyncKey = (action.wait,)
            site: object = key_of(sync.location) if sync.location else action.call
        else:
            key = key_of(sync.location) if sync.location else (sync.op, sync.near, action.wait, sync.tiny)
            site = bool(context.node)
        stall = stalls.setdefault(key, SyncStall(len(stalls), key))
        action.stall = stall.number
        known = stall.syncs.setdefault(site, sync)
        known.per_step = (known.per_step or 0) + (action.call is not None) / graph.steps
        stall.actions[site].append(index)
        stall.steps.add(action.step)
        stall.drains |= bool(action.streams or action.awaited)
    for stall in stalls.values():
        _set_rate(stall, graph, lines)
    return list(stalls.values())


def measure_waits(stalls: list[SyncStall], graph: Graph, moments: list[Moment], *, as_traced: bool) -> None:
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
        during[:, part] = np.subtract(*(covered_until(work[:, 4], work[:, 5], times) for times in (released, issued)))
    for stall in stalls:
        for site, sync in stall.syncs.items():
            actions = stall.actions[site]
            scale = (stall.weight or 1.0) / graph.steps / 1e3
            sync.blocked_ms = float(waits[actions].sum()) * scale
            by_part = during[actions].sum(axis=0)
            longest = np.zeros(graph.steps)
            np.maximum.at(longest, [graph.actions[index].step for index in actions], waits[actions])
            sync.longest_ms = float(longest.sum()) * scale
            if by_part.max() > _MIN_WAIT_US * graph.steps and stall.drains:
                # Of the parts that it waits long for, the one queued last is the one whose result it needs.
                long = np.flatnonzero(by_part >= min(by_part.sum() / 4, by_part.max())).tolist()
                sync.waited_for = PART_KEYS[min(long, key=lambda part: ((sync.part or 0) - part) % len(Part))]
            elif sync.wait not in ALLOCATIONS and waits[actions].sum() <= 2 * (released - issued)[actions].sum():
                sync.waited_for = "its own result"


def launching_modules(graph: Graph, lines: WindowLines | None) -> tuple[Counter[str], str]:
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
    if not named and lines and (calls := Counter(lines.window.traced_calls.calls) - Counter({"": 10**9})):
        return calls, "operations"
    found = modules if named else ops
    return Counter({name: round(count / graph.steps) for name, count in found.items() if name}), "launches"


def _sync_of(action: Action, context: Context, forward: Context | None, lines: WindowLines | None) -> Sync:
    forward = None if action.wait in ALLOCATIONS else forward
    number = context.location if context.location is not None else forward.location if forward else None
    location = None
    if lines:
        if number is None and action.wait not in ALLOCATIONS:
            number = _from_traced_calls(action, context, lines)
        location = lines.call_sites[number] if number is not None and 0 <= number < len(lines.call_sites) else None
        if location is None and context.node and action.wait not in ALLOCATIONS:
            location = next((each.location for (_, deferred), each in lines.rates.items() if deferred), None)
    elif frame := context.frame or (forward.frame if forward else None):
        inner = context.library
        library = (f"{inner.file}:{inner.line} in {inner.function}",) if inner else ()
        location = CallSite(frame.file, frame.line, function=frame.function, library=library)
    tiny = action.pageable and action.bytes <= NUMBER_BYTES
    part = Part.FORWARD if tiny and action.part == Part.TRANSFER else action.part  # a number is no batch
    near = context.node or context.module or (context.annotation or "").removeprefix("[pl][profile]") or PART_KEYS[part]
    op = (location and location.op) or context.op or action.call
    pageable_bytes = action.bytes if action.pageable else None
    return Sync(
        location, op, action.wait, part, context.node, near, pageable_bytes, code=lines.code if lines else UserCode()
    )


def _from_traced_calls(action: Action, context: Context, lines: WindowLines) -> int | None:
    if context.node:
        return (lines.node(context, action.step) or (None,))[0]
    if not action.pageable:
        return None

    def unlikeness(copy: Copy) -> tuple[object, ...]:
        location = lines.call_sites[copy.location]
        warned = (lines.key_of(location), False) in lines.rates  # then its syncs have their line already
        # Sizes may vary from step to step.
        sizes = abs(np.log((copy.bytes + 1) / (action.bytes + 1)))
        return copy.part != action.part, warned, sizes, "non_blocking" not in (location.text or "")

    copies = [copy for copy in lines.window.traced_calls.copies if copy.upload == (action.wait == Wait.UPLOAD)]
    return min(copies, key=unlikeness).location if copies else None


def _set_rate(stall: SyncStall, graph: Graph, lines: WindowLines | None) -> None:
    seen = len(stall.steps) / graph.steps
    if stall.key[0] in ALLOCATIONS:
        frees = any("Free" in (graph.actions[index].call or "") for each in stall.actions.values() for index in each)
        if not graph.looped or (not frees and (seen < RARE or graph.steps == 1)):
            stall.weight = 0.0
            return
    for sync in stall.syncs.values() if lines else ():
        rate = sync.location and lines and lines.rates.get((lines.key_of(sync.location), sync.location.deferred))
        if rate and rate.rare_for(graph.steps):
            stall.weight, sync.per_step = rate.share / seen, rate.per_step
        elif rate and sync.wait in ALLOCATIONS:
            sync.per_step = rate.per_step
