"""What trials have written. Each starts without the files of the one before, except for downloads."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_stallwatch._script.contain.aside import REMOVED, Aside, is_inside
from lit_stallwatch._script.contain.cut_run import remove_own
from lit_stallwatch._source.variant import Variant


class TrialFiles:
    """It removes nothing outside the folder that is aside."""

    def __init__(self, aside: Aside) -> None:
        self._aside, self._set_apart = aside, Path(aside.folder, "outputs")
        self._downloads: dict[str, int] = {}  # where each is, with the time of its last change

    def note_downloads(self, first_step_ns: int) -> None:
        """A download is whatever was made before training, beside something that was then read."""
        reads = self._aside.reads.read_bytes().split(b"\0") if self._aside.reads.exists() else []
        groups = {_group_of(path) for path in set(map(os.fsdecode, reads)) if path and not os.path.lexists(path)}
        for path, aside, status in self._walk() if groups else ():
            is_early = stat.S_ISDIR(status.st_mode) or status.st_ctime_ns < first_step_ns
            if is_early and not os.path.lexists(path) and (path in groups or _group_of(path) in groups):
                self._downloads[aside] = status.st_mtime_ns

    def clear(self) -> None:
        for output, status in list(self._outputs()):
            with suppress(OSError):  # a folder that holds a download stays
                (Path.rmdir if stat.S_ISDIR(status.st_mode) else Path.unlink)(output)
        remove_own(self._aside.remote)

    def lay(self, form: Variant) -> None:
        """Puts its files aside as if the run had written or removed them. The overlay and Python's view show that."""
        aside = self._aside
        # Python's view slows every read once it is in use, so it is for both forms, even if one has nothing to lay.
        if form.name and not all(is_inside(path, aside.overlaid) for path in (str(Path.cwd()), *form.stand_ins)):
            Path(aside.in_use).touch()
        for path, file in sorted(form.stand_ins.items(), key=lambda each: (not each[1], each[0])):
            at = Path(aside.files + path)
            with suppress(FileExistsError, NotADirectoryError):  # something else has taken its place, or its folder's
                at.parent.mkdir(parents=True, exist_ok=True)
                if file:
                    shutil.copy(file, at, follow_symlinks=False)
                elif is_inside(path, aside.overlaid):
                    os.mknod(at, stat.S_IFCHR, 0)  # an overlay's mark for what is removed
                else:
                    at.with_name(REMOVED + at.name).touch()

    @contextmanager
    def with_configs(self, form: Variant) -> Iterator[None]:
        """Lays its edited configs for one run. They are no output of that run's."""
        laid = {Path(self._aside.files + path): path for path in form.configs & form.edited.keys()}
        for at, path in laid.items():
            at.parent.mkdir(parents=True, exist_ok=True)
            at.write_bytes(form.saved(path))
            shutil.copymode(path, at)  # a shell script may be run by its name
            if not is_inside(path, self._aside.overlaid):
                Path(self._aside.in_use).touch()
        try:
            yield
        finally:
            for at in laid:
                at.unlink(missing_ok=True)

    def set_outputs_apart(self) -> None:
        """Keeps a copy of what the latest trial wrote, for later ones to resume from."""
        remove_own(self._set_apart)
        for output, status in self._outputs():
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                (copy := self._set_apart / output.relative_to(self._aside.folder)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy2(output, copy, follow_symlinks=False)
        if self._aside.remote.exists():
            shutil.copytree(self._aside.remote, self._set_apart / self._aside.remote.name)

    def put_outputs_back(self) -> None:
        if self._set_apart.exists():
            shutil.copytree(self._set_apart, self._aside.folder, symlinks=True, dirs_exist_ok=True)

    def _outputs(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path, aside, status in self._walk():
            changed_ns = self._downloads.get(aside)
            is_download = changed_ns == status.st_mtime_ns or (changed_ns and stat.S_ISDIR(status.st_mode))
            if not (is_download or "/__pycache__" in path):
                yield Path(aside), status

    def _walk(self) -> Iterator[tuple[str, str, os.stat_result]]:
        """Each path as the script knows it, and where it is. A folder comes after what is in it."""
        for folder, folders, files in os.walk(self._aside.files, topdown=False):
            for aside in (f"{folder}/{name}" for name in (*files, *folders)):
                yield aside.removeprefix(self._aside.files), aside, os.lstat(aside)


def _group_of(path: str) -> str:
    """The highest new folder that it is in, or else its own folder, unless that is the whole project."""
    folders = [str(each) for each in reversed(Path(path).parents)]
    beside = path if is_inside(str(Path.cwd()), folders[-1:]) else folders[-1]
    return next((folder for folder in folders if not os.path.lexists(folder)), beside)
