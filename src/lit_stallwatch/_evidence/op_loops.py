"""Python loops of the user's that run tiny operators in each pass, and could work on all their items at once.

Samples of Python say when the host was in which loop, the source says whether its passes depend on each other, and the
trace says what it ran.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.host_timeline import Span, union, within
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.operators import NO_COMPUTE, Operator
from lit_stallwatch._evidence.spots import CallStack, Sample, Spot, tally, total_ms
from lit_stallwatch._model.journal import RankJournal, TracedCalls, UntracedStep
from lit_stallwatch._model.samples import Line
from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._replay.changes import AS_IT_IS, Changes, ScaleKernels, ShortenHost, removing
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._source.loops import SourceLoop, loops_around

_MIN_PASSES, _MIN_OPERATORS_IN_A_STEP = 8, 32
_MAX_WORK_SHARE = 0.35  # of a loop's time. With more, its operators aren't tiny
_TINY_KERNEL_US = 15.0  # about what launching a kernel costs the host
_TINY_CALL_MS = 0.05  # for each call into torch, with all the Python around it
_MOST_BACKWARD_TIMES = 3  # its forward pass, for a model. Twice is usual
# Taking the items apart, and joining the results, go with the loop.
_SPLITS, _GATHERS = ("aten::unbind", "aten::split"), ("aten::stack", "aten::cat")
_ENDS_A_STEP = (Part.BACKWARD, Part.OPTIMIZER, *NO_COMPUTE)


class _Loop(NamedTuple):
    file: str
    source: SourceLoop
    passes: int | None  # None where its lines made no call in the step that was followed


@dataclass(frozen=True, slots=True, eq=False)
class OpLoop:
    line: int  # of its `for`
    spots: list[Spot]  # the lines in it
    passes: float  # each time that it runs
    operators: list[Operator]  # with the nodes of its backward pass
    spans: list[Span]  # on the host, likewise
    kept_share: float  # of its time, what would be left with one call for all the items
    # On a GPU.
    launches: float = 0.0  # in each step
    stalls: frozenset[int] = frozenset()  # the waits in it
    changes: Changes = AS_IT_IS  # its launches and its waits are gone


class UntracedLoop(NamedTuple):
    """In a step that has too many operators to be traced."""

    line: int
    spots: list[Spot]
    passes: float
    ms: float  # in each step, with its backward pass


def find_untraced_loops(
    journal: RankJournal, times: LoopTimes, samples: list[Sample], crowding: float
) -> list[UntracedLoop]:
    """A loop is taken to have at least the share of the backward pass that it has of the forward pass.

    `crowding` is how much longer every call took for want of a core.
    """
    if not (followed := journal.latest(UntracedStep, times.entry.name)):
        return []
    calls, parts_ms, forward = followed.calls, times.mean(times.base), [Part.FORWARD, Part.OTHER]
    if parts_ms[forward].sum() / crowding > _TINY_CALL_MS * (sum(calls.calls.values()) + len(calls.subscripts)):
        return []
    loop_of, nodes = _LoopFinder(journal, calls, samples), sum(end - first for first, end, _, _ in calls.nodes)
    in_forward, found = [each for each in samples if each.stack.part in forward], []
    forward_ms, backward_ms = float(parts_ms[forward].sum()), float(parts_ms[Part.BACKWARD])
    in_loops = total_ms([each for each in in_forward if loop_of(each.stack)[0]]) / max(total_ms(in_forward), 1e-9)
    for loop in dict.fromkeys(loop_of(each.stack)[0] for each in in_forward):
        if loop and loop.passes:
            inside = [each for each in in_forward if loop_of(each.stack)[0] == loop]
            whole_ms = forward_ms + (backward_ms if nodes >= loop.passes else 0)
            if len(calls.subscripts) >= loop.passes and journal.header.world_size == 1:
                # The backward pass of each slice fills a whole tensor, so the loops have what the rest can't explain.
                rest_ms = _MOST_BACKWARD_TIMES * forward_ms * (1 - in_loops)
                whole_ms = max(whole_ms, forward_ms + (backward_ms - rest_ms) / max(in_loops, 1e-9))
            spots = tally(inside, 1, lambda stack: (loop_of(stack)[1], None))
            ms = whole_ms * total_ms(inside) / total_ms(in_forward)
            found.append(UntracedLoop(loop.source.first_line, spots, loop.passes, ms))
    return found


def find_op_loops(
    journal: RankJournal, compute: Compute, replay: Replay | None, samples: list[Sample], times: Array
) -> list[OpLoop]:
    """`times` are those of `samples`, on the trace's clock."""
    loop_of = _LoopFinder(journal, compute.calls, samples)
    forward = [each for each in compute.operators if not each.is_node]
    starts, edges = [each.span[0] for each in forward], np.r_[-np.inf, times, np.inf]
    runs: dict[_Loop, list[list[Operator]]] = defaultdict(list)
    for loop, group in groupby(range(len(samples)), lambda at: loop_of(samples[at].stack)[0]):
        first, *_, last = [*group] * 2
        earliest, begun, ended, latest = (
            bisect_left(starts, edges[at]) for at in (first, first + 1, last + 1, last + 2)
        )
        if loop and earliest < latest:
            runs[loop] += _repeating(forward, range(begun, ended), range(earliest, latest), loop.passes)
    found: list[OpLoop] = []
    for loop, its_runs in runs.items():
        is_usual = 2 * len({run[0].step for run in its_runs}) > compute.steps
        if is_usual and sum(map(len, its_runs)) >= _MIN_OPERATORS_IN_A_STEP * compute.steps:
            inside = [each for each in samples if loop_of(each.stack)[0] == loop]
            spots = tally(inside, compute.steps, lambda stack: (loop_of(stack)[1], None))
            found += _if_tiny(loop, its_runs, spots, compute, replay)
    return found


class _LoopFinder:
    """Gives the outermost loop in a stack that has many independent passes, and the stack's line in it."""

    def __init__(self, journal: RankJournal, calls: TracedCalls, samples: list[Sample]) -> None:
        sites = dict(enumerate(journal.call_sites))
        self._files = journal.sources | {
            file: text for entry in journal.entries(SettingSources) for file, text in entry.files.items()
        }
        self._passes = [(sites[at].file, sites[at].line, count) for at, count in calls.passes.items() if at in sites]
        # A loop over the steps, or over their micro-batches, has these lines in it.
        self._outer = {(sites[at].file, sites[at].line) for at in calls.began_at if at in sites}
        self._outer |= {
            (at.file, at.number) for each in samples if each.stack.part in _ENDS_A_STEP for at in each.stack.users
        }
        self._at_line = cache(self._find_at_line)

    def __call__(self, stack: CallStack) -> tuple[_Loop | None, Line | None]:
        found = ((loop, line) for line in stack.users[::-1] if (loop := self._at_line(line.file, line.number)))
        return next(found, (None, None))

    def _find_at_line(self, file: str, number: int) -> _Loop | None:
        around: SourceLoop | None = None
        for loop in loops_around(self._files.get(file, ""), number):
            if any(at == file and loop.first_line <= line <= loop.last_line for at, line in self._outer):
                continue
            passes = self._most_calls(file, loop) // max(self._most_calls(file, around, loop) if around else 1, 1)
            if loop.has_independent_passes and not 0 < passes < _MIN_PASSES:
                return _Loop(file, loop, passes or None)
            around = around or loop
        return None

    def _most_calls(self, file: str, loop: SourceLoop, but: SourceLoop | None = None) -> int:
        lines = set(range(loop.first_line, loop.last_line + 1))
        lines -= set(range(but.first_line, but.last_line + 1) if but else ())
        return max((count for at, line, count in self._passes if at == file and line in lines), default=0)


def _repeating(
    operators: list[Operator], sampled: range, possible: range, passes: int | None
) -> Iterator[list[Operator]]:
    """Samples show the loop to hold the `sampled` operators. It holds as many of the `possible` ones as recur."""
    counts = Counter((operators[at].name, operators[at].location) for at in possible)
    least, first, end = max(_MIN_PASSES, min(passes or 0, max(counts.values()))) // 2, sampled.start, sampled.stop

    def belongs(at: int, others: tuple[str, ...]) -> bool:
        if not 0 <= at < len(operators):
            return False
        recurs = at in possible and counts[operators[at].name, operators[at].location] >= least
        return recurs or operators[at].name in others

    while belongs(first - 1, _SPLITS):
        first -= 1
    while belongs(end, _GATHERS):
        end += 1
    return (list(run) for _, run in groupby(operators[first:end], lambda each: each.step))


def _if_tiny(
    loop: _Loop, runs: list[list[Operator]], spots: list[Spot], compute: Compute, replay: Replay | None
) -> Iterator[OpLoop]:
    forward = {each for run in runs for each in run}
    passes = loop.passes or float(np.median([_passes_in(run) for run in runs]))
    # Assigning to a slice makes nodes that lead back to no operator.
    numbers = [its for run in runs if (its := [each.sequence for each in run if each.sequence >= 0])]
    made = {number for each in numbers for number in range(min(each), max(each))}
    nodes = [each for each in compute.operators if each.forward in forward or (each.is_node and each.sequence in made)]
    spans = union([(run[0].span[0], run[-1].span[1]) for run in runs] + spans_of(nodes, compute))
    # The backward pass of a slice fills a whole tensor, which is no work that would stay. So it goes by the forward.
    work_us = sum(compute.least_us(piece) * (1 + 2 * each.has_backward) for each in forward for piece in each.pieces)
    operators = [*forward, *nodes]
    kept_share = min(1 / passes + work_us / max(sum(end - start for start, end in spans), 1e-9), 1)
    kernels_us = [us for each in forward for piece in each.pieces for *_, us in piece.launches]
    if passes < _MIN_PASSES or kept_share > _MAX_WORK_SHARE:
        return
    if not compute.on_gpu:
        yield OpLoop(loop.source.first_line, spots, passes, operators, spans, kept_share)
    elif replay and kernels_us and np.mean(kernels_us) < _TINY_KERNEL_US:
        actions = replay.graph.actions
        inside = within(spans, np.array([each.end_us for each in actions]))
        waits = [action.stall for action, mine in zip(actions, inside, strict=True) if mine and action.wait]
        # The replay has a gap before each kernel that is left, so those are as many as the work needs.
        one_in = max(round(1 / (1 / passes + work_us / sum(each.us for each in operators))), 1)
        kernels = np.where(inside, np.cumsum(inside) % one_in == 0, 1.0)
        on_host = ShortenHost(_host_shares(replay, inside, 1 - 1 / passes))
        launches = sum(bool(actions[at].work) for at in np.flatnonzero(inside)) / replay.graph.steps
        changes = removing(waits) | {on_host, ScaleKernels(tuple(kernels.tolist()))}
        yield OpLoop(
            loop.source.first_line, spots, passes, operators, spans, kept_share, launches, frozenset(waits), changes
        )


def _passes_in(run: list[Operator]) -> int:
    """An operator may come several times in a pass, and a rare one in only some."""
    counts = Counter(each.name for each in run).values()
    return min(count for count in counts if count * _MIN_PASSES >= max(counts))


def spans_of(operators: list[Operator], compute: Compute) -> list[Span]:
    """Each one's time on the host, with the Python that leads up to it."""
    chosen, pairs = set(operators), zip([None, *compute.operators], compute.operators, strict=False)
    return [
        (min(before.span[1], each.span[0]) if before and before.part == each.part else each.span[0], each.span[1])
        for before, each in pairs
        if each in chosen
    ]


def _host_shares(replay: Replay, inside: Array, gone: float) -> tuple[float, ...]:
    """The loop has the share of each part that it has in the trace, and loses `gone` of its time.

    The replay takes the same cost off for each of the profiler's events. That is too much for a loop's many trivial
    ones, and leaves the rest of the part with time that is the loop's.
    """
    traced_us, parts = np.array([(each.host_us, each.part) for each in replay.graph.actions]).T
    shares = inside * gone
    for part in set(parts[inside].tolist()):
        whole, rest = parts == part, (parts == part) & ~inside
        rest_us = replay.host_us[whole].sum() * traced_us[rest].sum() / max(traced_us[whole].sum(), 1e-9)
        shares[rest] = max(1 - rest_us / max(replay.host_us[rest].sum(), 1e-9), 0)
    return tuple(shares.tolist())
