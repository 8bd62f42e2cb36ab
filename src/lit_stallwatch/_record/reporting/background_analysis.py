"""Analyses the run in another process. A thread starts that process, so that the training loop doesn't wait."""

import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from lit_stallwatch import _worker
from lit_stallwatch._model.report import Results
from lit_stallwatch._record import abrupt_end
from lit_stallwatch._record.output import RunOutput
from lit_stallwatch._record.own_python import own_python
from lit_stallwatch._store.folder import whole_file
from lit_stallwatch._store.results import pack, pack_peers, unpack

_ANALYSIS_LIMIT_S = 300.0  # a trace of 2 GB was measured to take 18 s
_START_DELAY_S = 0.3  # a run often ends just after its window, and one analysis then serves both
_MAX_IN_PROCESS_BYTES = 2 << 20  # of a journal that is analysed without starting another Python
_PEER_JOURNAL_WAIT_S = 1.0  # for the other ranks to write theirs, once the process group has gone


@dataclass(frozen=True, slots=True)
class AnalysisRequest:
    occasion: str  # names what the analysis is for, in the same way on every rank
    peer_wait_s: float  # how long rank 0 waits for the other ranks' results
    awaited: bool = False  # training has stopped, and waits for the result


class BackgroundAnalysis:
    def __init__(self, output: RunOutput) -> None:
        self.results: Results | None = None
        self.problem: str | None = None
        self.is_running = False  # or about to: it has been asked for
        self._output, self._ranks = output, output.ranks
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._next_request: AnalysisRequest | None = None
        self._thread: threading.Thread | None = None

    def submit(self, job: AnalysisRequest) -> None:
        with self._lock:
            self._next_request, self.is_running = job, True
            if job.awaited:
                self._hurry.set()
            thread = self._thread
            if not thread:
                thread = threading.Thread(target=self._work, name="stallwatch", daemon=True)
                with suppress(RuntimeError):  # no thread can start while the interpreter exits
                    thread.start()
                    self._thread = thread
        if not thread.ident:
            self._work()
        elif job.awaited:
            thread.join(2 * _ANALYSIS_LIMIT_S + job.peer_wait_s)  # an earlier analysis may have to end before this one

    def _work(self) -> None:
        while True:
            self._hurry.wait(_START_DELAY_S)
            with self._lock:
                job, self._next_request = self._next_request, None
                self._hurry.clear()
                if job is None:
                    self._thread, self.is_running = None, False
                    return
            try:
                self._handle_request(job)
                self.problem = None
            except Exception as error:
                self.problem = f"{type(error).__name__}: {error}"
            if job.awaited:
                self._hurry.set()

    def _handle_request(self, job: AnalysisRequest) -> None:
        ranks, output = self._ranks, self._output
        if ranks.connected and not ranks.rank:
            with suppress(RuntimeError, ValueError):  # the store has gone: report the ranks that were heard from
                messages = ranks.collect(job.occasion, job.peer_wait_s, lambda: self._next_request is not None)
                with whole_file(output.folder.peers) as file:
                    file.write(pack_peers(messages))
        elif ranks.world_size > 1 and not ranks.rank and job.awaited:
            time.sleep(min(job.peer_wait_s, _PEER_JOURNAL_WAIT_S))
        message = self._analyse(job)
        self.results = unpack(message).results
        if output.mirror:
            output.mirror.upload()
        if ranks.connected and ranks.rank:
            with suppress(RuntimeError, ValueError):
                ranks.send(job.occasion, message)

    def _analyse(self, job: AnalysisRequest) -> bytes:
        folder, rank = self._output.folder, self._ranks.rank
        from_disk = self._ranks.world_size > 1 and not self._ranks.connected
        if job.awaited and not folder.has_traces() and folder.journal(rank).stat().st_size < _MAX_IN_PROCESS_BYTES:
            return pack(_worker.work(folder, rank, from_disk))  # quicker than starting Python
        try:
            command, environment = own_python("main", nice=not job.awaited)
            # A file, not a pipe: a DataLoader worker that is forked just now would hold a pipe open.
            with tempfile.TemporaryFile() as answer:
                subprocess.run(
                    [*command, str(folder.path), str(rank), "disk" if from_disk else "store"],
                    env=environment,
                    pass_fds=abrupt_end.pipes(),
                    stdin=subprocess.DEVNULL,
                    stdout=answer,
                    stderr=subprocess.DEVNULL,
                    timeout=_ANALYSIS_LIMIT_S,
                    start_new_session=True,  # so that Ctrl-C reaches only the job
                    check=True,
                )
                answer.seek(0)
                return answer.read().partition(_worker.MARKER)[2]
        except (OSError, subprocess.CalledProcessError):
            if not job.awaited:
                raise
            return pack(_worker.work(folder, rank, from_disk))
