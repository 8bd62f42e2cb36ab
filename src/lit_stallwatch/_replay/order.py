"""Which work waits for which, across streams.

A trace seldom says which event a wait is for, and only sometimes which stream waits. So across a wait the order
that the trace shows is kept: work comes after all that was queued before the wait and had ended when it began.
"""

from bisect import bisect

CLOCK_SLACK_US = 3.0
_LATE_US, _JUST_BEFORE_US = 25.0, 200.0


class Order:
    """Work is numbered in the order of its launch. Times are as traced."""

    def __init__(self, streams: int, main_stream: int) -> None:
        self.ends: list[float] = []
        self.last: dict[int, int] = {}  # the latest work of each stream
        self.early: list[int] = []  # work that waits for the main stream before that has any: for the step before
        self.last_stream: int | None = None
        self._main_stream = main_stream
        self._on_stream: list[list[int]] = [[] for _ in range(streams)]
        self._collectives: set[int] = set()
        self._recorded: dict[int, int] = {}  # how much work had been launched as each event was recorded
        self._waiting: dict[int, tuple[int, bool]] = {}  # by stream: for that much work, and whether that is sure

    def note_record(self, event: int) -> None:
        self._recorded[event] = len(self.ends)

    def note_wait(self, waiter: int | None, event: int | None) -> None:
        launched = self._recorded.get(-1 if event is None else event, len(self.ends))
        for stream in range(len(self._on_stream)) if waiter is None else [waiter]:
            before, sure = self._waiting.get(stream, (0, False))
            self._waiting[stream] = max(before, launched), sure or waiter is not None

    def add(
        self, stream: int, launched: float, start: float, end: float, *, collective: bool
    ) -> tuple[int, tuple[int, ...]]:
        """The number of the new work, and the work on other streams that it comes after."""
        if stream in self._waiting and stream != self._main_stream and self._main_stream not in self.last:
            self.early.append(len(self.ends))
        awaited, sure = self._waiting.pop(stream, (0, False))
        # Collectives are there to be overlapped, so a wait for one is not assumed.
        after = [work for work in self._done(awaited, start) if sure or work not in self._collectives]
        ready = max([launched, *(self.ends[work] for work in (*after, *self._on_stream[stream][-1:]))])
        if start - ready > _LATE_US:  # work that starts late, just as other work ends, was waiting for that
            latest = max(self._done(len(self.ends), start), key=self.ends.__getitem__, default=None)
            if latest is not None and self.ends[latest] > max(ready, start - _JUST_BEFORE_US):
                after.append(latest)
        index, own = len(self.ends), self.last.get(stream)
        self.ends.append(end)
        self._on_stream[stream].append(index)
        self._collectives |= {index} if collective else set()
        self.last[stream], self.last_stream = index, stream
        return index, tuple(work for work in after if work != own)

    def awaited(self, event: int | None, returned: float) -> tuple[int, ...]:
        """What an event sync waited for: its event, or else the latest one that had completed when it returned."""
        if event in self._recorded:
            return tuple(self._done(self._recorded[event], returned))
        main = self._on_stream[self._main_stream]
        for launched in reversed(self._recorded.values()):
            if not (queued := bisect(main, launched - 1)) or self.ends[main[queued - 1]] <= returned + CLOCK_SLACK_US:
                return tuple(self._done(launched, returned))
        return () if self._recorded else tuple(self._done(len(self.ends), returned))

    def _done(self, launched: int, time: float) -> list[int]:
        """On each stream, the last of the first `launched` works to have ended by `time`."""
        found = []
        for works in self._on_stream if launched else ():
            queued = bisect(works, launched - 1)
            if ended := bisect(works, time + CLOCK_SLACK_US, hi=queued, key=self.ends.__getitem__):
                found.append(works[ended - 1])
        return found
