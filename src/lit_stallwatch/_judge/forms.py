"""Two forms of a project: the files on the disk, and those with some others standing in for them."""

import filecmp
import os
import shutil
import sys
import tokenize
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._installed import is_installed
from lit_stallwatch._model.script_layout import Place
from lit_stallwatch._script.contain.aside import is_inside
from lit_stallwatch._source.variant import Originals, StandIns, Variant, same_line
from lit_stallwatch._words import nearby

_ALIKE_SHARE = 0.5  # of a moved script's lines, as git has it for a rename
_LARGEST_CONFIG_BYTES = 1 << 20


def really_different(stand_ins: StandIns) -> StandIns:
    """Python's own files are there for both forms, also where git doesn't ignore a virtual environment."""
    pythons = [f"{os.path.realpath(sys.prefix)}/{name}" for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    own = (
        path for path in stand_ins if not ("/__pycache__/" in path or is_installed(path) or is_inside(path, pythons))
    )
    return {path: stand_ins[path] for path in own if _differs(path, stand_ins[path])}


def two_forms(stand_ins: StandIns, script: list[str], staging: Path, names: tuple[str, str]) -> tuple[Variant, Variant]:
    """The form on the disk, and the other. Each gets copies of the files that both have, so neither reads faster."""
    only_on_disk = {path: Path(path) for path, file in stand_ins.items() if not file}
    only_in_other = {path: file for path, file in stand_ins.items() if file and not Path(path).is_file()}
    copies: StandIns = {
        path: Path(shutil.copy2(path, staging / f"own-{number}", follow_symlinks=False))
        for number, path in enumerate(stand_ins)
        if path not in only_on_disk and path not in only_in_other
    }
    on_disk, other = _sources(copies | only_on_disk), _sources(stand_ins)
    return (
        _form(names[0], copies, on_disk, script),
        _form(names[1], _without_emptied_packages(stand_ins), other, _moved(script, stand_ins, other, names[1])),
    )


def _form(name: str, stand_ins: StandIns, sources: dict[str, str], script: list[str]) -> Variant:
    """Its Python files count as edited. They are then compiled from their text, whatever bytecode lies beside them."""
    (originals := Originals()).update(sources)
    return Variant(originals, sources, name=name, stand_ins=stand_ins, script=tuple(script))


def _differs(path: str, file: Path | None) -> bool:
    if not (file and os.path.lexists(path)):
        return bool(file) or os.path.lexists(path)
    if file.is_symlink() or Path(path).is_symlink():
        return not (file.is_symlink() and Path(path).is_symlink() and file.readlink() == Path(path).readlink())
    return not filecmp.cmp(path, file, shallow=False)


def _sources(files: StandIns) -> dict[str, str]:
    texts = {}
    for path, file in files.items():
        if file and path.endswith(".py") and not file.is_symlink():
            with (
                suppress(SyntaxError, UnicodeError),
                tokenize.open(file) as opened,
            ):  # Python will say so, if it is used
                texts[path] = opened.read()
    return texts


def _without_emptied_packages(stand_ins: StandIns) -> StandIns:
    """An empty folder could still be imported."""
    gone = []
    removed = {path for path, file in stand_ins.items() if not file}
    for package in (Path(path).parent for path in removed if path.endswith("/__init__.py")):
        files = {str(each) for each in package.rglob("*") if each.is_file() and each.parent.name != "__pycache__"}
        if files | {path for path in stand_ins if path.startswith(f"{package}/")} <= removed:
            gone.append(str(package))
    found = stand_ins | dict.fromkeys(gone)
    return {path: file for path, file in found.items() if not is_inside(str(Path(path).parent), gone)}


def _moved(script: list[str], stand_ins: StandIns, sources: dict[str, str], name: str) -> list[str]:
    """A script that the other form lacks may be there under another name."""
    if stand_ins.get(path := os.path.realpath(script[0]), path):
        return script
    lines = Path(path).read_text(errors="replace").split("\n")
    likeness = {
        each: SequenceMatcher(None, lines, text.split("\n")).ratio() + (Path(each).name == Path(path).name)
        for each, text in sources.items()
        if not os.path.lexists(each)
    }
    if max(likeness.values(), default=0) < _ALIKE_SHARE:
        raise StallWatchError(f"There is no {script[0]} in {name}, so there is nothing to compare it with.")
    return [nearby(max(likeness, key=likeness.__getitem__)), *script[1:]]


def same_place(place: Place, before: Variant, after: Variant) -> Place | None:
    """Where that very line is in the second form, if it is still in its file."""
    path, line = place
    if not (after.stand_ins.get(path, Path(path).exists()) and before.script == after.script):
        return None
    old, new = before.text(path), after.text(path)
    moved = same_line(old, new, line)
    return (path, moved) if old.split("\n")[line - 1].strip() == new.split("\n")[moved - 1].strip() else None


def mentions_compiling(form: Variant, changed: list[str]) -> bool:
    """Its first start may then take minutes, and that is no hang."""
    files = filter(None, (form.stand_ins.get(path, Path(path)) for path in changed))
    small = (file for file in files if file.is_file() and file.stat().st_size < _LARGEST_CONFIG_BYTES)
    return any(b"compile" in file.read_bytes() for file in small)
