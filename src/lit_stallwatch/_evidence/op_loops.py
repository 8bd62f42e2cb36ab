"""Python loops of the user's that launch a few tiny kernels in each pass, and could work on all their items at once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lit_stallwatch._evidence.operators import NO_COMPUTE
from lit_stallwatch._evidence.spots import CallStack, Sample, Spot, tally, total_ms
from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import Role, Trace
from lit_stallwatch._replay.changes import Changes, ScaleKernels, ShortenHost, removing
from lit_stallwatch._replay.graph import Graph
from lit_stallwatch._replay.replay import Replay

_MAX_LAUNCHES_PER_PASS, _MIN_PASSES = 16, 16  # a model's layers launch more in each pass, or are fewer
_TINY_KERNEL_US = 15.0  # about what launching a kernel costs the host
_GATHERS = ("aten::stack", "aten::cat")  # joining the results goes with the loop


@dataclass(frozen=True, slots=True)
class OpLoop:
    spots: list[Spot]
    passes: float  # in each step
    launches: float  # in each step, with those of its backward pass
    stalls: frozenset[int]  # the waits in it
    changes: Changes  # its launches and its waits are gone


def find_op_loops(trace: Trace, replay: Replay, samples: list[Sample], times: Array) -> list[OpLoop]:
    """`times` are those of `samples`, on the trace's clock."""
    graph, actions = replay.graph, replay.graph.actions
    runs: dict[object, list[tuple[int, int, int, list[Sample]]]] = defaultdict(list)
    for first, last, passes in _repeats(graph):
        began_us, ended_us = actions[first].end_us, actions[last].end_us
        during = [samples[at] for at in np.flatnonzero((times > began_us) & (times <= ended_us))]
        looping = [sample for sample in during if _line_in_loop(sample.stack)[0]]
        if total_ms(looping) > total_ms(during) / 2 and (line := tally(looping, 1, _line_in_loop)[0].line):
            runs[line.file, line.loop_line].append((first, last, passes, looping))

    loops = []
    for found in runs.values():
        if 2 * len({actions[first].step for first, *_ in found}) <= graph.steps:
            continue
        inside = np.zeros(len(actions), bool)
        for first, last, *_ in found:
            while last + 1 < len(actions) and (context := actions[last + 1].context) and context.op in _GATHERS:
                last += 1
            inside[first : last + 1] = True
            inside |= _backward_of(trace, graph, first, last)
        waits = [action.stall for action, mine in zip(actions, inside, strict=True) if mine and action.wait]
        loops.append(
            OpLoop(
                tally((sample for *_, looping in found for sample in looping), graph.steps, _line_in_loop),
                sum(passes for _, _, passes, _ in found) / graph.steps,
                sum(bool(actions[at].work) for at in np.flatnonzero(inside)) / graph.steps,
                frozenset(waits),
                removing(waits) | {ShortenHost(_host_shares(replay, inside)), ScaleKernels(tuple(~inside * 1.0))},
            )
        )
    return loops


def _host_shares(replay: Replay, inside: Array) -> tuple[float, ...]:
    """The loop has the share of each part that it has in the trace.

    The replay takes the same cost off for each of the profiler's events. That is too much for a loop's many trivial
    ones, and leaves the rest of the part with time that is the loop's.
    """
    traced_us, parts = np.array([(each.host_us, each.part) for each in replay.graph.actions]).T
    shares = inside * 1.0
    for part in set(parts[inside].tolist()):
        whole, rest = parts == part, (parts == part) & ~inside
        rest_us = replay.host_us[whole].sum() * traced_us[rest].sum() / max(traced_us[whole].sum(), 1e-9)
        shares[rest] = max(1 - rest_us / max(replay.host_us[rest].sum(), 1e-9), 0)
    return tuple(shares.tolist())


def _line_in_loop(stack: CallStack) -> tuple[Line | None, None]:
    """A loop that calls a module runs a model's layers or its time steps, one of which needs the one before."""
    for line in stack.lines:
        if line.module.startswith(("torch.nn.modules", "torch.optim", "torch.autograd")):
            break
        if line.loop_line:
            return line, None
    return None, None


def _repeats(graph: Graph) -> Iterator[tuple[int, int, int]]:
    """The first and last action, and the number of passes, of each run of tiny launches that repeats itself."""
    launches = [
        (at, action.context.op, action.work.us)
        for at, action in enumerate(graph.actions)
        if action.work and action.context and not action.context.node and action.part not in NO_COMPUTE
    ]
    if not launches:
        return
    indices, ops, us = zip(*launches, strict=True)
    keys = [f"{graph.actions[at].step} {op}" for at, op in zip(indices, ops, strict=True)]  # no run spans two steps
    _, names = np.unique(keys, return_inverse=True)
    taken = np.zeros(len(names), bool)
    for period in range(_MAX_LAUNCHES_PER_PASS, 0, -1):
        same = np.r_[False, names[period:] == names[:-period], False]
        for first, end in np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).tolist():
            span = slice(first, end + period)
            passes = (end + period - first) // _shortest_period(names[span], period)
            repeats = end - first >= period and passes >= _MIN_PASSES
            if repeats and not taken[span].any() and np.mean(us[span]) < _TINY_KERNEL_US:
                taken[span] = True
                yield indices[first], indices[end + period - 1], passes


def _shortest_period(names: Array, longest: int) -> int:
    return next(period for period in range(1, longest + 1) if (names[period:] == names[:-period]).all())


def _backward_of(trace: Trace, graph: Graph, first: int, last: int) -> Array:
    """Marks the actions of the backward nodes that the loop has made."""
    began, ended = np.searchsorted(trace.start, [graph.actions[max(first - 1, 0)].end_us, graph.actions[last].end_us])
    numbers = trace.link[began:ended][(trace.role[began:ended] == Role.OP) & (trace.link[began:ended] >= 0)]
    low, high = (numbers.min(), numbers.max()) if len(numbers) else (0, 0)
    return np.array(
        [bool(each.context and each.context.node and low <= each.context.sequence <= high) for each in graph.actions]
    )
