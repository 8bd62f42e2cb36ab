"""What trials have written. Each starts without the files of the one before, except for downloads."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lit_stallwatch._script.contain.aside import REMOVED, Aside, is_inside
from lit_stallwatch._script.contain.cut_run import remove_own
from lit_stallwatch._source.variant import Variant

_MOST_COPIED_BYTES, _MOST_COPIES = 1 << 29, 10


class TrialFiles:
    """Runs that go on at once each have a folder that is aside. It removes nothing outside those."""

    def __init__(self, aside: Aside) -> None:
        self.folder = aside.folder  # runs may leave files of our own here
        self.latest = aside  # of the run that has been looked at last
        self._first, self._free = aside, [aside]
        self._downloads: dict[str, int] = {}  # by the path that the script knows, the time of its last change
        self._spare = replace(aside, folder=f"{aside.folder}/downloads")  # a copy that no run can change
        self._set_apart = Path(aside.folder, "outputs")

    def note_downloads(self, first_step_ns: int) -> None:
        """Of the first run. A download is whatever was made before training, beside something that was then read."""
        reads = self._first.reads.read_bytes().split(b"\0") if self._first.reads.exists() else []
        groups = {_group_of(path) for path in set(map(os.fsdecode, reads)) if path and not os.path.lexists(path)}
        for path, status in _walk(self._first) if groups else ():
            is_early = stat.S_ISDIR(status.st_mode) or status.st_ctime_ns < first_step_ns
            if is_early and not os.path.lexists(path) and (path in groups or _group_of(path) in groups):
                self._downloads[path] = status.st_mtime_ns

    def can_serve_several(self) -> bool:
        """Call it first while no run is going on. Each of several gets a copy of the downloads."""
        if not Path(self._spare.files).exists():
            size = sum(status.st_size for path, status in _walk(self._first) if path in self._downloads)
            if size > _MOST_COPIED_BYTES or not self._first.has_room_for(_MOST_COPIES * size):
                return False
            self._copy_downloads(self._first, self._spare)
        return True

    @contextmanager
    def aside_for(self, form: Variant, *, resumes: bool = False) -> Iterator[Aside]:
        """For one run. One that `resumes` finds the outputs that have been set apart."""
        aside = self._free.pop() if self._free else self._another()
        try:
            self._clear(aside)
            _lay(form, aside)
            if resumes and self._set_apart.exists():
                shutil.copytree(self._set_apart, aside.folder, symlinks=True, dirs_exist_ok=True)
            with _with_configs(form, aside):
                yield aside
        finally:
            self._free.append(aside)

    def set_outputs_apart(self) -> None:
        """Keeps a copy of what the latest trial wrote, for later ones to resume from."""
        aside = self.latest
        remove_own(self._set_apart)
        for output, status in self._outputs(aside):
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                (copy := self._set_apart / output.relative_to(aside.folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(output, copy, follow_symlinks=False)
        if aside.remote.exists():
            shutil.copytree(aside.remote, self._set_apart / aside.remote.name)

    def _another(self) -> Aside:
        aside = replace(self._first, folder=tempfile.mkdtemp(dir=self.folder))
        self._copy_downloads(self._spare, aside)
        return aside

    def _copy_downloads(self, source: Aside, target: Aside) -> None:
        def others(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if f"{folder.removeprefix(source.files)}/{name}" not in wanted]

        wanted = {str(each) for path in map(Path, self._downloads) for each in (path, *path.parents)}
        shutil.copytree(source.files, target.files, symlinks=True, ignore=others)
        Path(target.folder, "work").mkdir()
        if Path(self._first.in_use).exists():
            Path(target.in_use).touch()

    def _clear(self, aside: Aside) -> None:
        for output, status in list(self._outputs(aside)):
            with suppress(OSError):  # a folder that holds a download stays
                (Path.rmdir if stat.S_ISDIR(status.st_mode) else Path.unlink)(output)
        remove_own(aside.remote)

    def _outputs(self, aside: Aside) -> Iterator[tuple[Path, os.stat_result]]:
        for path, status in _walk(aside):
            changed_ns = self._downloads.get(path)
            is_download = changed_ns == status.st_mtime_ns or (changed_ns and stat.S_ISDIR(status.st_mode))
            if not (is_download or "/__pycache__" in path):
                yield Path(aside.files + path), status


def _lay(form: Variant, aside: Aside) -> None:
    """Puts its files aside as if the run had written or removed them. The overlay and Python's view show that."""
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
def _with_configs(form: Variant, aside: Aside) -> Iterator[None]:
    """Lays its edited configs for one run. They are no output of that run's."""
    laid = {Path(aside.files + path): path for path in form.configs & form.edited.keys()}
    for at, path in laid.items():
        at.parent.mkdir(parents=True, exist_ok=True)
        at.write_bytes(form.saved(path))
        shutil.copymode(path, at)  # a shell script may be run by its name
        if not is_inside(path, aside.overlaid):
            Path(aside.in_use).touch()
    try:
        yield
    finally:
        for at in laid:
            at.unlink(missing_ok=True)


def _walk(aside: Aside) -> Iterator[tuple[str, os.stat_result]]:
    """Each path as the script knows it. A folder comes after what is in it."""
    for folder, folders, files in os.walk(aside.files, topdown=False):
        for at in (f"{folder}/{name}" for name in (*files, *folders)):
            yield at.removeprefix(aside.files), os.lstat(at)


def _group_of(path: str) -> str:
    """The highest new folder that it is in, or else its own folder, unless that is the whole project."""
    folders = [str(each) for each in reversed(Path(path).parents)]
    beside = path if is_inside(str(Path.cwd()), folders[-1:]) else folders[-1]
    return next((folder for folder in folders if not os.path.lexists(folder)), beside)
