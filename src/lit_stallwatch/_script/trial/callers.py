"""What tells the making of one DataLoader from that of others at the same line."""

import os
import sys
import traceback
from typing import Any

from torch.utils.data import Subset

from lit_stallwatch._model.script_layout import Caller
from lit_stallwatch._source.variant import is_editable

_MAX_SPLIT_NAME_CHARACTERS = 40
_OURS = "lit_stallwatch."


def callers_with(dataset: object) -> list[Caller]:
    """The lines that are running now in files that can be edited, innermost first."""
    callers = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = os.path.realpath(frame.f_code.co_filename)
        if is_editable(path) and not str(frame.f_globals.get("__name__")).startswith(_OURS):
            variables = dict(frame.f_locals)
            texts = {name: value for name, value in variables.items() if _is_short_text(value)}
            names = [name for name, value in (frame.f_globals | variables).items() if value is dataset]
            callers.append(Caller((path, line), texts, names))
    return callers


def classes_of(dataset: Any) -> list[str]:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return [kind.__name__ for kind in type(dataset).__mro__]


def _is_short_text(value: object) -> bool:
    return type(value) is str and len(value) <= _MAX_SPLIT_NAME_CHARACTERS and value.isprintable()
