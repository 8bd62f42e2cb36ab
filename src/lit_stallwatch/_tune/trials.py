"""Runs one form of the script for some steps, and takes away all that it leaves."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from lit_stallwatch._model.report import Loop, Results
from lit_stallwatch._run import ending
from lit_stallwatch._run.files import read_ledger
from lit_stallwatch._run.request import VARIABLE, Request, python_command
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._store.results import read_report
from lit_stallwatch._tune import record
from lit_stallwatch._tune.inside import overlay
from lit_stallwatch._tune.record import Place, TrialRecord
from lit_stallwatch._tune.sources import Variant

_WINDOW = {"wait": 6, "warmup": 2, "active": 4}  # a choice: early, so that a short run has steps to time after it
_ERROR = re.compile(r"(\[rank\d+\]: )?([\w.]*(Error|Exception)\b.*)")
_LOG_END_BYTES, _MOST_CHARACTERS = 1 << 16, 200  # limits: on what is searched for a reason, and on the reason
_EXIT_WAIT_S = 5.0  # a limit on the wait for killed processes, which give their memory back as they go


class TrialFailed(Exception):
    """Its message goes on from "The script" or "It"."""


class TimedOut(TrialFailed):
    pass


@dataclass(frozen=True, slots=True)
class Measured:
    results: Results
    record: TrialRecord
    took_s: float

    @property
    def loop(self) -> Loop:
        return self.results.loops["train"]

    @property
    def step_ms(self) -> float:
        """With each step's share of the waits at the start of an epoch, which more workers make longer."""
        return (self.loop.step_ms or 0) + self._spent_ms("epoch_boundaries") / self.loop.steps

    @property
    def is_compiled(self) -> bool:
        return "compile" in self.loop.settings_in_use

    @property
    def start_up_ms(self) -> float:
        return self._spent_ms("start_up")

    def _spent_ms(self, on: str) -> float:
        return (self.results.run_time_ms or {}).get(on, 0.0)


class Trials:
    def __init__(self, script: list[str]) -> None:
        self.script = script
        self.loop: Place | None = None  # in the original source. A trial ends where that loop does
        self.downloads: set[str] = set()  # what was made before training, was read back, and so has been left

    def run(
        self,
        variant: Variant,
        steps: int,
        limit_s: float,
        *,
        diagnoses: bool = True,
        checks: bool = True,
        enough_s: float | None = None,
        other_dropout: bool = False,
    ) -> Measured:
        """It stops sooner once its steps have taken `enough_s`. `other_dropout` seeds dropout in another way.

        A run that `diagnoses` gives findings, and one that `checks` gives its `Behaviour`. Both slow its steps.
        """
        plan = {"checks": checks, "enough_s": enough_s, "other_dropout": other_dropout}
        request = Request({**_WINDOW} if diagnoses else {"active": 0}, steps, plan)
        scratch = Path(request.scratch)
        request.options["dirpath"] = str(scratch / "run")
        scratch.mkdir(mode=0o700)
        try:
            loop = self.loop and (self.loop[0], variant.line_here(*self.loop))
            sources = variant.edited | ({loop[0]: variant.text(loop[0])} if loop else {})
            (scratch / overlay.FILE).write_text(json.dumps({"sources": sources, "loop": loop}), encoding="ascii")
            began = time.monotonic()
            status = self._run_process(request, variant, limit_s)
            return _measured(scratch, status, time.monotonic() - began)
        finally:
            self._remove_what_was_made(request)
            shutil.rmtree(scratch, ignore_errors=True)

    def _run_process(self, request: Request, variant: Variant, limit_s: float) -> int:
        environment = {"PYTHONHASHSEED": "0", "HYDRA_FULL_ERROR": "1", **request.environment()}
        with Path(request.scratch, "log").open("wb") as log:
            process = subprocess.Popen(
                python_command([*self.script, *variant.arguments]),
                env={name: value for name, value in environment.items() if name not in variant.unset},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C would make the script save its model
            )
        try:
            return process.wait(max(limit_s, 0))
        except subprocess.TimeoutExpired:
            raise TimedOut(f"had not ended after {limit_s:.0f} s") from None
        finally:
            _kill_all(process, request.scratch)

    def _remove_what_was_made(self, request: Request) -> None:
        """A download stays whole: it is whatever was made before training, beside something that was then read."""
        events = read_ledger(request.scratch)[0]
        made = {Path(path) for event, path in events if event != "read"}

        def group_of(path: Path) -> Path:
            beside = path if path.parent == Path(request.folder).resolve() else path.parent  # not the whole project
            return next((folder for folder in reversed(path.parents) if folder in made), beside)

        read = {group_of(Path(path)) for event, path in events if event == "read" and Path(path).exists()}
        early = [Path(path) for event, path in events if event == "made" and request.is_marked(ending.STEPPED)]
        kept = {path for path in early if path in read or group_of(path) in read}
        self.downloads |= {str(path) for path in kept if path.parent not in kept and path.exists()}
        for path in sorted(made - kept, reverse=True):
            with suppress(OSError):  # a folder in which someone else has put a file stays
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def _kill_all(process: "subprocess.Popen[bytes]", scratch: str) -> None:
    """A process that has left the trial's session is known by the request in its environment."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    name = Path(scratch).name
    ours = [each for each in psutil.process_iter(["environ"]) if name in (each.info["environ"] or {}).get(VARIABLE, "")]
    for each in ours:
        with suppress(psutil.Error):
            each.kill()
    psutil.wait_procs(ours, _EXIT_WAIT_S)


def _measured(scratch: Path, status: int, took_s: float) -> Measured:
    if status == -signal.SIGKILL:
        raise TrialFailed("was killed, as happens when memory runs out")
    if status:
        raise TrialFailed(f"failed: {_last_error(scratch / 'log') or f'exit status {status}'}")
    if (path := scratch / record.FILE).exists():
        found = msgspec.msgpack.decode(path.read_bytes(), type=TrialRecord)
        report = RunFolder(Path(found.folder)).report
        if report.exists() and (results := read_report(report)) and "train" in results.loops:
            return Measured(results, found, took_s)
    raise TrialFailed("made no training step. `stallwatch run` shows what it does")


def _last_error(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_END_BYTES, 0))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines()]
    lines = [line for line in reversed(lines) if line and not line.startswith("stallwatch: ")]
    errors = (match[2] for line in lines if (match := _ERROR.fullmatch(line)) and "ChildFailedError" not in line)
    return next(errors, lines[0] if lines else "")[:_MOST_CHARACTERS]
