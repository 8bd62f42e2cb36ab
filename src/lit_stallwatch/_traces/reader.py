"""A trace file to a `Trace`."""

from array import array
from collections import defaultdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, Struct, field

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._model.steps import Array
from lit_stallwatch._model.trace import DEVICE_ROLES, HOST_ROLES, Role, Trace
from lit_stallwatch._traces.inputs import parse_inputs
from lit_stallwatch._traces.names import frame_of, label_of
from lit_stallwatch._traces.scanner import Scanner
from lit_stallwatch._traces.source import Progress

_HOUR_US = 3.6e9
# The older autograd profiler writes no category, and names the process instead.
_LEGACY: dict[int | str, str] = {"CPU functions": "operator"}


class _Args(Struct, frozen=True, gc=False):
    correlation: float = -1.0
    sequence: float = field(default=-1.0, name="Sequence number")
    bytes: float = -1.0
    recorded_by: float = field(default=-1.0, name="wait_on_cuda_event_record_corr_id")
    stack: str | None = field(default=None, name="Call stack")
    # Few of these are ever looked at, so they are decoded only then.
    dims: Raw = field(default=Raw(), name="Input Dims")
    types: Raw = field(default=Raw(), name="Input type")
    concrete: Raw = field(default=Raw(), name="Concrete Inputs")


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _Args | None = None


_NO_ARGS = _Args()
_RAW_ARGS = ("Input Dims", "Input type", "Concrete Inputs")


class _Columns:
    def __init__(self) -> None:
        # By category, name, process and thread. One look-up for each event is quicker than two.
        self.kinds: dict[tuple[str, str, int | str, int | str], int] = defaultdict(count().__next__)
        self.stacks: dict[str, int] = defaultdict(count().__next__)
        self.inputs: dict[tuple[bytes, bytes, bytes], int] = defaultdict(count().__next__)
        self._columns: dict[str, array[Any]] = {name: array("i") for name in ("kind", "inputs")}
        self._columns |= {name: array("d") for name in ("start", "duration", "link", "detail")}

    def add(self, events: list[_Event]) -> None:
        spans = [event for event in events if event.ph == "X"]
        args = [span.args or _NO_ARGS for span in spans]
        kinds, stacks, inputs = self.kinds, self.stacks, self.inputs
        columns: dict[str, list[Any]] = {
            "kind": [kinds[span.cat, span.name, span.pid, span.tid] for span in spans],
            "inputs": [inputs[bytes(a.dims), bytes(a.types), bytes(a.concrete)] if a.dims else -1 for a in args],
            "start": [span.ts for span in spans],
            "duration": [span.dur for span in spans],
            "link": [a.correlation if a.correlation >= 0.0 else a.sequence for a in args],
            "detail": [stacks[a.stack] if a.stack else a.bytes if a.bytes >= 0.0 else a.recorded_by for a in args],
        }
        for name, values in columns.items():
            self._columns[name].fromlist(values)

    def take(self, name: str) -> Array:
        return np.asarray(self._columns.pop(name))


def read_trace(path: Path, progress: Progress | None = None) -> Trace:
    scanner, columns = Scanner(path, _Event, progress, _RAW_ARGS), _Columns()
    for events in scanner:
        columns.add(events)

    kind, start = columns.take("kind"), columns.take("start")
    names, label = _numbered([(cat or _LEGACY.get(pid, ""), name) for cat, name, pid, _ in columns.kinds], kind)
    lanes, lane = _numbered([(pid, tid) for _, _, pid, tid in columns.kinds], kind)
    labels = [label_of(*key) for key in names]
    with np.errstate(all="ignore"):  # a damaged file may hold any number
        end = start + columns.take("duration")
    role = np.array([entry.role for entry in labels], dtype=np.int8)[label]
    known = role != Role.IGNORED
    usable = known & _has_possible_times(role, start, end)
    if not usable.any():
        raise StallWatchError(f"{path} holds no PyTorch profiler events. Record it with torch.profiler.profile().")
    order = np.flatnonzero(usable)
    # To the nanosecond, so that a span which starts as another ends is not taken to be inside it.
    origin = start[order].min()
    start, end = (np.round(times[order] - origin, 3) for times in (start, end))
    by_time = _by_time(start, end, role[order])
    order, start, end = order[by_time], start[by_time], end[by_time]

    caveats = []
    if scanner.skipped:
        caveats.append(f"{path.name}: skipped {scanner.skipped} unreadable event(s).")
    if not scanner.complete:
        caveats.append(f"{path.name} is cut short: it was read as far as it goes, and the rest was skipped.")
    if mistimed := int(known.sum()) - len(order):
        caveats.append(f"{path.name}: skipped {mistimed} event(s) with impossible times.")
    recorded = list(columns.inputs)
    metadata = scanner.metadata()
    devices = metadata.get("deviceProperties")
    device = devices[0] if isinstance(devices, list) and devices else None
    return Trace(
        labels=labels,
        stacks=[tuple(filter(None, map(frame_of, stack.split(";")))) for stack in columns.stacks],
        label=label[order],
        role=role[order],
        lane=lane[order],
        start=start,
        end=end,
        link=_as_integers(columns.take("link")[order]),
        detail=_as_integers(columns.take("detail")[order]),
        lane_process=[process for process, _ in lanes],
        device=_get(device, "name", str) or None,
        compute_major=_get(device, "computeMajor", int),
        compute_minor=_get(device, "computeMinor", int),
        multiprocessors=_get(device, "numSms", int),
        inputs=columns.take("inputs")[order],
        read_inputs=cache(lambda number: parse_inputs(*recorded[number]) if number >= 0 else None),
        rank=_get(metadata.get("distributedInfo"), "rank", int),
        world_size=_get(metadata.get("distributedInfo"), "world_size", int),
        caveats=tuple(caveats),
        is_cut_short=not scanner.complete,
    )


def _numbered(keys: list[Any], rows: Array) -> tuple[list[Any], Array]:
    """The different keys, and for each of `rows`, which are places in `keys`, its key's place among those."""
    numbers: dict[Any, int] = defaultdict(count().__next__)
    found = np.array([numbers[key] for key in keys], np.int32)[rows]
    return list(numbers), found


def _by_time(start: Array, end: Array, role: Array) -> Array:
    """Of spans that start together, the outer one comes first. They are few, and sorting by three keys is slow."""
    order = np.argsort(start, kind="stable")
    same = np.diff(start[order]) == 0
    tied = order[is_tied := np.r_[same, False] | np.r_[False, same]]
    order[is_tied] = tied[np.lexsort((role[tied], -end[tied], start[tied]))]
    return order


def _has_possible_times(role: Array, start: Array, end: Array) -> Array:
    """Some drivers stamp kernels with time 0, which would read as days of idling."""
    sound: Array = (np.abs(start) < 1e18) & (end >= start) & (end < start + 24 * _HOUR_US)
    host = sound & (role >= HOST_ROLES[0]) & (role <= HOST_ROLES[1])
    if host.any():
        device = (role >= DEVICE_ROLES[0]) & (role <= DEVICE_ROLES[1])
        first, last = start[host].min(), end[host].max()
        sound &= ~device | ((start > first - _HOUR_US) & (start < last + _HOUR_US) & ((start > 0) | (first <= 0)))
    return sound


def _as_integers(values: Array) -> Array:
    return np.where(np.abs(values) < 2.0**62, values, -1).astype(np.int64)


def _get(mapping: Any, key: str, kind: type) -> Any:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    if isinstance(value, str):
        value = value.encode(errors="replace").decode()
    return value if isinstance(value, kind) else None
