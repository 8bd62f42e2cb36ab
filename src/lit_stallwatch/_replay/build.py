"""Builds the graph of some steps of a trace."""

from collections import defaultdict

import numpy as np

from lit_stallwatch._model.spans import covered_until, merge_spans
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import (
    ALLOCATOR_ROLES,
    BACKLOG_US,
    CALL_ROLES,
    HOST_ROLES,
    SLOW_CALL_US,
    STAGED_BYTES,
    SYNC_ROLES,
    Role,
    Trace,
)
from lit_stallwatch._replay.context import Context, contexts
from lit_stallwatch._replay.graph import Action, Graph, Wait, Work
from lit_stallwatch._replay.layout import Layout
from lit_stallwatch._replay.order import CLOCK_SLACK_US, Order

# These are estimates.
_PROFILER_US_PER_KERNEL = 0.5
_PYTHON_EVENT_COST = 0.3  # to the profiler, as a share of an operation's
_PLAIN_CALL_US = 5.0  # a runtime call that doesn't block
_COPY_SETUP_US, _DEFAULT_GAP_US = 2.0, 1.0
_MAX_GAP_US = 10.0  # between two queued kernels, or from a launch to its kernel. Both usually take a few microseconds
_MAX_WAKE_US = 25.0  # for a sync to return once its work has ended
_MIN_STAGING_BYTES_PER_US = 2e3  # a pageable upload that is slower was waiting. On an H100 they ran at 9 GB/s
_PURE_READS = ("aten::item", "aten::is_nonzero")  # operations that do nothing but read a value back
_PAGEABLE = (Role.PAGEABLE_UPLOAD, Role.PAGEABLE_DOWNLOAD)
_UPLOADS = (Role.UPLOAD, Role.PAGEABLE_UPLOAD)
_COPIES = (*_UPLOADS, Role.DOWNLOAD, Role.PAGEABLE_DOWNLOAD)


def build_graph(
    trace: Trace, layout: Layout, spans: list[tuple[float, float]], warned: frozenset[int] = frozenset()
) -> Graph:
    """Builds the graph of the steps in `spans`. `warned` holds the call sites whose syncs raise torch's warning."""
    host = trace.rows(*HOST_ROLES)
    # Python frames and ranges that opened earlier still give the context.
    host_rows = host[(trace.end[host] > spans[0][0]) & (trace.start[host] < spans[-1][1])]
    builder = _Builder(trace, layout, host_rows, contexts(trace, host_rows, warned))
    for start, end in spans:
        builder.add_step(start, end)
    builder.graph.looped = layout.source != "whole"
    if (last := builder.order.last.get(builder.graph.main_stream)) is not None:
        for work in (action.work for action in builder.graph.actions):
            if work and work.index in builder.order.early:
                work.after += (last,)  # which here means that work in the simulation's previous lap
    return builder.graph


def pinned_bytes_per_us(trace: Trace) -> float:
    """Returns the speed of a pinned copy: that of the trace's large ones, or else a guess from the kind of GPU."""
    rows = np.flatnonzero(np.isin(trace.role, (Role.UPLOAD, Role.DOWNLOAD)) & (trace.detail > 4 * STAGED_BYTES))
    if (took := (trace.end[rows] - trace.start[rows]).sum()) > 0:
        return float(trace.detail[rows].sum() / took)
    # About what 16 lanes of PCIe carry: version 5 from Hopper (9) on, version 4 for Ampere and Ada (8), and else
    # version 3. An unknown GPU is given the middle one.
    major = trace.compute_major or 8
    return 50e3 if major >= 9 else 24e3 if major == 8 else 12e3


def _lookup_spans(trace: Trace, rows: Array) -> tuple[Array, Array]:
    """Returns the start and end of the time that we spent finding the line of each sync.

    That runs from the end of the operation, through torch's warning, to our mark in the trace.
    """
    at = np.flatnonzero(trace.role[rows[:-1]] == Role.LOOKUP)
    start, end = trace.start[rows[at]], trace.end[rows[at]]
    ends = np.r_[0.0, np.sort(trace.end[rows])]
    before = ends[np.searchsorted(ends, start, side="right") - 1]
    marked = trace.role[rows[at + 1]] == Role.SITE_MARK
    return np.maximum(before, start - BACKLOG_US), np.where(marked, trace.start[rows[at + 1]], end)


class _Builder:
    """Walks through a trace's runtime calls in time order, and turns them into the actions and work of a graph."""

    def __init__(self, trace: Trace, layout: Layout, host_rows: Array, context: dict[int, Context]) -> None:
        self.trace, self.layout, self.context = trace, layout, context
        self.calls = host_rows[trace.role[host_rows] >= CALL_ROLES[0]]
        loop_rows = host_rows[np.isin(trace.lane[host_rows], layout.lanes)]
        self.event_times = trace.start[loop_rows]
        python = np.isin(trace.role[loop_rows], (Role.PYTHON, Role.MODULE))
        self.event_totals = np.r_[0.0, np.cumsum(np.where(python, _PYTHON_EVENT_COST, 1.0))]
        began, self.lookup_ends = _lookup_spans(trace, loop_rows)
        self.lookup_totals = np.r_[0.0, np.cumsum(self.lookup_ends - began)]
        self.pinned_speed = pinned_bytes_per_us(trace)

        wanted = np.isin(layout.launch, self.calls)
        self.launched: dict[int, list[int]] = defaultdict(list)
        for row, call in zip(layout.work[wanted].tolist(), layout.launch[wanted].tolist(), strict=True):
            self.launched[call].append(row)
        records = trace.rows(Role.SYNC_RECORD)
        records = records[np.isin(trace.link[records], trace.link[self.calls])]
        self.records = dict(zip(trace.link[records].tolist(), records.tolist(), strict=True))

        lanes = np.unique(trace.lane[layout.work]).tolist()
        self.streams = {lane: index for index, lane in enumerate(lanes)}
        self.graph = Graph(streams=max(len(lanes), 1), main_stream=self.streams.get(layout.main_stream, 0))
        first, last = merge_spans(trace.start[layout.work], trace.end[layout.work])
        edges = np.column_stack([first, last]).ravel()
        # For interpolating the device's total busy time up to any moment.
        self.busy = edges, covered_until(first, last, edges)
        self.gaps, self.usual_gap = self._measure_gaps(wanted)

        self.order = Order(self.graph.streams, self.graph.main_stream)
        self.staged = 0  # bytes of pageable uploads since the last kernel
        self.backlog_us = 0.0
        # How far the host's timeline has been turned into actions, the profiler events up to there, and the time since
        # then that the next action must leave out.
        self.now = self.counted = self.skipped_us = 0.0
        self.copy: Action | None = None  # the latest
        self.copy_wait_reason = Wait.READ  # for a sync that ends that copy
        self.part = 0

    def _measure_gaps(self, wanted: Array) -> tuple[dict[int, float], float]:
        """Returns the gap before each piece of work that was already queued, and the median of those gaps.

        Also sets the graph's launch latency, from the work that was launched onto an idle stream.
        """
        trace, work, launch = self.trace, self.layout.work[wanted], self.layout.launch[wanted]
        order = np.argsort(trace.lane[work], kind="stable")
        work, launch = work[order], launch[order]
        same = trace.lane[work[1:]] == trace.lane[work[:-1]]
        before, work, launch = trace.end[work[:-1]][same], work[1:][same], launch[1:][same]
        gap = trace.start[work] - before
        queued = (trace.end[launch] < before - _MAX_GAP_US) & (gap < _MAX_GAP_US)
        if (idle := trace.start[launch] > before).any():
            latency = np.median((trace.start[work] - trace.end[launch])[idle])
            self.graph.latency_us = float(np.clip(latency, 0, _MAX_GAP_US))
        usual = max(float(np.median(gap[queued])), 0.0) if queued.any() else _DEFAULT_GAP_US
        return dict(zip(work[queued].tolist(), gap[queued].tolist(), strict=True)), usual

    def add_step(self, start: float, end: float) -> None:
        trace, layout = self.trace, self.layout
        calls = self.calls[(trace.start[self.calls] >= start) & (trace.start[self.calls] < end)]
        cuts = np.flatnonzero((layout.part_start > start) & (layout.part_start < end))
        moments = [(time, -1, int(layout.part[cut])) for time, cut in zip(layout.part_start[cuts], cuts, strict=True)]
        moments += [(time, row, 0) for time, row in zip(trace.start[calls].tolist(), calls.tolist(), strict=True)]
        self.now, self.counted = start, self._events_before(start)
        self.part = int(layout.part_at(np.array([start]))[0])
        self.skipped_us = 0.0
        for time, row, part in sorted(moments):
            if row >= 0:
                self._add_call(row, time)
            else:
                self._advance(time)
                self.part = part
        self._advance(end)
        self.graph.steps += 1

    def _events_before(self, time: float) -> float:
        return float(self.event_totals[self.event_times.searchsorted(time)])

    def _advance(self, time: float) -> Action:
        """Adds an action for the host's time from the end of the previous action until `time`."""
        time = max(float(time), self.now)
        counted = self._events_before(time)
        if len(self.lookup_ends):
            self.skipped_us += float(np.ptp(self.lookup_totals[self.lookup_ends.searchsorted([self.now, time])]))
        action = Action(self.graph.steps, self.part, max(time - self.now - self.skipped_us, 0), counted - self.counted)
        action.end_us, self.now, self.counted, self.skipped_us = time, time, counted, 0.0
        self.graph.actions.append(action)
        return action

    def _add_call(self, row: int, start: float) -> None:
        trace = self.trace
        role, end, link = Role(trace.role[row]), float(trace.end[row]), int(trace.link[row])
        rows = self.launched.get(row)
        if role == Role.EVENT_RECORD:
            self.order.note_record(link)
        elif role == Role.STREAM_WAIT:
            self._note_stream_wait(link)
        if trace.lane[row] not in self.layout.lanes:
            if rows:  # another thread's launch: it takes none of the loop's time
                self._advance(start).work = self._add_work(rows, end)
            return
        waits = role in SYNC_ROLES or role == Role.BLOCKING_COPY or role in ALLOCATOR_ROLES
        if role == Role.DEVICE_SYNC and self._is_profilers_own_sync(row):
            self.skipped_us += end - start
        elif rows and trace.role[rows[0]] in _COPIES:
            self._add_copy(row, rows, start, end, waits)
        elif waits:
            self._add_wait(row, role, start, end)
        else:
            if rows:
                self.backlog_us = trace.start[rows[0]] - end
            # While the device is far behind, a slow call was waiting for room in the launch queue. The replay models
            # that queue itself, so the wait is left out.
            if end - start > SLOW_CALL_US and self.backlog_us > BACKLOG_US and role != Role.GRAPH_LAUNCH:
                self.skipped_us += end - start - _PLAIN_CALL_US
            if rows:
                action = self._call_action(row, end)
                action.work = self._add_work(rows, end)

    def _call_action(self, row: int, time: float) -> Action:
        action = self._advance(time)
        action.context, action.call, action.row = self.context[row], self.trace.name(row), row
        return action

    def _is_profilers_own_sync(self, row: int) -> bool:
        """Whether a device sync is the one that the profiler makes as it stops."""
        trace = self.trace
        if self.context[row].location is not None or self.context[row].annotation:
            return False
        later = trace.role[row + 1 :]
        return not ((later == Role.OP) | (later == Role.LAUNCH) | (later == Role.DEVICE_SYNC)).any()

    def _add_work(self, rows: list[int], launched: float) -> Work:
        """Returns the work for the device spans of one call, which returned at the time `launched`."""
        trace, first = self.trace, rows[0]
        start, end = float(trace.start[first]), float(trace.end[rows].max() if len(rows) > 1 else trace.end[first])
        us = end - start
        if len(rows) > 1:  # a CUDA graph is replayed as one block, less its wide gaps, which the profiler causes
            starts, ends = merge_spans(trace.start[rows], trace.end[rows])
            us = float((ends - starts).sum() + np.minimum(starts[1:] - ends[:-1], _MAX_GAP_US).sum())
        stream = self.streams[int(trace.lane[first])]
        # Kernels on one stream can overlap a little, which shows as a negative gap. Neither that nor the profiler's
        # cost may take off more than half of the work, so that durations stay positive.
        gap = max(self.gaps.get(first, self.usual_gap), -us / 2)
        us = max(us - _PROFILER_US_PER_KERNEL * len(rows), us / 2)
        own = [self.order.last[stream]] if stream in self.order.last else []
        collective = trace.role[first] == Role.COLLECTIVE
        index, after = self.order.add(stream, launched, start, end, collective=collective)
        if own and self.graph.streams > 1:
            # Streams share the GPU. Work that was ready, but waited while other streams ran, keeps that delay.
            ready = max(launched + self.graph.latency_us, *(self.order.ends[work] + gap for work in (*after, *own)))
            us += float(np.ptp(np.interp([ready, start], *self.busy))) if start > ready else 0.0
        self.graph.works = index + 1
        self.staged = 0 if trace.role[first] == Role.KERNEL else self.staged
        return Work(index, stream, us, gap, us, after)

    def _note_stream_wait(self, link: int) -> None:
        record = self.records.get(link)
        if record is None:
            self.order.note_wait(None, None)
        elif (waiter := self.streams.get(int(self.trace.lane[record]))) is not None:
            self.order.note_wait(waiter, int(self.trace.detail[record]))

    def _add_copy(self, row: int, rows: list[int], start: float, end: float, waits: bool) -> None:
        trace, copy = self.trace, rows[0]
        role, size = trace.role[copy], max(int(trace.detail[copy]), 0)
        staged = role == Role.PAGEABLE_UPLOAD and end - start > SLOW_CALL_US
        # Once the driver's buffer is full, the call lasts until the stream has caught up.
        buffer_full = staged and end - start > BACKLOG_US and abs(trace.start[copy] - end) < BACKLOG_US
        self.staged += size if role == Role.PAGEABLE_UPLOAD else 0
        waits = waits or buffer_full or role == Role.PAGEABLE_DOWNLOAD or self.staged > STAGED_BYTES
        self.staged = 0 if waits else self.staged
        action = self._call_action(row, min(end, start + (_PLAIN_CALL_US if waits else SLOW_CALL_US)))
        work = action.work = self._add_work(rows, end)
        action.bytes, action.pageable = size, role in _PAGEABLE
        if action.pageable:
            work.pinned_us = min(work.us, _COPY_SETUP_US + size / self.pinned_speed)
        self.copy, self.copy_wait_reason = action, Wait.UPLOAD if role in _UPLOADS else Wait.READ
        if waits:
            action.wait, action.streams = self.copy_wait_reason, (work.stream,)
            action.tail_us = max(end - max(self.order.ends[-1], self.now), 0)
        elif staged and end - start < BACKLOG_US + size / _MIN_STAGING_BYTES_PER_US:
            action.wait, action.tail_us = Wait.UPLOAD, end - self.now  # it waits for no stream, but takes time
        action.traced_wait_us, self.now = max(end - self.now, 0), max(self.now, end)

    def _add_wait(self, row: int, role: Role, start: float, end: float) -> None:
        """Adds the action for a call that blocks the host: a sync, a blocking copy, or a call to allocate or free."""
        # A copy's sync follows it at once, so only the last three actions are searched.
        previous = next((earlier for earlier in self.graph.actions[:-4:-1] if earlier.call), None)
        action = self._call_action(row, start)
        done = {
            stream: work for stream, work in self.order.last.items() if self.order.ends[work] <= end + CLOCK_SLACK_US
        }
        action.wait, record = Wait.EXPLICIT, self.records.get(int(self.trace.link[row]))
        if role in (Role.DEVICE_SYNC, Role.FREE, Role.HOST_FREE):
            action.streams = self._synced_device(record, done)
        elif role == Role.EVENT_SYNC:
            action.awaited = self.order.awaited(None if record is None else int(self.trace.detail[record]), end)
        elif role in (Role.STREAM_SYNC, Role.BLOCKING_COPY):
            action.streams = self._synced_streams(record, done)
            if previous and self._finishes_copy(action, previous):
                # The copy and its sync are one stall, and torch raises one warning for both.
                action.wait, previous.context = self.copy_wait_reason, action.context
                action.bytes, action.pageable = previous.bytes, previous.pageable
                action.streams = (previous.work.stream,) if previous.work else action.streams
                previous.wait, previous.streams = action.wait, action.streams
                action.host_us, previous.tail_us = 0.0, previous.tail_us + action.host_us
                action.call = None
        waited = [*action.awaited, *(done[stream] for stream in action.streams if stream in done)]
        action.tail_us = max(end - max([start, *(self.order.ends[work] for work in waited)]), 0)
        if role in ALLOCATOR_ROLES:
            action.wait = Wait.DEVICE_MEMORY if role in (Role.MALLOC, Role.FREE) else Wait.PINNED_MEMORY
        else:  # anything longer was a wait for work that was queued before the trace began
            action.tail_us = min(action.tail_us, _MAX_WAKE_US)
        action.traced_wait_us, self.now = end - start, max(self.now, end)
        if previous and action.wait == Wait.READ and (context := self.context[row]).op in _PURE_READS:
            # Such an operation does nothing but read, so removing the sync also removes the host time around it.
            before = min(max(start - float(self.trace.start[context.op_row]) - previous.tail_us, 0), previous.host_us)
            after = min(max(float(self.trace.end[context.op_row]) - end, 0), SLOW_CALL_US)
            previous.host_us, self.skipped_us = previous.host_us - before, self.skipped_us + after
            action.tail_us += min(before, SLOW_CALL_US) + after
            previous.host_us += max(before - SLOW_CALL_US, 0)

    def _finishes_copy(self, sync: Action, previous: Action) -> bool:
        """Whether the sync belongs to the copy just before it, as in a blocking `.to()` or an `.item()`."""
        if previous is not self.copy or not (sync.context and previous.context):
            return False
        if sync.context.op_row >= 0 or previous.context.op_row >= 0:
            return sync.context.op_row == previous.context.op_row
        return sync.host_us < SLOW_CALL_US

    def _synced_device(self, record: int | None, done: dict[int, int]) -> tuple[int, ...]:
        """Returns the streams of the one GPU that a device-wide sync waits for."""
        trace, by_device = self.trace, defaultdict(list)
        for lane, stream in self.streams.items():
            by_device[trace.lane_process[lane]].append(stream)
        if len(by_device) < 2:
            return tuple(range(self.graph.streams))
        if record is not None:
            return tuple(by_device.get(trace.lane_process[trace.lane[record]], ()))
        # The trace doesn't say which GPU it was. Of those that were done when the call returned, take the last to
        # finish.
        finished = {
            tuple(streams): max(self.order.ends[done[stream]] for stream in used)
            for streams in by_device.values()
            if (used := [stream for stream in streams if stream in self.order.last]) and set(used) <= done.keys()
        }
        return max(finished, key=finished.__getitem__, default=())

    def _synced_streams(self, record: int | None, done: dict[int, int]) -> tuple[int, ...]:
        """Returns the streams that a stream sync waited for, as the trace records or else its timing suggests."""
        if record is not None:
            stream = self.streams.get(int(self.trace.lane[record]))
            return () if stream is None else (stream,)
        if self.order.last_stream in done:
            return (self.order.last_stream,)
        return tuple(done) if self.order.last else (self.graph.main_stream,)
