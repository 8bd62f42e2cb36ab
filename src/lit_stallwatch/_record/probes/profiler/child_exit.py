"""Lets a forked child exit, once the profiler has been used.

From its first use on, the profiler has a thread that waits on a condition variable. A forked child has the variable
but not the thread, and the destructor that C's `exit` runs waits for that thread for ever.

So such a child leaves out the C exit handlers that it has inherited, as a child of `multiprocessing` does. By then
Python has run its own exit handlers and has flushed its files.
"""

import ctypes
import functools
import os
import sys


@functools.cache
def let_forked_children_exit() -> None:
    """Call it before the profiler is used. It holds for the children's children too."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "on_exit"):  # only glibc has it
        return
    on_exit, at_exit, end, flush = libc.on_exit, libc["__cxa_atexit"], libc["_exit"], libc.fflush

    def in_child() -> None:
        # The latest handler runs first. `end` is given the exit status, and `flush` a null for all of C's streams.
        on_exit(end, None)
        at_exit(flush, None, None)

    os.register_at_fork(after_in_child=in_child)
