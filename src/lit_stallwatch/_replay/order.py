"""Works out which work waits for which, across streams.

A trace seldom says which event a wait is for, and only sometimes which stream waits. So a wait keeps the order that the
trace shows: the next work follows everything that was queued before the wait and had ended when that work began.
"""

from bisect import bisect

CLOCK_SLACK_US = 3.0  # how far timestamps may be out of order, as the host's and the device's clocks differ a little
_LATE_US, _JUST_BEFORE_US = 25.0, 200.0  # the first is well above launch latency


class Order:
    """Tracks the dependencies between streams. Work is numbered in launch order, and times are those of the trace."""

    def __init__(self, streams: int, main_stream: int) -> None:
        self.ends: list[float] = []
        self.last: dict[int, int] = {}  # the latest work of each stream
        # Work that waits for the main stream before the trace shows any work there, and so waits for the previous step.
        self.early: list[int] = []
        self.last_stream: int | None = None
        self._main_stream = main_stream
        self._on_stream: list[list[int]] = [[] for _ in range(streams)]
        self._collectives: set[int] = set()
        self._recorded: dict[int, int] = {}  # how much work had been launched as each event was recorded
        # For each stream with a pending wait: how much work it waits for, and whether the trace named that stream.
        self._waiting: dict[int, tuple[int, bool]] = {}

    def note_record(self, event: int) -> None:
        self._recorded[event] = len(self.ends)

    def note_wait(self, waiter: int | None, event: int | None) -> None:
        """Notes that a stream waits for an event. Either is None if the trace doesn't say which one it is."""
        launched = self._recorded.get(-1 if event is None else event, len(self.ends))
        for stream in range(len(self._on_stream)) if waiter is None else [waiter]:
            before, certain = self._waiting.get(stream, (0, False))
            self._waiting[stream] = max(before, launched), certain or waiter is not None

    def add(
        self, stream: int, launched: float, start: float, end: float, *, collective: bool
    ) -> tuple[int, tuple[int, ...]]:
        """Adds a piece of work. Returns its number, and the work on other streams that it must follow."""
        if stream in self._waiting and stream != self._main_stream and self._main_stream not in self.last:
            self.early.append(len(self.ends))
        awaited, certain = self._waiting.pop(stream, (0, False))
        # Collectives are meant to overlap with other work, so a wait for one counts only if the trace records it.
        after = [work for work in self._last_ended(awaited, start) if certain or work not in self._collectives]
        ready = max([launched, *(self.ends[work] for work in (*after, *self._on_stream[stream][-1:]))])
        if start - ready > _LATE_US:  # work that starts late, just as other work ends, was waiting for that
            latest = max(self._last_ended(len(self.ends), start), key=self.ends.__getitem__, default=None)
            if latest is not None and self.ends[latest] > max(ready, start - _JUST_BEFORE_US):
                after.append(latest)
        index, own = len(self.ends), self.last.get(stream)
        self.ends.append(end)
        self._on_stream[stream].append(index)
        if collective:
            self._collectives.add(index)
        self.last[stream], self.last_stream = index, stream
        return index, tuple(work for work in after if work != own)

    def awaited(self, event: int | None, returned: float) -> tuple[int, ...]:
        """Returns the work that an event sync waited for.

        If the event is unknown, it is taken to be the latest one that had completed when the sync returned.
        """
        if event in self._recorded:
            return tuple(self._last_ended(self._recorded[event], returned))
        main = self._on_stream[self._main_stream]
        for launched in reversed(self._recorded.values()):
            if not (queued := bisect(main, launched - 1)) or self.ends[main[queued - 1]] <= returned + CLOCK_SLACK_US:
                return tuple(self._last_ended(launched, returned))
        return () if self._recorded else tuple(self._last_ended(len(self.ends), returned))

    def _last_ended(self, launched: int, time: float) -> list[int]:
        """Returns each stream's last work to have ended by `time`, among the first `launched` pieces of work."""
        found = []
        for works in self._on_stream if launched else ():
            queued = bisect(works, launched - 1)
            if ended := bisect(works, time + CLOCK_SLACK_US, hi=queued, key=self.ends.__getitem__):
                found.append(works[ended - 1])
        return found
