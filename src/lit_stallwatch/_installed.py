"""Tells installed code from the user's own. Any package may import this, even as Python starts."""

import csv
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_PACKAGES_FOLDER = re.compile(r"(^|[/\\])(site|dist)-packages([/\\]|$)")
_STANDARD_LIBRARY = tuple(f"{Path(file).parent}{os.sep}" for file in (os.__file__, os.path.realpath(os.__file__)))


def is_installed(path: str) -> bool:
    """Also a file that an installer has put in any other folder on the import path, as `pip install --target` does."""
    other_folders = (each for each in sys.path if isinstance(each, str) and not is_in_pythons_folders(each))
    return is_in_pythons_folders(path) or any(path in _installed_in(each) for each in other_folders)


def is_in_pythons_folders(path: str) -> bool:
    """Whether a file or folder is in `site-packages` or the standard library. It reads no disk."""
    return bool(_PACKAGES_FOLDER.search(path)) or (path + os.sep).startswith(_STANDARD_LIBRARY)


@cache
def _installed_in(folder: str) -> frozenset[str]:
    """File by file, as the user's own may lie beside them. A project's checkout has no such list."""
    names: list[str] = []
    with suppress(OSError, ValueError, csv.Error):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            names += [row[0] for row in csv.reader(record.read_text(encoding="utf-8").splitlines()) if row]
    roots = {Path(folder).absolute(), Path(folder).resolve()} if names else ()
    return frozenset(str(root / name) for root in roots for name in names)
