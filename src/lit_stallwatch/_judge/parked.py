"""Spares trials their imports: they are forked from a parked process that has made those. In any doubt they aren't."""

import signal
import sys
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from subprocess import DEVNULL
from typing import Any

import psutil

from lit_stallwatch._installed import is_installed
from lit_stallwatch._record.cores import cores_per_rank
from lit_stallwatch._script import ending
from lit_stallwatch._script.command import python_command
from lit_stallwatch._script.contain.aside import Aside
from lit_stallwatch._script.contain.caches import shared_caches
from lit_stallwatch._script.contain.cut_run import CutRun, private_folder, remove_own
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.trial.imports import IMPORTED
from lit_stallwatch._script.trial.parked import MAIN, Order, Ready
from lit_stallwatch._script.trial.record import AUTOGRAD_CACHE
from lit_stallwatch._source.variant import Variant

_CORES_TO_IMPORT_BESIDE_A_RUN = 4  # with fewer, each would slow the other, and both are timed
_WAIT_TIMES = 3  # the first run's time, for the same imports


class Parked(ExitStack):
    """Forms that are compared share one, so that they are started alike. Once it is closed, no run is forked."""

    def __init__(self) -> None:
        super().__init__()
        self.imports_ms = 0.0  # that a forked run is spared
        self.notes: list[str] = []  # of what has gone wrong
        self._run: CutRun | None = None
        self._ready: Ready | None = None
        self._imports: list[str] = []
        self._variables: dict[str, str] = {}
        self._forked: list[_ForkedProcess] = []
        self._is_closed = False

    def before_run(self, form: Variant, script: list[str], variables: dict[str, str], first: Request | None) -> bool:
        """Says whether to fork it. `first` is the request of a run that notes its imports, which is never forked."""
        if not _can_be_forked(form, script, variables) or (self._run and variables != self._variables):
            self.close()
        if self._ready and self._run and self._run.is_over:
            self.give_up("the process that had imported them was killed")
        if first and not (self._run or self._is_closed):
            self._variables = variables
            self._start(first.scratch if cores_per_rank(1, 1) >= _CORES_TO_IMPORT_BESIDE_A_RUN else None)
        return bool(self._ready) and not first

    def learn_from(self, first: Request, files: dict[str, str], took_s: float) -> None:
        """`files` are those of that run's top-level modules, where its first process has trained by itself."""
        imports = first.notes(IMPORTED)
        if not (files and imports) or imports != (self._imports or imports):
            self.close()
        if self._is_closed:
            return
        self._imports, ready = imports, self._ready or self._wait_for_imports(imports, _WAIT_TIMES * took_s)
        if not ready:
            self.give_up("they could not be imported ahead")
        elif "torch" not in ready.files:
            self.close()
        elif others := [name for name, file in ready.files.items() if files.get(name, file) != file]:
            self.give_up(f"`{others[0]}` is not the same module without the script's own folders")
        elif own := [name for name, file in ready.files.items() if not is_installed(file)]:
            self.give_up(f"they import your own `{own[0]}`")
        else:
            self._ready, self.imports_ms = ready, ready.imports_ms

    def run_of(self, request: Request, aside: Aside, script: list[str]) -> CutRun:
        assert self._run
        return _ForkedRun(request, aside, script, self._run, self._connection, self._forked)

    @property
    def processor_s(self) -> float:
        """With that of its trials. Once it has ended, that counts as our own children's."""
        with suppress(psutil.Error):
            return sum(psutil.Process(self._run.process.pid).cpu_times()[:4]) if self._run else 0.0
        return 0.0

    def give_up(self, why: str) -> None:
        self.notes.append(f"Each trial had to import its libraries anew: {why.rstrip('.')}.")
        self.close()

    def close(self) -> None:
        self._run, self._ready, self._is_closed = None, None, True
        super().close()

    def _start(self, first_scratch: str | None = None) -> None:
        """Given the scratch folder of the first run, it makes each import as that run does."""
        folder = private_folder(is_short=True)
        self.callback(remove_own, folder)
        self._connection, its = Pipe()
        self.callback(self._connection.close)
        run = CutRun(Request({}, scratch=folder, parks=True), Aside(folder, [folder, *shared_caches()]))
        with its:
            command = python_command(["-c", MAIN, str(its.fileno()), first_scratch or folder])
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
            run.start(command, self._variables, pass_fds=[its.fileno()], start_new_session=True, **streams)
        self.callback(run.end)
        self._run = run

    def _wait_for_imports(self, imports: list[str], limit_s: float) -> Ready | None:
        """Where one of them leaves the process unfit to fork, another makes only those before it."""
        deadline = time.monotonic() + limit_s
        try:
            self._connection.send(imports)
            while not self._connection.poll(ending.POLL_S):
                if time.monotonic() > deadline:
                    return None
            ready: Ready = self._connection.recv()
        except (EOFError, OSError):
            return None
        if not ready.unfit_after:
            return ready
        self.notes.append(f"Each trial had to import `{ready.unfit_after}` anew, as that starts CUDA or a thread.")
        super().close()
        self._start()
        return self._wait_for_imports(imports[: imports.index(ready.unfit_after)], limit_s)


def _can_be_forked(form: Variant, script: list[str], variables: dict[str, str]) -> bool:
    """Only on Linux is it safe to fork with those libraries loaded."""
    is_plain = (script[0] == "-m" or script[0].endswith(".py")) and not getattr(sys.flags, "safe_path", False)
    changes_library = any(map(is_installed, [*form.stand_ins, *form.edited]))
    return sys.platform == "linux" and is_plain and not changes_library and AUTOGRAD_CACHE not in variables


class _ForkedRun(CutRun):
    """`forked` are the processes of all the runs that have been forked, to which it adds its own."""

    def __init__(
        self,
        request: Request,
        aside: Aside,
        script: list[str],
        parked: CutRun,
        orders: Connection,
        forked: list["_ForkedProcess"],
    ) -> None:
        super().__init__(request, aside)
        self._script, self._parked, self._orders, self._forked = script, parked, orders, forked

    def start(self, command: list[str], environment: dict[str, str], **options: Any) -> Any:
        """Of the `options`, it needs only `stdout`."""
        output, (answers, its) = options["stdout"], Pipe()
        try:
            with its:
                self._orders.send(Order(self.request, command, self._script, self._variables()))
                for handle in (output if isinstance(output, int) else output.fileno(), its.fileno()):
                    send_handle(self._orders, handle, 0)
            self.process = _ForkedProcess(answers.recv(), answers)
        except (EOFError, OSError):  # the parked process has been killed
            self.process = _ForkedProcess(self._parked.process.pid, answers)
        self._forked.append(self.process)
        return self.process

    def _is_ours(self, pid: int, request: str) -> bool:
        """The system shows the environment that a process had at its last `exec`, which is the parked one's."""
        if super()._is_ours(pid, request):
            return True
        if pid == self._parked.process.pid or not self._parked._is_ours(pid, request):
            return False
        others = {each.pid for each in self._forked if each is not self.process and each.returncode is None}
        with suppress(psutil.Error):
            return others.isdisjoint([pid, *(each.pid for each in psutil.Process(pid).parents())])
        return False


class _ForkedProcess:
    """What `CutRun` needs of a `Popen`."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid, self._connection = pid, connection
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait() if self.returncode is not None or self._connection.poll() else None

    def wait(self) -> int:
        if self.returncode is None:
            try:
                self.returncode = int(self._connection.recv())
            except (EOFError, OSError):  # a trial ends with its parent
                self.returncode = -signal.SIGKILL
            self._connection.close()
        return self.returncode
