"""Rewrites a trace so that torch-tb-profiler, which predates today's categories, reads it correctly."""

from io import BufferedIOBase
from pathlib import Path
from typing import Any

import msgspec

from lit_stallwatch._model.trace import OWN_MARK, STEP_MARK
from lit_stallwatch._traces.scanner import Scanner


def write_for_tab(source: Path, target: BufferedIOBase) -> None:
    scanner: Scanner[Any] = Scanner(source, dict[str, Any])
    # The metadata is known only after a whole pass, and the tab needs the events to be the file's last list.
    for _ in (first_pass := Scanner(source, _IgnoredEvent)):
        pass
    head = msgspec.json.encode({**first_pass.metadata(), "traceEvents": []})
    target.write(head.removesuffix(b"]}"))
    separator = b""
    for events in scanner:
        if kept := [event for event in events if _adapt(event)]:
            target.write(separator + msgspec.json.encode(kept)[1:-1])
            separator = b","
    target.write(b"]}")


class _IgnoredEvent(msgspec.Struct):
    pass


def _adapt(event: dict[str, Any]) -> bool:
    """Changes the event in place, and says whether to keep it."""
    category, name = event.get("cat"), event.get("name", "")
    if name.startswith(OWN_MARK) or (category == "gpu_user_annotation" and name.startswith(STEP_MARK)):
        return False
    if category == "user_annotation" and name.startswith(("enumerate(DataLoader)#", "Optimizer.")):
        event["cat"] = "cpu_op"
    elif category in ("cuda_runtime", "cuda_driver") and "External id" in event.get("args", {}):
        event["cat"] = "Runtime"
    return category is not None or event.get("ph") != "X"
