"""Opens the callbacks that earlier releases pickled, as in a checkpoint. tests/data/formats has a sample of each.

The second release named `_config.Options` and the classes' modules in `_adapters`, so those must stay where they are.
"""

import os
import sys
from typing import Any

_FIRST_RELEASES_MODULES = (
    "_integrations", "_integrations.lightning", "_integrations.loop", "_integrations.transformers",
    "_live", "_live.session", "_capture", "_capture.patches", "_capture.sites",
)  # fmt: skip
_FIRST_WATCHERS_RUN = ("_session", "_ended", "_thread", "_first", "_running")


class _Dropped:
    """The first release's `Watcher` was pickled with its session, which had measured nothing."""


Session = Patches = Sites = _Dropped


def __getattr__(name: str) -> Any:
    if name not in ("StallWatch", "HFStallWatch", "Watcher"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(sys.modules["lit_stallwatch"], name)


def stand_in_for_old_modules() -> None:
    sys.modules.update({f"lit_stallwatch.{name}": sys.modules[__name__] for name in _FIRST_RELEASES_MODULES})


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A callback's pickled attributes, in today's form."""
    if isinstance(old := state["_options"], dict):
        return state
    state = {name: value for name, value in state.items() if name not in _FIRST_WATCHERS_RUN}
    state["_options"] = {name: getattr(old, name) for name in old.__slots__ if hasattr(old, name)}
    if "_all_loggers" in state:
        state["_options"]["all_loggers"] = state.pop("_all_loggers")
    if "_forwarding" in state:
        state["_forwarding"] = os.fspath(state["_forwarding"])
    return state
