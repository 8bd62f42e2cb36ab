"""Packs a window's trace, and writes its copy for the TensorBoard profiler tab."""

import gzip
import shutil
from contextlib import suppress

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._store.folder import RunFolder, whole_file
from lit_stallwatch._traces.profiler_tab import write_for_tab

_LEVEL = 3


def publish(folder: RunFolder, window: str, rank: int) -> None:
    exported = folder.exported(window, rank)
    if not exported.exists():
        return
    with suppress(StallWatchError), whole_file(folder.for_tab(window, rank)) as file:  # the analysis says why
        with gzip.GzipFile("", "wb", _LEVEL, file) as packed:
            write_for_tab(exported, packed)
    with whole_file(folder.raw(window, rank)) as file, gzip.GzipFile("", "wb", _LEVEL, file) as packed:
        with exported.open("rb") as source:
            shutil.copyfileobj(source, packed)
    exported.unlink()
