"""A process that imports a script's libraries once, and then forks each trial. `_judge/parked.py` starts it.

It has Python's guards from its start, so that no library gets hold of an unguarded function. Only its children enter
the kernel's containment and run the user's code.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import runpy
import sys
import tempfile
import termios
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from lit_stallwatch._script import install
from lit_stallwatch._script.contain.start import Guards
from lit_stallwatch._script.request import VARIABLE, Request
from lit_stallwatch._script.trial import edited_source
from lit_stallwatch._script.trial.imports import IMPORTED, module_files
from lit_stallwatch._torch.patches import patch, reaching_libraries

MAIN = f"__import__('sys').modules['{__name__}'].Parked().run()"  # it is given a connection and the first run's scratch
_OWN_MODULES = ("_record.plain_loop", "_script.trial.recorder")
_guards: list[Guards] = []  # from the start of this process, until `Parked` takes them
_POLL_S = 0.02
_ELEMENTS_FOR_SEVERAL_THREADS = 1 << 20


@dataclass(frozen=True)
class Ready:
    imports_ms: float
    files: dict[str, str]  # of the top-level modules that the imports have brought
    unfit_after: str | None  # the import that has started CUDA or a thread, which no child would have


@dataclass(frozen=True)
class Order:
    """For a trial. The file for its output follows it, and then a connection for the answers."""

    request: Request
    command: list[str]
    script: list[str]  # the end of that command: a file, or `-m` and a module, with the arguments
    variables: dict[str, str]  # those in which its environment differs from the parked process's


def keep_for_trials(guards: Guards) -> None:
    _guards.append(guards)


class Parked:
    def __init__(self) -> None:
        self._connection, self._first_run = Connection(int(sys.argv[1])), Request({}, scratch=sys.argv[2])
        self._pid, self._guards = os.getpid(), _guards.pop()

    def run(self) -> None:
        del sys.path[0]
        writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # no overlay would keep it aside
        self._connection.send(self._import_libraries())
        sys.dont_write_bytecode = writes_none
        order, output = self._fork_trials()
        self._become_trial(order, output)
        if order.script[0] == "-m":
            sys.path.insert(0, order.request.folder)
            runpy._run_module_as_main(order.script[1])  # type: ignore[attr-defined]
        else:
            sys.path.insert(0, "")
            edited_source.run_main()

    def _import_libraries(self) -> Ready:
        """It keeps up with the first run, until it is sent the whole list."""
        # `torch.cuda.is_available()` then doesn't start CUDA.
        patch("torch.cuda:_nvml_based_avail", lambda usual: os.getpid() == self._pid or usual())
        before, took_s, done, unfit_after, is_whole = module_files(), 0.0, 0, None, False
        while not is_whole:
            is_whole = self._connection.poll(_POLL_S)
            names = self._connection.recv() if is_whole else self._first_run.notes(IMPORTED)
            while done < len(names) and not unfit_after:
                began_s = time.monotonic()
                with suppress(ImportError):  # the script gets it again
                    importlib.import_module(names[done])
                took_s += time.monotonic() - began_s
                unfit_after = names[done] if _has_started_cuda() or threading.active_count() > 1 else None
                done += 1
        if "torch" in sys.modules:
            for name in _OWN_MODULES:
                importlib.import_module(f"lit_stallwatch.{name}")
            _try_threads_in_a_child()
        own = self._guards.request.scratch  # torch writes a module into the temporary folder
        files = {name: file for name, file in module_files().items() if name not in before and own not in file}
        return Ready(took_s * 1e3, files, unfit_after)

    def _fork_trials(self) -> tuple[Order, int]:
        """Returns only in a child. It tells each one's id and then its exit status, and ends with the supervisor."""
        orders = self._connection
        answers: dict[int, Connection] = {}  # by the id of each child
        with suppress(EOFError, ConnectionError):
            while True:
                if orders.poll(_POLL_S):
                    order, output, answer = orders.recv(), recv_handle(orders), Connection(recv_handle(orders))
                    sys.stdout.flush()
                    if not (child := os.fork()):
                        for each in (answer, *answers.values()):
                            each.close()
                        return order, output
                    os.close(output)
                    answers[child] = answer
                    answer.send(child)
                for child in list(answers):
                    if (ended := os.waitpid(child, os.WNOHANG))[0]:
                        with answers.pop(child) as answer:
                            answer.send(os.waitstatus_to_exitcode(ended[1]))
        os._exit(0)

    def _become_trial(self, order: Order, output: int) -> None:
        self._connection.close()
        _take_streams(output)
        request = replace(order.request, root=os.getpid(), parked=self._pid)
        os.environ.update(order.variables | {VARIABLE: request.as_json()})
        self._guards.hand_over(request)
        tempfile.tempdir = None
        importlib.invalidate_caches()
        sys.orig_argv = order.command
        sys.argv[:] = ["-m", *order.script[2:]] if order.script[0] == "-m" else order.script
        with reaching_libraries():
            install.start_watching(request)
        gc.collect()  # the first copies most of the parent's memory, which no timed step should pay for


def _take_streams(output: int) -> None:
    """As `_judge/terminal.py` has a new process do."""
    os.setsid()
    is_terminal = os.isatty(output)
    for stream in (0, 1, 2) if is_terminal else (1, 2):
        os.dup2(output, stream)
    os.close(output)
    if is_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _has_started_cuda() -> bool:
    """Until it has been started, the driver answers every call with an error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def _try_threads_in_a_child() -> None:
    """If an import has used OpenMP's threads, this never ends, and the supervisor gives us up before any trial."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        sys.modules["torch"].ones(_ELEMENTS_FOR_SEVERAL_THREADS, device="cpu").sum()
    finally:
        os._exit(0)
