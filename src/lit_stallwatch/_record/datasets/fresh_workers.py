"""What keeps a loader from having workers where they are not forked: on macOS, on Windows, and from Python 3.14 on.

Such a worker imports the main script again, and is sent its dataset as a pickle.
"""

import ast
import io
import multiprocessing
import pickle
import sys
from collections.abc import Iterator, Sized
from pathlib import Path
from types import FunctionType
from typing import Any

from lit_stallwatch._model.samples import Line, State
from lit_stallwatch._record.signals import pass_on_signals
from lit_stallwatch._record.source_lines import source_lines
from lit_stallwatch._record.warning_filters import ignoring_warnings

_MAX_OBJECTS, _MAX_ITEMS = 5000, 100  # a longer container holds samples
_OWN_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


def obstacles_to_starting(parts: dict[str, Any], stack: list[Line]) -> Iterator[State]:
    """`parts` are what a worker would be sent, and `stack` has the user's lines at a fetch."""
    # Without `allow_none`, asking would settle the method, and the script could no longer set it.
    if (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork":
        return
    script = getattr(sys.modules["__main__"], "__file__", None)  # a notebook has none
    for line in stack:
        if (line.file, line.function) == (script, "<module>") and _would_run_again(line):
            yield State("unguarded", "", line)
    pickler = _TrialPickler(has_script=script is not None)
    try:
        pickler.dump(parts)
    except _SeenEnough:
        pass
    except Exception as error:
        pass_on_signals(error)
        yield State("unpicklable", pickler.latest_name)


def _would_run_again(line: Line) -> bool:
    if Path(line.file).name == "__main__.py":  # a worker never imports that of a package
        return False
    with ignoring_warnings():
        tree = ast.parse("".join(source_lines(line.file)))
    guards = (each for each in ast.walk(tree) if isinstance(each, ast.If) and "__name__" in ast.unparse(each.test))
    return not any(each.lineno <= line.number <= (each.end_lineno or 0) for each in guards)


class _SeenEnough(Exception):
    pass


class _TrialPickler(pickle.Pickler):
    """It leaves out whatever pickles itself: that code might copy gigabytes, or change its object."""

    def __init__(self, *, has_script: bool) -> None:
        super().__init__(io.BytesIO())
        self.latest_name = ""
        self._has_script, self._objects = has_script, 0

    def persistent_id(self, value: Any) -> int | None:
        """A number for what is left out."""
        kind, self._objects = type(value), self._objects + 1
        if self._objects > _MAX_OBJECTS:
            raise _SeenEnough
        defined = value if issubclass(kind, FunctionType | type) else kind
        self.latest_name = defined.__qualname__
        if defined.__module__ == "__main__" and not self._has_script:
            raise pickle.PicklingError("a worker could not import it")
        if kind.__module__ in ("builtins", "collections", "functools", "types"):
            return 0 if issubclass(kind, Sized) and len(value) > _MAX_ITEMS else None
        pickles_itself = any(getattr(kind, name, None) is not getattr(object, name, None) for name in _OWN_PICKLING)
        return 0 if pickles_itself else None
