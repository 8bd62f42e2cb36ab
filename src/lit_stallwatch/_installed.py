"""Tells installed code from the user's own. Any package may import this, even as Python starts."""

import os
import re
from pathlib import Path

_PACKAGES_FOLDER = re.compile(r"(^|[/\\])(site|dist)-packages([/\\]|$)")
_STANDARD_LIBRARY = tuple(f"{Path(file).parent}{os.sep}" for file in (os.__file__, os.path.realpath(os.__file__)))


def is_installed(path: str) -> bool:
    """Whether a file or folder is among the installed packages, or in the standard library. It reads no disk."""
    return bool(_PACKAGES_FOLDER.search(path)) or (path + os.sep).startswith(_STANDARD_LIBRARY)
