"""Keeps a script that will be cut short from changing the files that were there before it.

What it writes to such a file goes to a copy, which it then reads back, and removing such a file does nothing. New
files are made as usual, and listed. This covers Python's own functions, `torch.save` and safetensors. A library that
opens files in C, such as SQLite or HDF5, is not covered.
"""

import builtins
import io
import json
import os
import pathlib
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from functools import update_wrapper
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from wrapt import register_post_import_hook

from lit_stallwatch._run import ending
from lit_stallwatch._run.request import Request

# "made" before the first step, "made later", and "read" for a file that was made before it and then read back.
Event = Literal["made", "made later", "read"]
_LEDGER = "files.jsonl"
_MOST_REMOVALS = 5000  # of one file, beyond one in each step. A choice: a loop that spins gets there in a second or so
_WRITES = os.O_WRONLY | os.O_RDWR
# Devices, libraries' caches and locks, which are no one's results and must stay shared; and our own half-written files.
_LEFT_ALONE = re.compile(
    r"^/(dev|proc|sys)/(?!shm/)|/(__pycache__|\.triton|\.nv|torchinductor_[^/]*|pymp-[^/]*)(/|$)"
    r"|/\.(cache|config)(/(huggingface|torch|matplotlib|wandb)(/|$)|$)"
    r"|\.lock$|/\.[^/]+\.\d+\.partial$"
)
# The caches in the folder that each variable names. People keep their own work in the first two as well.
_CACHES = {
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "PYTHONPYCACHEPREFIX"), ("",)),
}
_OPEN_UNDER_ANOTHER_NAME = {"bz2": "_builtin_open", "tarfile": "bltn_open"}  # bound as those modules are imported
_open, _remove, _rmdir, _replace = io.open, os.remove, os.rmdir, os.replace


def read_ledger(scratch: str, offset: int = 0) -> tuple[list[tuple[Event, str]], int]:
    """What all of the script's processes have made, from `offset` on, and the offset of what comes next."""
    if not (path := Path(scratch, _LEDGER)).exists():
        return [], 0
    with _open(path, "rb") as file:
        file.seek(offset)
        lines = [line for line in file if line.endswith(b"\n")]
    return [tuple(json.loads(line)) for line in lines], offset + sum(map(len, lines))


class _Guarded:
    """Stands in for a builtin. A function would not do: stored in a class, it would turn into a method."""

    def __init__(self, guard: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._guard, self._original = guard, original
        update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for name, value in kwargs.items() if name.endswith("dir_fd")):
            return self._original(*args, **kwargs)
        return self._guard(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


class FileGuard:
    def __init__(self, request: Request) -> None:
        self._request, self._ledger_read = request, 0
        self._made: set[str] = set()
        self._unread: set[str] = set()  # made by this process before the first step
        self._copies: dict[str, str] = {}
        self._removed: set[str] = set()  # folders that the script believes it has removed
        self._removals: Counter[str] = Counter()
        caches = [Path(os.environ[name], each) for name in _CACHES if os.environ.get(name) for each in _CACHES[name]]
        caches = [cache for cache in caches if not Path(_real(request.folder)).is_relative_to(_real(cache))]
        self._ours = tuple(_real(folder) + os.sep for folder in (request.scratch, *caches))

    def start(self) -> None:
        guards: list[tuple[Callable[..., Any], list[tuple[ModuleType, str]]]] = [
            (self._open, [(builtins, "open"), (io, "open")]),
            (self._open_descriptor, [(os, "open")]),
            (self._truncate, [(os, "truncate")]),
            (self._make_folder, [(os, "mkdir")]),
            (self._link, [(os, "symlink"), (os, "link")]),
            (self._remove, [(os, "remove"), (os, "unlink"), (os, "rmdir")]),
            (self._remove_tree, [(shutil, "rmtree")]),
            (self._rename, [(os, "rename"), (os, "replace")]),
        ]
        accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 keeps the functions of its own
        for guard, places in guards:
            for owner, name in places:
                original = getattr(owner, name)
                setattr(owner, name, _Guarded(guard, original))
                if accessor and getattr(accessor, name, None) is original:
                    setattr(accessor, name, getattr(owner, name))
        io.open = builtins.open  # they are one object
        for module, name in _OPEN_UNDER_ANOTHER_NAME.items():
            if module in sys.modules:
                setattr(sys.modules[module], name, builtins.open)
        # Not `when_imported`: where a writer can't be guarded, the script had better not run.
        register_post_import_hook(self._on_torch, "torch")
        for module in ("safetensors.torch", "safetensors.numpy"):
            register_post_import_hook(self._on_safetensors, module)

    def _on_torch(self, _: ModuleType) -> None:
        from lit_stallwatch._record.torch_internals import SAVE_WRITER

        setattr(*SAVE_WRITER, _Guarded(lambda write, to: write(self._to_write(to)), getattr(*SAVE_WRITER)))

    def _on_safetensors(self, module: Any) -> None:
        def serialize(original: Callable[..., Any], data: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return original(data, self._to_write(filename), *args, **kwargs)

        module.serialize_file = _Guarded(serialize, module.serialize_file)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "x" in mode and isinstance(file, str | os.PathLike) and _entry(file) in self._removed:
            mode = mode.replace("x", "w")
        if "x" in mode:
            self._note_if_new(file)
        elif "w" in mode or "a" in mode or "+" in mode:
            file = self._to_write(file, keeps_content="w" not in mode)
        else:
            file = self._to_read(file)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_EXCL:
            self._note_if_new(path)
        elif flags & _WRITES:
            path = self._to_write(path, keeps_content=True)
        return original(path if flags & _WRITES else self._to_read(path), flags, *args, **kwargs)

    def _truncate(self, original: Callable[..., Any], path: Any, length: int) -> Any:
        return original(self._to_write(path, keeps_content=True), length)

    def _make_folder(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if (real := _real(path)) in self._removed:
            self._removed.remove(real)
        else:
            original(path, *args, **kwargs)
            self._note(real)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not ((link := _entry(dst)) in self._removed and self._is_protected(link)):
            original(src, dst, *args, **kwargs)
            self._note(link)

    def _remove(self, original: Callable[..., Any], path: Any, **_: None) -> None:
        if self._is_protected(entry := _entry(path)):
            self._removed.add(entry)
            self._check_not_stuck(entry)
        else:
            original(path)

    def _check_not_stuck(self, entry: str) -> None:
        """A loop that removes old checkpoints until few are listed would never end."""
        self._removals[entry] += 1
        if self._removals[entry] > _MOST_REMOVALS + (self._request.steps or 0):
            raise RuntimeError(
                f"The script keeps removing {entry}, which StallWatch protects in a run that it cuts short. "
                "Give the script an empty output folder."
            )

    def _remove_tree(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._is_protected(_entry(path)) and os.path.isdir(path)):
            original(path, *args, **kwargs)
            return
        for folder, folders, files in os.walk(_entry(path), topdown=False):
            for name in (*files, *folders):
                entry = os.path.join(folder, name)
                self._remove(_rmdir if os.path.isdir(entry) and not os.path.islink(entry) else _remove, entry)
        self._removed.add(_entry(path))

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **_: None) -> None:
        source, target = _entry(src), _entry(dst)
        is_ours = source.endswith(".partial") and _LEFT_ALONE.search(source)
        if self._is_protected(target) and not is_ours:
            dst = self._copy_of(target)
            if os.path.isdir(dst):
                shutil.rmtree(dst)
        else:
            inside = [os.path.join(folder, name) for folder, *names in os.walk(source) for name in chain(*names)]
            for entry in (source, *inside):
                self._note(target + entry.removeprefix(source))
        if self._is_protected(source):
            self._removed.add(source)
            (shutil.copytree if os.path.isdir(source) else shutil.copyfile)(source, dst)
        elif dst == self._copies.get(target) and not source.startswith(self._ours):
            _move(source, dst)
        else:
            original(src, dst)

    def _to_write(self, path: Any, *, keeps_content: bool = False) -> Any:
        """Where a write to `path` goes."""
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        real = _real(path)
        if not (os.path.isfile(real) and self._is_protected(real)):
            self._note_if_new(real)
            return path
        if not os.path.exists(copy := self._copy_of(real)) and keeps_content:
            with _open(real, "rb") as old, _open(copy, "wb") as new:
                shutil.copyfileobj(old, new)
        return copy

    def _to_read(self, path: Any) -> Any:
        if not ((self._copies or self._unread) and isinstance(path, str | bytes | os.PathLike)):
            return path
        if (absolute := os.path.abspath(os.fsdecode(path))) in self._unread:
            self._unread.remove(absolute)
            self._record("read", absolute)
        # Following links takes a call for each folder in the path, so it is done only for a name that may be a copy's.
        if any(os.path.basename(absolute) == os.path.basename(real) for real in self._copies):
            return self._copies.get(_real(path), path)
        return path

    def _copy_of(self, real: str) -> str:
        copy = Path(self._request.scratch, ending.COPIES, *Path(real).parts[1:])
        Path(self._request.scratch).mkdir(mode=0o700, exist_ok=True)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return self._copies.setdefault(real, str(copy))

    def _is_protected(self, real: str) -> bool:
        if self._is_left_alone(real) or not os.path.lexists(real):
            return False
        made, self._ledger_read = read_ledger(self._request.scratch, self._ledger_read)
        self._made.update(path for _, path in made)
        return self._made.isdisjoint([real, *map(str, Path(real).parents)])

    def _is_left_alone(self, real: str) -> bool:
        return bool(_LEFT_ALONE.search(real.replace(os.sep, "/"))) or (real + os.sep).startswith(self._ours)

    def _note_if_new(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike) and not os.path.lexists(path):
            self._note(_real(path))

    def _note(self, real: str) -> None:
        if real not in self._made and not self._is_left_alone(real):
            self._made.add(real)
            is_set_up = not self._request.is_marked(ending.STEPPED)
            self._record("made" if is_set_up else "made later", real)
            if is_set_up and self._request.trial:
                self._unread.add(real)

    def _record(self, event: Event, real: str) -> None:
        Path(self._request.scratch).mkdir(mode=0o700, exist_ok=True)
        with _open(Path(self._request.scratch, _LEDGER), "a", encoding="ascii") as ledger:
            ledger.write(json.dumps([event, real]) + "\n")


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _entry(path: Any) -> str:
    """As `_real`, but a link stands for itself, as it does when it is removed or renamed."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _move(source: str, target: str) -> None:
    try:
        _replace(source, target)
    except OSError:  # the scratch folder is on another disk
        (shutil.copytree if os.path.isdir(source) else shutil.copyfile)(source, target)
        (shutil.rmtree if os.path.isdir(source) else _remove)(source)
