"""Has Python's own file functions use the cut run's view. Most libraries use nothing else."""

import errno
import io
import os
import posix
import shutil
import stat
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from lit_stallwatch._installed import is_in_pythons_folders
from lit_stallwatch._script.contain.aside import is_inside
from lit_stallwatch._script.contain.kernel import SYSTEM_FOLDERS
from lit_stallwatch._script.contain.view import Entry, View, error
from lit_stallwatch._torch.patches import Around, Original, lasting, patch_everywhere

_OPENS_FOR_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_KEEP_THE_ORIGINALS = ("posix", "_io", "_frozen_importlib_external")


class PythonFiles:
    def __init__(self, view: View) -> None:
        self._view = view
        self._opened: dict[int, str] = {}  # the path of each descriptor that may be given as a `dir_fd`

    def start(self) -> None:
        of_os: list[tuple[str, Around]] = [
            ("open", self._open_descriptor),
            ("stat access statvfs getxattr listxattr", self._read),
            ("lstat readlink", partial(self._read, follows=False)),
            ("chmod chown chflags utime truncate setxattr removexattr", self._change),
            ("lchmod lchown lchflags", partial(self._change, follows=False)),
            ("mkdir mkfifo mknod", self._make),
            ("remove unlink", partial(self._remove, is_folder=False)),
            ("rmdir", partial(self._remove, is_folder=True)),
            ("rename replace", self._rename),
            ("symlink", self._symlink),
            ("link", self._link),
            ("listdir", self._listdir),
            ("scandir", self._scandir),
            ("chdir", self._chdir),
            ("getcwd", lambda getcwd: self._view.known_as(getcwd())),
        ]
        arounds = {f"os:{name}": around for names, around in of_os for name in names.split() if hasattr(os, name)}
        arounds |= {"os.path:realpath": self._realpath, "io:open": self._open}
        patch_everywhere(arounds, but_in=[sys.modules[name] for name in _KEEP_THE_ORIGINALS])
        lasting.around(io, "FileIO", self._open)
        self._patch_importlib()

    def _patch_importlib(self) -> None:
        """So that a script can import a config that it has just copied. importlib has its own file functions."""
        importer: Any = sys.modules["_frozen_importlib_external"]
        ours = {name: getattr(os, name) for name in ("listdir", "mkdir", "open", "replace", "unlink")}
        ours["stat"] = self._stat_of_latest_change
        ours = {name: partial(_unless_installed, function, getattr(posix, name)) for name, function in ours.items()}
        lasting.set(importer, "_os", SimpleNamespace(**vars(posix) | ours | {"getcwd": os.getcwd}))
        open_code = partial(_unless_installed, partial(self._read, io.open_code), io.open_code)
        open_file = partial(_unless_installed, io.FileIO, importer._io.FileIO)
        lasting.set(
            importer, "_io", SimpleNamespace(**vars(importer._io) | {"open_code": open_code, "FileIO": open_file})
        )
        lasting.set(io, "open_code", open_code)

    def _stat_of_latest_change(self, path: str) -> os.stat_result:
        """importlib lists a folder again only when its time has changed."""
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode) and self._view.may_differ_at(path):
            with suppress(OSError):
                return posix.stat(self._view.aside.files + os.path.realpath(path))
        return status

    def _path(self, given: Any, folder: int | None = None) -> str | None:
        """None for a descriptor, and for what is no path at all: the original function deals with those."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        return os.fsdecode(given) if folder is None else os.path.join(self._opened[folder], os.fsdecode(given))

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        has_opener = kwargs.get("opener")  # which calls `os.open`, perhaps with another path
        if not has_opener and (path := self._path(file)):
            flags = {"x": os.O_EXCL | os.O_CREAT, "w": os.O_TRUNC, "a": os.O_CREAT, "+": os.O_RDWR}
            file = self._to_open(file, path, sum(flags.get(letter, 0) for letter in mode))
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        name = self._path(path, dir_fd) or ""
        descriptor: int = original(self._to_open(path, name, flags), flags, mode, dir_fd=dir_fd)
        self._opened[descriptor] = os.path.abspath(name)
        return descriptor

    def _to_open(self, given: Any, path: str, flags: int) -> Any:
        view, follow = self._view, not flags & os.O_NOFOLLOW
        if flags & os.O_EXCL and flags & os.O_CREAT:
            at = self._to_create(path)
        elif flags & _OPENS_FOR_WRITING:
            at = view.to_write(path, keeps_content=not flags & os.O_TRUNC, follow=follow)
        elif view.may_differ_at(path):
            at = view.to_read(path, follow=follow)
        else:
            return given
        # If it can, the path stays as given, so that a file's name and an error's message are as they are without us.
        is_in_own_folder = not path.startswith("/") and posix.getcwd() != os.getcwd()
        return given if at == os.path.abspath(path) and ".." not in path and not is_in_own_folder else at

    def _to_create(self, path: str) -> str:
        if (entry := self._view.find(path, follow=False)).mode is not None:
            raise error(errno.EEXIST, path)
        return self._view.to_make(entry)

    def _existing(self, path: str, *, follow: bool = False) -> Entry:
        if (entry := self._view.find(path, follow=follow)).mode is None:
            raise error(errno.ENOENT, path)
        return entry

    def _read(self, original: Original, path: Any, *args: Any, follows: bool = True, **kwargs: Any) -> Any:
        if (name := self._path(path, kwargs.get("dir_fd"))) and self._view.may_differ_at(name):
            try:
                path = self._existing(name, follow=kwargs.get("follow_symlinks", follows)).at
            except OSError:
                if original.__name__ == "access":
                    return False
                raise
        return original(path, *args, **kwargs)

    def _realpath(self, original: Original, filename: Any, **options: Any) -> Any:
        """Python's own would have each folder of the path found from the top again, and `inspect` calls it often."""
        if type(filename) is str and self._view.may_differ_at(filename):
            with suppress(OSError):
                if (entry := self._view.find(filename)).mode and not is_inside(entry.path, SYSTEM_FOLDERS):
                    return entry.path or "/"
        return original(filename, **options)

    def _change(self, original: Original, path: Any, *args: Any, follows: bool = True, **kwargs: Any) -> Any:
        if name := self._path(path, kwargs.get("dir_fd")):
            path = self._view.to_write(name, follow=kwargs.get("follow_symlinks", follows))
        return original(path, *args, **kwargs)

    def _make(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(self._to_create(self._path(path, dir_fd) or ""), *args, **kwargs)

    def _symlink(self, original: Original, src: Any, dst: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        original(src, self._to_create(self._path(dst, dir_fd) or ""))

    def _link(self, original: Original, src: Any, dst: Any, **options: Any) -> None:
        source, target = self._source_and_target(src, dst, options)
        try:
            original(self._view.to_write(self._existing(source).path, follow=False), self._to_create(target))
        except OSError as failure:
            if failure.errno != errno.EXDEV:
                raise
            shutil.copy2(source, target)

    def _remove(self, original: Original, path: Any, *, dir_fd: int | None = None, is_folder: bool) -> None:
        entry = self._existing(name := self._path(path, dir_fd) or "")
        if entry.is_direct:
            original(entry.at)
        elif entry.is_folder != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR, name)
        elif is_folder and self._view.listing(entry):
            raise error(errno.ENOTEMPTY, name)
        else:
            self._view.remove(entry)

    def _rename(self, original: Original, src: Any, dst: Any, **options: Any) -> None:
        view, (old, new) = self._view, self._source_and_target(src, dst, options)
        source, target = self._existing(old), view.find(new, follow=False)
        if source.path == target.path:
            return
        if is_inside(target.path, [source.path]):
            raise error(errno.EINVAL, new)
        if target.mode and target.is_folder != source.is_folder:
            raise error(errno.EISDIR if target.is_folder else errno.ENOTDIR, new)
        if target.is_folder:
            os.rmdir(new)
        try:
            if source.at == source.path and not source.is_direct:
                raise error(errno.EXDEV, old)  # the user's own stays where it is
            original(source.at, view.to_make(target))
        except OSError as failure:
            if failure.errno != errno.EXDEV:
                raise
            self._move_by_copying(source, target)
        else:
            view.hide_original(source)
        if target.shows_original and target.is_folder:
            view.hide_original(target)

    def _move_by_copying(self, source: Entry, target: Entry) -> None:
        """An overlay, too, can't move one of the user's folders, or move anything to another overlay."""
        copy = f"{os.path.dirname(target.path)}/.{os.urandom(8).hex()}"
        if source.is_folder:
            shutil.copytree(source.path, copy, symlinks=True)
        else:
            shutil.copy2(source.path, copy, follow_symlinks=False)
        os.replace(copy, target.path)
        (shutil.rmtree if source.is_folder else os.unlink)(source.path)

    def _source_and_target(self, src: Any, dst: Any, options: dict[str, Any]) -> tuple[str, str]:
        return self._path(src, options.get("src_dir_fd")) or "", self._path(dst, options.get("dst_dir_fd")) or ""

    def _listdir(self, original: Original, path: Any = ".") -> Any:
        return [each.name for each in os.scandir(path)] if self._view.may_differ_at(".") else original(path)

    def _scandir(self, original: Original, path: Any = ".") -> Any:
        path = "." if path is None else path
        name = self._opened.get(path) if isinstance(path, int) else self._path(path)
        if not (name and self._view.may_differ_at(name)):
            return original(path)
        folder = "" if isinstance(path, int) else os.fspath(path)
        return _Listing(partial(_DirEntry, folder, name), self._view.listing(self._existing(name, follow=True)))

    def _chdir(self, original: Original, path: Any) -> None:
        name = self._opened.get(path) if isinstance(path, int) else self._path(path)
        original(self._existing(name, follow=True).at if name else path)


def _unless_installed(ours: Original, original: Original, path: Any, /, *args: Any) -> Any:
    """Importing torch looks at many thousands of paths, which would take seconds in the view."""
    return (original if isinstance(path, str) and is_in_pythons_folders(path) else ours)(path, *args)


class _Listing(map):  # type: ignore[type-arg]
    """What `os.scandir` returns: an iterator that is also a context manager. This one holds nothing open."""

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


class _DirEntry:
    """An `os.DirEntry` with the path that the script knows. A link's target, too, is looked up in the view."""

    def __init__(self, folder_as_given: Any, folder: str, entry: "os.DirEntry[str]") -> None:
        self._entry, self._path = entry, f"{folder}/{entry.name}"
        self.name = os.fsencode(entry.name) if isinstance(folder_as_given, bytes) else entry.name
        self.path = os.path.join(folder_as_given, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        is_link = follow_symlinks and self._entry.is_symlink()
        return os.path.isdir(self._path) if is_link else self._entry.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        is_link = follow_symlinks and self._entry.is_symlink()
        return os.path.isfile(self._path) if is_link else self._entry.is_file(follow_symlinks=False)
