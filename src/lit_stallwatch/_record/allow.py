"""Marks syncs as intended."""

import sys
from contextlib import ContextDecorator

# How many `allow_syncs` blocks are open. All threads share the count, so that it also covers autograd's thread.
_depth = 0


class allow_syncs(ContextDecorator):
    """Syncs inside this block, or decorated function, are intended: never a warning, never a test failure."""

    def __enter__(self) -> None:
        _change_depth(1)

    def __exit__(self, *exception: object) -> None:
        _change_depth(-1)


def allowed() -> bool:
    return _depth > 0


def _change_depth(by: int) -> None:
    global _depth
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        _depth += by
