"""Starts a script that will be cut short, from outside its containment, and ends every process of it."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._script import ending
from lit_stallwatch._script.command import is_other_program
from lit_stallwatch._script.contain import build_locks, file_commands, kernel, other_program, uploaders
from lit_stallwatch._script.contain.aside import Aside, is_inside
from lit_stallwatch._script.contain.caches import caches, shared_caches
from lit_stallwatch._script.contain.programs import starts_only_our_python
from lit_stallwatch._script.request import VARIABLE, Request
from lit_stallwatch._words import listed

_POLL_S = 0.02
_EXIT_WAIT_S = 5.0  # for killed processes, which give their memory back as they go
# A socket's path may have 103 bytes. Ours and multiprocessing's own folders take the rest.
_MAX_TEMPORARY_PATH_BYTES = 43


class Refused(Exception):
    """The script was about to do what can't be contained. The message goes on from "It was stopped, as"."""


def private_folder(name: str | None = None, *, is_short: bool = False) -> str:
    """Makes a temporary folder. All who give the same `name` get the same one."""
    parent = os.path.realpath(tempfile.gettempdir())
    parent = os.path.realpath("/tmp") if is_short and len(parent) > _MAX_TEMPORARY_PATH_BYTES else parent
    if not name:
        return tempfile.mkdtemp(prefix="stallwatch-", dir=parent)
    (folder := Path(parent, f"stallwatch-{name}")).mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise StallWatchError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return str(folder)


def new_aside(folder: str, script: list[str], *, may_overlay: bool = True) -> Aside:
    for name in ("files", "work"):
        Path(folder, name).mkdir(exist_ok=True)
    links = [each.path for each in os.scandir() if each.is_symlink()]
    named = [word.rpartition("=")[2] for word in script] + other_program.places_named_by(script)
    on_the_system_disk = [each.path for each in os.scandir("/") if not os.path.ismount(each.path)]
    places = [".", str(Path.home()), tempfile.gettempdir(), *links, *named, *on_the_system_disk]
    aside = kernel.with_allowed_means(Aside(folder, [folder, *shared_caches()]), places if may_overlay else [])
    if aside.kernel_refuses or not is_other_program(script) or starts_only_our_python(script):
        return aside
    if kernel.can_make_read_only(aside):
        return replace(aside, is_read_only=True)
    remove_own(folder)
    raise StallWatchError(
        f"This machine allows neither an overlay nor Landlock, so nothing could keep {script[0]} from changing your "
        "files. Give stallwatch the Python command that it starts."
    )


class CutRun:
    def __init__(self, request: Request, aside: Aside) -> None:
        self.aside = replace(aside, shared=[*aside.shared, request.scratch], temporary=f"{request.scratch}/tmp")
        self.request = replace(request, aside=self.aside, supervisor=os.getpid())
        self.process: Any  # a `Popen`, or what stands for one
        self._has_ended = False
        self.orphans_processor_s = 0.0  # of the processes that were ended with their parent, which nobody waits for

    def start(self, command: list[str], environment: dict[str, str], **options: Any) -> "subprocess.Popen[bytes]":
        """`options` are those of `Popen`. A `preexec_fn` among them runs before the containment begins."""
        prepare = partial(self._enter_containment, options.pop("preexec_fn", None))
        environment = self.request.environment(environment | self._variables())
        self.process = process = subprocess.Popen(command, env=environment, preexec_fn=prepare, **options)
        return process

    def wait(self, limit_s: float = float("inf")) -> int | None:
        """Returns its exit status, which is 0 if it was cut short, or None at the limit. No process of it is left."""
        deadline, request = time.monotonic() + limit_s, self.request
        try:
            while not self.is_over and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            status: int | None = 0 if request.is_marked(ending.CUT) else self.process.returncode
        finally:
            self.end()
        if reasons := request.notes(ending.REFUSED):
            raise Refused(reasons[0])
        return status

    @property
    def is_over(self) -> bool:
        return self.process.poll() is not None or self.request.is_marked(ending.CUT)

    @property
    def held_back(self) -> list[str]:
        return self.request.notes(ending.HELD_BACK)

    def keep_temporary_files(self) -> None:
        """A script may save its results in a temporary folder."""
        (kept := Path(self.aside.files + os.path.realpath(tempfile.gettempdir()))).mkdir(parents=True, exist_ok=True)
        for each in Path(self.aside.temporary).iterdir():
            if not each.is_symlink():
                with suppress(shutil.Error):  # a socket can't be copied to another disk
                    shutil.move(each, kept / each.name)

    def _enter_containment(self, preexec_fn: Any) -> None:
        if preexec_fn:
            preexec_fn()
        kernel.enter(self.aside)

    def _variables(self) -> dict[str, str]:
        """The run gets a temporary folder that is really there, for sockets and compilers. It shows the usual one."""
        scratch, usual = Path(self.request.scratch), Path(tempfile.gettempdir())
        (temporary := Path(self.aside.temporary)).mkdir(exist_ok=True)
        for name in os.listdir(usual):
            with suppress(FileExistsError):
                (temporary / name).symlink_to(usual / name)
        (programs := scratch / f"bin-{os.getpid()}").mkdir(exist_ok=True)
        commands = uploaders.commands(scratch / ending.HELD_BACK)
        if not is_inside(os.getcwd(), self.aside.overlaid):
            commands |= file_commands.commands()
        for name, command in commands.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (programs / name).chmod(0o755)
        return {
            "TMPDIR": str(temporary),
            "TORCHINDUCTOR_CACHE_DIR": caches()["TORCHINDUCTOR_CACHE_DIR"],
            "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
        }

    def end(self) -> None:
        try:
            self._kill_all()
        finally:  # Ctrl-C may have left them running, or only suspended
            self._kill_all()

    def _kill_all(self) -> None:
        """A process whose parent has ended is known by the request in its environment."""
        if self._has_ended:
            return
        ours = set()
        for each in psutil.process_iter(["environ"]):
            if self._is_ours(each.pid, (each.info["environ"] or {}).get(VARIABLE, "")):
                with suppress(psutil.Error):
                    ours |= {each, *each.children(recursive=True)}
        for each in (each for each in ours if each.pid != self.process.pid):
            with suppress(psutil.Error):
                self.orphans_processor_s += sum(each.cpu_times()[:4])
        for end in (psutil.Process.suspend, psutil.Process.kill):  # or a DataLoader would report its workers' end
            for each in ours:
                with suppress(psutil.Error):
                    end(each)
        self.process.wait()
        deadline = time.monotonic() + _EXIT_WAIT_S
        while any(map(_is_running, ours)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        build_locks.release_locks(self.request)
        self._has_ended = True

    def _is_ours(self, pid: int, request: str) -> bool:
        is_marked = f'"supervisor": {os.getpid()},' in request and Path(self.request.scratch).name in request
        return is_marked or pid == self.process.pid


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def keep_or_remove(aside: Aside, writer: str) -> str | None:
    """Says where the files are that have been put aside. All else in that folder is removed."""
    if not (written := sorted(aside.written(), key=lambda path: -path.stat().st_size)):
        remove_own(aside.folder)
        return None
    for each in set(Path(aside.folder).iterdir()) - {Path(aside.files), aside.remote}:
        (remove_own if each.is_dir() else Path.unlink)(each)
    names, folder = listed([path.name for path in written]), os.path.commonpath([path.parent for path in written])
    return f"Your files are as they were. What {writer} wrote ({names}) is kept aside in {folder}"


def remove_own(folder: str | Path) -> None:
    """Only for a folder that we have made. An overlay leaves folders in it that can't be listed."""
    for parent, folders, _ in os.walk(folder):
        for each in (Path(parent, name) for name in folders):
            if not (each.is_symlink() or os.access(each, os.R_OK | os.W_OK | os.X_OK)):
                each.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
