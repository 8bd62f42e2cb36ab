"""Marks syncs as intended."""

import sys
from contextlib import ContextDecorator

# One count for all threads, so that it holds on autograd's thread too.
_depth = 0


class allow_syncs(ContextDecorator):
    """Syncs inside this block, or decorated function, are intended: never a warning, never a test failure."""

    def __enter__(self) -> None:
        _deepen(1)

    def __exit__(self, *exception: object) -> None:
        _deepen(-1)


def allowed() -> bool:
    return _depth > 0


def _deepen(by: int) -> None:
    global _depth
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        _depth += by
