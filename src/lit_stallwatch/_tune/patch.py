"""Makes the unified diff. Lines that don't change keep their bytes, and new ones get the file's encoding and ends."""

import codecs
import difflib
import io
import os
import shlex
import tokenize
from pathlib import Path

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._store.folder import whole_file


def check_destination(path: Path) -> None:
    """An earlier patch may be replaced, and nothing else."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not path.read_bytes().startswith(b"--- ")):
        raise StallWatchError(f"{path} is there already, and is no patch. Name another file with --patch.")
    if not os.access(path.parent, os.W_OK):
        raise StallWatchError(f"The patch can't be written in {path.parent.absolute()}. Name another with --patch.")


def write_patch(variant: Variant, path: Path) -> str:
    """Returns the command that applies it. git takes no path that leads out of the folder that it runs in."""
    here = Path.cwd().resolve()
    base = Path(os.path.commonpath([here, *variant.edited]))
    with whole_file(path) as file:
        for name, text in sorted(variant.edited.items()):
            file.write(diff(Path(name).relative_to(base).as_posix(), variant.originals.saved[name], text))
    return shlex.join(
        ["git", "apply", str(path)] if base == here else ["git", "-C", str(base), "apply", str(here / path)]
    )


def diff(name: str, saved: bytes, text: str) -> bytes:
    old, new = io.BytesIO(saved).readlines(), io.BytesIO(_as_saved(saved, text)).readlines()
    shown = os.fsencode(name) + (b"\t" if " " in name else b"")
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + shown, b"b/" + shown)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _as_saved(saved: bytes, text: str) -> bytes:
    mark = codecs.BOM_UTF8 if saved.startswith(codecs.BOM_UTF8) else b""
    encoding = tokenize.detect_encoding(io.BytesIO(saved).readline)[0].removesuffix("-sig")
    old, new = saved.removeprefix(mark).splitlines(keepends=True), text.encode(encoding).splitlines(keepends=True)
    was, now = ([line.rstrip(b"\r\n") for line in lines] for lines in (old, new))
    result = []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        near = old[max(min(start, len(old) - 2), 0)]  # not the last line, which may have no end
        line_end = near[len(near.rstrip(b"\r\n")) :] or b"\n"
        written = [line.replace(b"\n", line_end) for line in new[new_start:new_end]]
        is_same = change == "equal" and (end < len(old) or new_end == len(new))
        result += old[start:end] if is_same else written
    return mark + b"".join(result)
