"""The user's lines that keep the host from torch's work during a window.

The trace says exactly when the host was in no operator. Samples that fall in those gaps say at which line it was.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_stallwatch._evidence.spots import CallStack, Sample, Spot, ms_by_line, tally, total_ms
from lit_stallwatch._model.journal import WindowEntry
from lit_stallwatch._model.spans import merge_spans
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import CALL_ROLES, Role, Trace
from lit_stallwatch._replay.changes import Changes, ShortenHost
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._statistics import without_one_off

_MIN_GAP_US = 400.0  # twice the gap that taking a sample makes
# A line that spends this much less by itself than in torch is only calling torch, and freeing its tensors.
_MIN_OWN_TO_TORCH_RATIO = 0.5


class Gap(NamedTuple):
    step: int
    end_us: float
    us: float


class _InGap(NamedTuple):
    sample: Sample
    gone_us: float  # since the gap's start
    left_us: float  # until its end


@dataclass(frozen=True, slots=True)
class HostWork:
    """The slow lines of one function."""

    spots: list[Spot]
    gaps: list[Gap]  # the parts of them that are its own
    every_step_ms: float  # the least that it took in a traced step; 0 where only one was traced


def trace_times(entry: WindowEntry, layout: Layout, samples: list[Sample]) -> Array:
    """When each sample was taken, on the trace's clock."""
    steps = min(len(entry.began_s), len(layout.start))
    offset = np.median(layout.start[:steps] - np.array(entry.began_s[:steps]) * 1e6) if steps else np.nan
    return np.asarray(np.array([sample.at_s for sample in samples]) * 1e6 + offset)


def find_host_work(
    trace: Trace, layout: Layout, steps: list[int], samples: list[Sample], times: Array, *, on_cpu: bool
) -> list[HostWork]:
    """`times` are those of `samples`. Work that is not in most of `steps` is left out."""
    start, end, kinds = _gaps(trace, layout, steps)
    if not len(start):
        return []
    at = np.searchsorted(start, times) - 1
    inside = (at >= 0) & (times <= end[at])
    # A short gap may have no sample, so gaps between the same two operators share theirs.
    placed: dict[object, list[_InGap]] = defaultdict(list)
    for index in np.flatnonzero(inside).tolist():
        gap = at[index]
        gone_us, left_us = times[index] - start[gap], end[gap] - times[index]
        placed[kinds[gap]].append(_InGap(_at_most(samples[index], gone_us), gone_us, left_us))
    in_each_step = Counter(zip(kinds, layout.step_at(start).tolist(), strict=True))
    repeated = {kind for (kind, _), count in in_each_step.items() if count > 1}
    seen = {
        kind: [each.sample for each in found] if kind in repeated else _after_the_main_line(found)
        for kind, found in placed.items()
    }
    traced = np.isin(layout.step_at(times), steps)
    in_gaps = [each for found in seen.values() for each in found]
    own_ms = ms_by_line(each for each in in_gaps if not each.stack.in_framework)
    # On a GPU, time in an operator may be a wait for the device, which says nothing of what the line is.
    for_torch = [samples[index] for index in np.flatnonzero(traced & ~inside & on_cpu).tolist()]
    torch_ms = ms_by_line([*for_torch, *(each for each in in_gaps if each.stack.in_framework)])

    def is_slow_line(stack: CallStack) -> bool:
        if not (stack.user and stack.is_users_work):
            return False
        return bool(stack.called) or own_ms.get(stack.user, 0) >= _MIN_OWN_TO_TORCH_RATIO * torch_ms.get(stack.user, 0)

    named: dict[object, tuple[list[Sample], list[Gap]]] = defaultdict(lambda: ([], []))
    for kind, found in seen.items():
        mine = np.flatnonzero([each == kind for each in kinds])
        lengths = (end - start)[mine]
        scale = float(lengths.sum()) / 1e3 / max(total_ms(found), 1e-9)
        by_function: dict[object, list[Sample]] = defaultdict(list)
        # A sample just after a long call may be in the next call of the same line, such as a module's `__setattr__`.
        slow_ms = ms_by_line(each for each in found if is_slow_line(each.stack))
        mostly_slow = {line for line, ms in ms_by_line(found).items() if slow_ms.get(line, 0) > ms / 2}
        for sample in (each for each in found if each.stack.user in mostly_slow or is_slow_line(each.stack)):
            assert sample.stack.user
            by_function[sample.stack.user.file, sample.stack.user.function].append(sample)
        for function, own in by_function.items():
            share = total_ms(own) / max(total_ms(found), 1e-9)
            named[function][0].extend(each.scaled(scale) for each in own)
            named[function][1].extend(
                map(Gap, layout.step_at(start[mine]).tolist(), end[mine].tolist(), lengths * share)
            )
    return [work for own, gaps in named.values() if (work := _if_in_most_steps(own, gaps, steps))]


def _at_most(sample: Sample, us: float) -> Sample:
    return sample.scaled(min(us / 1e3 / max(sample.ms, 1e-9), 1))


def _after_the_main_line(found: list[_InGap]) -> list[Sample]:
    """For a gap that comes once a step, and so runs the same lines each time.

    A sample stands for all the time since the one before it, even if it falls on a quick line after a slow one. But
    that line can't have begun before the last place at which any step was still on the slow one. Either line's time
    may vary, so that place is counted from both ends of the gap.
    """
    ((main, _),) = Counter(each.sample.stack.user for each in found).most_common(1)
    on_main = [each for each in found if each.sample.stack.user == main]
    most_gone_us, least_left_us = max(each.gone_us for each in on_main), min(each.left_us for each in on_main)
    return [
        _at_most(sample, max(gone_us - most_gone_us, least_left_us - left_us)) if left_us < least_left_us else sample
        for sample, gone_us, left_us in found
    ]


def _if_in_most_steps(samples: list[Sample], gaps: list[Gap], steps: list[int]) -> HostWork | None:
    by_step = np.array([sum(gap.us for gap in gaps if gap.step == step) for step in steps])
    steady = without_one_off(by_step)
    if np.count_nonzero(by_step > steady.max() / 4) < min(2, len(steps)):
        return None
    kept = dict(zip(steps, steady / np.maximum(by_step, 1e-9), strict=True))
    spots = tally(samples, len(steps) * by_step.sum() / steady.sum())
    every_step_ms = float(by_step.min()) / 1e3 if len(steps) > 1 else 0.0
    return HostWork(spots, [gap._replace(us=gap.us * kept[gap.step]) for gap in gaps], every_step_ms)


def _gaps(trace: Trace, layout: Layout, steps: list[int]) -> tuple[Array, Array, list[tuple[int, ...]]]:
    """The start and end of each, and a key that is equal for gaps at the same place in the step."""
    # A compiled region or an autograd function is no operator, and may hold Python of the user's.
    is_operator = np.array([label.role == Role.OP and "::" in label.name for label in trace.labels])
    is_ours = np.isin(trace.role, (Role.PART_MARK, Role.SITE_MARK, Role.LOOKUP, Role.HOST_COLLECTIVE))
    is_call = (trace.role >= CALL_ROLES[0]) & (trace.role <= CALL_ROLES[1])
    rows = np.flatnonzero((is_operator[trace.label] | is_ours | is_call) & np.isin(trace.lane, layout.lanes))
    edges = np.r_[layout.start[steps], layout.end[steps]]
    order = np.argsort(began := np.r_[trace.start[rows], edges], kind="stable")
    busy_from, busy_until = merge_spans(began[order], np.r_[trace.end[rows], edges][order])
    names = np.r_[trace.label[rows], np.full(len(edges), -1)][order][np.searchsorted(began[order], busy_from)]
    start, end = busy_until[:-1], busy_from[1:]
    keep = (end - start >= _MIN_GAP_US) & np.isin(layout.step_at(start), steps)
    # Gaps of very different lengths are different work, whatever stands beside them.
    sizes = np.log10((end - start)[keep] / _MIN_GAP_US).astype(int)
    columns = (layout.part_at(start[keep]), names[:-1][keep], names[1:][keep], sizes)
    return start[keep], end[keep], list(zip(*(column.tolist() for column in columns), strict=True))


def without_host_work(works: list[HostWork], replay: Replay) -> Changes:
    """Takes out the time of lines that launch nothing, such as NumPy's work or a request."""
    return frozenset(_shortened(replay, work) for work in works)


def _shortened(replay: Replay, work: HostWork) -> ShortenHost:
    host_us = np.array([action.host_us for action in replay.graph.actions])
    own_us = np.bincount(
        [action_at(replay, gap.end_us) for gap in work.gaps], [gap.us for gap in work.gaps], len(host_us)
    )
    return ShortenHost(tuple(np.minimum(own_us / np.maximum(host_us, 1e-9), 1).tolist()))


def action_at(replay: Replay, time_us: float) -> int:
    actions = replay.graph.actions
    return min(bisect_left(actions, time_us, key=lambda action: action.end_us), len(actions) - 1)
