"""Compresses a window's trace, and writes its copy for the TensorBoard profiler tab."""

import gzip
import shutil
from contextlib import suppress
from functools import partial

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._store.folder import RunFolder, whole_file
from lit_stallwatch._traces.profiler_tab import write_for_tab

_GZIP_LEVEL = 3  # traces are repetitive, so a quick level already shrinks them well
_packing = partial(gzip.GzipFile, "", "wb", _GZIP_LEVEL)


def publish(folder: RunFolder, window: str, rank: int) -> None:
    exported = folder.exported(window, rank)
    if not exported.exists():
        return
    # A trace that can't be read gets no copy for the tab. The analysis reports what is wrong with it.
    with suppress(StallWatchError), whole_file(folder.for_tab(window, rank)) as file, _packing(file) as packed:
        write_for_tab(exported, packed)
    with whole_file(folder.raw(window, rank)) as file, _packing(file) as packed, exported.open("rb") as source:
        shutil.copyfileobj(source, packed)
    exported.unlink()
