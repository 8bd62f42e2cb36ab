"""Finds the line that stalls a PyTorch job, and says how much faster the job will be once it is fixed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_stallwatch import _old_pickles
from lit_stallwatch._version import __version__ as __version__

if TYPE_CHECKING:
    from lit_stallwatch._adapters.find_syncs import find_syncs as find_syncs
    from lit_stallwatch._adapters.lightning import StallWatch as StallWatch
    from lit_stallwatch._adapters.loop import Watcher as Watcher
    from lit_stallwatch._adapters.transformers import HFStallWatch as HFStallWatch
    from lit_stallwatch._api import analyze as analyze
    from lit_stallwatch._fixes.graphs.module import graphed as graphed
    from lit_stallwatch._fixes.in_bfloat16 import in_bfloat16 as in_bfloat16
    from lit_stallwatch._fixes.in_channels_last import in_channels_last as in_channels_last
    from lit_stallwatch._record.allow import allow_syncs as allow_syncs
    from lit_stallwatch._report.report import Report as Report

# Imported on first use, so that reading a trace or starting pytest doesn't import torch.
_HOMES = {
    "HFStallWatch": "_adapters.transformers",
    "Report": "_report.report",
    "StallWatch": "_adapters.lightning",
    "Watcher": "_adapters.loop",
    "allow_syncs": "_record.allow",
    "analyze": "_api",
    "find_syncs": "_adapters.find_syncs",
    "graphed": "_fixes.graphs.module",
    "in_bfloat16": "_fixes.in_bfloat16",
    "in_channels_last": "_fixes.in_channels_last",
}
# HFStallWatch needs an extra, which `import *` must not.
__all__ = [
    "Report",
    "StallWatch",
    "Watcher",
    "allow_syncs",
    "analyze",
    "find_syncs",
    "graphed",
    "in_bfloat16",
    "in_channels_last",
]

_old_pickles.stand_in_for_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
