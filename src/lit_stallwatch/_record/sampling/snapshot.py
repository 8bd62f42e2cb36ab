"""Reads the stacks of all threads in one step, with no other thread running in between.

Python hands the interpreter lock over only between bytecodes. A sampler that ran any would often lose the lock, and
then see the line after a long call in place of the call. So each step here is a C function, and C's iterators join
them. No frame object outlives the call, so none of the job's variables is kept alive.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

Frame = tuple[CodeType, int | None, dict[str, Any], int]  # its code, line, globals, and the offset of its instruction
_READ_FRAME = attrgetter("f_code", "f_lineno", "f_globals", "f_lasti")


def snapshot(*first: Callable[[], Any]) -> tuple[list[Any], dict[int, list[Frame]]]:
    """Returns what each of `first` gives, and then each thread's frames, innermost first. `first` are C functions."""
    results = list(map(methodcaller("__call__"), [*first, *_reading_steps()]))
    return results[: len(first)], results[len(first) + 3]


def _reading_steps() -> list[Callable[[], Any]]:
    """The fourth gives the stacks. As variables of a frame that they read, they would be in a cycle with all frames."""
    was_collecting: list[bool] = []
    current: list[dict[int, FrameType]] = []
    innermost = chain.from_iterable(map(dict.values, current))
    # For each thread: frame, frame.f_back, frame.f_back.f_back, and so on until that is None.
    outwards: Iterator[Any] = map(accumulate, map(chain, zip(innermost), repeat(repeat("f_back"))), repeat(getattr))
    stacks = map(list, map(map, repeat(_READ_FRAME), map(takewhile, repeat(bool), outwards)))
    return [
        # Before Python 3.12, making a frame object can start a collection, which can deadlock or crash the process.
        partial(was_collecting.extend, starmap(gc.isenabled, [()])),
        gc.disable,
        partial(current.extend, starmap(sys._current_frames, [()])),
        partial(dict, zip(chain.from_iterable(current), stacks, strict=False)),
        current.clear,
        partial(list, starmap(gc.enable, compress([()], was_collecting))),
    ]
