"""Reads the user's source files, in which the analysis looks for the code that a run never reached."""

import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._record.source_search import users_files

_MAX_FILES, _MAX_CHARACTERS = 400, 2_000_000  # in a journal
_LATE_IMPORT = re.compile(r"^[ \t]+(?:import|from) \.?(\w[\w.]*)(?: import (\w+))?", re.MULTILINE)


def users_sources(sites: CallSites) -> SettingSources:
    """Where they don't all fit, the files that are running come first, and then those that use torch."""
    running = [line.file for line in sites.users_lines(stack_of(threading.get_ident()))]
    paths = list(dict.fromkeys([*running, *users_files(sites)]))
    texts: dict[str, str] = {}
    complete = True
    for path in paths:  # which grows
        name, text = sites.source_of(path)
        if text:
            texts[name] = text
            complete &= _is_file(path) or path == "<string>"  # a notebook has other cells
            late = _imported_later(text, {Path(each).parent for each in (path, *running[-1:])})
            paths += [each for each in dict.fromkeys(late) if each not in paths and len(paths) < _MAX_FILES]
        elif _is_file(path) and path.endswith(".py") and Path(path).stat().st_size:
            complete = False  # it is too long
    kept, room = {}, _MAX_CHARACTERS
    for name in sorted(texts, key=lambda name: (name not in running, "torch" not in texts[name])):
        if len(texts[name]) <= room:
            kept[name], room = texts[name], room - len(texts[name])
    return SettingSources(kept, complete and len(kept) == len(texts) and len(paths) < _MAX_FILES)


def _imported_later(text: str, folders: set[Path]) -> Iterator[str]:
    """The user's files that are imported inside a function or a branch, which may not have run yet."""
    for module, name in _LATE_IMPORT.findall(text):
        for place in (folder / module.replace(".", "/") for folder in folders):
            choices = Path(f"{place}.py"), place / "__init__.py", place / f"{name}.py"
            yield from (str(each) for each in choices if _is_file(each))


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (before Python 3.14, Path.is_file raises in a folder that can't be read)
