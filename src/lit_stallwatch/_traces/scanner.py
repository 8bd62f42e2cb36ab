"""Streams the event array of a trace file, and recovers from damage event by event."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._traces.source import CHUNK_BYTES, Progress, read_chunks

MAX_EVENT_BYTES = 32 << 20  # buffered without finding an event, so that a file which is no trace can't fill the memory
_ARRAY = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_EVENT_KEY = r'\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp)"\s*:'
_NEXT_EVENT = re.compile(rf"\}}\s*,\s*(?={_EVENT_KEY})")
_NEXT_EVENT_BYTES = re.compile(_NEXT_EVENT.pattern.encode())
_SEPARATOR = re.compile(r"[\s,]*")
_SURROGATE = re.compile("[\ud800-\udfff]")

Event = TypeVar("Event")


def starts_like_a_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_ARRAY.search(file.read(CHUNK_BYTES)))


class Scanner(Generic[Event]):
    """Yields a trace's events in batches. `skipped` and `complete` are final only once the iteration has ended."""

    def __init__(
        self, path: Path, event_type: type[Event], progress: Progress | None = None, raw_args: tuple[str, ...] = ()
    ) -> None:
        """`raw_args` are the keys of an event's `args` that `event_type` leaves as JSON."""
        self.skipped = 0
        self.complete = False
        self._path, self._type, self._raw_args = path, event_type, raw_args
        self._progress, self._found_events = progress, False
        self._chunks = read_chunks(path, self._report_progress)
        self._fast = msgspec.json.Decoder(list[event_type], strict=False)  # type: ignore[valid-type]
        self._lenient = json.JSONDecoder(strict=False)
        self._head = self._tail = b""

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            for events in self._batches():
                self._found_events |= bool(events)
                yield events
        except RecursionError:
            raise StallWatchError(f"{self._path} nests JSON a thousand levels deep, which no trace does.") from None
        finally:
            self._chunks.close()  # the generator holds the file open, and refers back to this scanner

    def metadata(self) -> dict[str, Any]:
        """Returns the file's other top-level keys, from both before and after the events."""
        if self._head.strip() == b"[":
            return {}
        # The tail may be invalid JSON, as the profiler writes the file's path there unescaped.
        for tail in (self._tail, b"}"):
            try:
                found = self._lenient.decode((self._head + b"]" + tail).decode(errors="replace"))
            except (ValueError, RecursionError):
                continue
            if isinstance(found, dict):
                found.pop("traceEvents", None)
                return found
        return {}

    def _report_progress(self, path: Path, done: float) -> None:
        # A file that turns out not to be a trace gets an error and no progress.
        if self._progress and self._found_events:
            self._progress(path, done)

    def _batches(self) -> Iterator[list[Event]]:
        buffer = self._read_to_events()
        while more := self._read_more(len(buffer)):
            buffer += more
            if not self.complete:
                events, buffer = self._take_events(buffer)
                yield events
            if len(buffer) > MAX_EVENT_BYTES:
                raise StallWatchError(f"{self._path} runs for {MAX_EVENT_BYTES >> 20} MiB without an event.")
        if not self.complete:
            events, buffer = self._take_one_by_one(buffer, final=True)
            yield events
        self._tail = buffer

    def _read_to_events(self) -> bytes:
        """Reads up to the opening bracket of the event array, and returns the bytes already read beyond it."""
        buffer = b""
        while more := self._read_more(len(buffer)):
            buffer += more
            if match := _ARRAY.search(buffer):
                self._head = buffer[: match.end()]
                return buffer[match.end() :]
            if len(buffer) > MAX_EVENT_BYTES or buffer.lstrip()[:1] not in b"{":
                break
        problem = "is not a profiler trace: it has no list of events" if buffer.strip() else "is empty"
        raise StallWatchError(f"{self._path} {problem}. Write one with torch.profiler's export_chrome_trace().")

    def _read_more(self, held: int) -> bytes:
        """Reads enough to double the `held` bytes, so that a long stretch with no event is seldom rescanned."""
        chunks, wanted = [], min(held, MAX_EVENT_BYTES - held)
        for chunk in filter(None, self._chunks):
            chunks.append(chunk)
            if (wanted := wanted - len(chunk)) <= 0:
                break
        return b"".join(chunks)

    def _take_events(self, buffer: bytes) -> tuple[list[Event], bytes]:
        """Decodes the complete events in the buffer, in one call if possible. Returns them and the bytes left over."""
        # Any boundary between events will do that is near the end. The last 8 KiB hold several.
        if cut := _NEXT_EVENT_BYTES.search(buffer, max(0, len(buffer) - 8192)):
            try:
                return self._fast.decode(b"[" + buffer[: cut.start() + 1] + b"]"), buffer[cut.end() :]
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass  # the buffer holds damage or the end of the array, or the cut fell inside an event
        return self._take_one_by_one(buffer, final=False)

    def _take_one_by_one(self, buffer: bytes, *, final: bool) -> tuple[list[Event], bytes]:
        text = buffer.decode(errors="surrogateescape")
        events: list[Event] = []
        at = 0
        while (at := _SEPARATOR.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self.complete, at = True, at + 1
                break
            try:
                value, at = self._lenient.raw_decode(text, at)
            except ValueError:
                following = _NEXT_EVENT.search(text, at)
                if following is None:
                    self.skipped += final
                    break
                self.skipped, at = self.skipped + 1, following.end()
                continue
            try:
                events.append(msgspec.convert(self._with_raw_args(_with_valid_name(value)), self._type, strict=False))
            except (msgspec.ValidationError, UnicodeError):
                self.skipped += 1
        return events, text[at:].encode(errors="surrogateescape")

    def _with_raw_args(self, event: Any) -> Any:
        if isinstance(event, dict) and isinstance(args := event.get("args"), dict):
            args.update({key: msgspec.Raw(json.dumps(args[key])) for key in self._raw_args if key in args})
        return event


def _with_valid_name(event: Any) -> Any:
    """Replaces the bytes in an event's name that were not valid UTF-8."""
    if isinstance(event, dict) and isinstance(name := event.get("name"), str) and not name.isascii():
        event["name"] = _SURROGATE.sub("\ufffd", name)
    return event
