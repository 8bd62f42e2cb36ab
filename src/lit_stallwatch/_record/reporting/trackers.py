"""Sends scalars, findings and the page to Weights & Biases and MLflow, where the job has a run open.

Neither is imported here unless the job has done so. Each run is served by a thread of its own, so one that fails or
hangs holds nothing up.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from lit_stallwatch._model.report import Results
from lit_stallwatch._report.page import to_html
from lit_stallwatch._report.table import COLUMNS, finding_rows
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._torch.versions import is_a

_MAX_QUEUED_CALLS = 1000  # for a tracker that has fallen behind. What comes then is dropped
# At the end of a run, a call that has taken this long is given up, and so is all that is left after that long.
_CALL_LIMIT_S, _LAST_WAIT_S = 5.0, 20.0
_POLL_S = 0.01


class _Wandb:
    """Nothing is committed, as that would move the run's step on. Our values go with the job's next ones."""

    name = "Weights & Biases"

    def __init__(self, run: Any) -> None:
        self._run, self._has_axis = run, False

    def send_scalars(self, scalars: dict[str, float], step: int) -> None:
        if not self._has_axis:
            self._has_axis = True
            self._run.define_metric("stallwatch/*", step_metric="stallwatch/step", step_sync=False)
        self._run.log({**scalars, "stallwatch/step": step}, commit=False)

    def send_report(self, results: Results) -> None:
        wandb = sys.modules["wandb"]
        table, page = wandb.Table(list(COLUMNS), finding_rows(results)), wandb.Html(to_html(results), inject=False)
        self._run.log({"stallwatch/findings": table, "stallwatch/report": page}, commit=False)


class _Mlflow:
    name = "MLflow"
    _TABLE = "stallwatch/findings.json"

    def __init__(self, make_client: Callable[[], Any], run_id: str) -> None:
        self._make_client, self._run_id = make_client, run_id
        self._client: Any = None
        self._has_table = False

    def send_scalars(self, scalars: dict[str, float], step: int) -> None:
        metric, now_ms = sys.modules["mlflow.entities"].Metric, int(time.time() * 1e3)
        self._connected().log_batch(self._run_id, [metric(key, value, now_ms, step) for key, value in scalars.items()])

    def send_report(self, results: Results) -> None:
        client = self._connected()
        client.log_text(self._run_id, to_html(results), "stallwatch/report.html")
        # `log_table` tells MLflow that the file is a table. It can only add rows, so `log_dict` then replaces them.
        if not self._has_table and find_spec("pandas"):
            self._has_table = True
            client.log_table(self._run_id, {column: [] for column in COLUMNS}, self._TABLE)
        client.log_dict(self._run_id, {"columns": COLUMNS, "data": finding_rows(results)}, self._TABLE)

    def _connected(self) -> Any:
        self._client = self._client or self._make_client()
        return self._client


class _Sender:
    def __init__(self, tracker: _Wandb | _Mlflow) -> None:
        self.tracker = tracker
        self.problem: str | None = None
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue(_MAX_QUEUED_CALLS)
        self._busy_from_s: float | None = None
        self._is_closed = False
        with suppress(RuntimeError):  # no thread can start while the interpreter exits
            threading.Thread(target=self._work, name="stallwatch-tracker", daemon=True).start()

    def add(self, call: Callable[[], None] | None) -> None:
        if not self._is_closed:
            with suppress(queue.Full):
                self._calls.put_nowait(call)

    def close(self) -> None:
        """Waits for what is left, as long as the tracker keeps answering."""
        if self._is_closed:
            return
        self.add(None)
        self._is_closed, deadline = True, time.monotonic() + _LAST_WAIT_S
        while self._calls.unfinished_tasks:
            now = time.monotonic()
            if now > deadline or now - (self._busy_from_s or now) > _CALL_LIMIT_S:
                self.problem = "it did not answer in time"
                return
            time.sleep(_POLL_S)

    def _work(self) -> None:
        while call := self._calls.get():
            self._busy_from_s = time.monotonic()
            try:
                call()
            except Exception as error:
                self.problem = f"{type(error).__name__}: {error}"
            self._busy_from_s = None
            self._calls.task_done()
        self._calls.task_done()


class Trackers:
    def __init__(self, loggers: Sequence[Any], warn: Callable[[str], None], send_all: Callable[[], None]) -> None:
        """`loggers` are Lightning's. `send_all` makes the session give us all that it has so far."""
        self._loggers, self._warn, self._send_all = loggers, warn, send_all
        self._senders: dict[object, _Sender] = {}  # by run
        self._plain_loggers: list[Any] | None = None
        self._patches = Patches()

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        self.find_runs()
        for sender in self._senders.values():
            sender.add(partial(sender.tracker.send_scalars, scalars, step))
        for logger in self._plain_loggers or ():  # on the loop's thread, as they are not made for two
            logger.log_metrics(dict(scalars), step)

    def add_report(self, results: Results) -> None:
        self.find_runs()
        for sender in self._senders.values():
            sender.add(partial(sender.tracker.send_report, results))

    def close(self) -> None:
        self._patches.close()
        for sender in self._senders.values():
            sender.close()
            if sender.problem:
                self._warn(f"{sender.tracker.name} did not get all of the results: {sender.problem}")

    def find_runs(self) -> None:
        """On the loop's thread: MLflow's open run is each thread's own."""
        if self._plain_loggers is None:
            self._plain_loggers = [logger for logger in self._loggers if not self._adopt(logger)]
        if run := getattr(sys.modules.get("wandb"), "run", None):
            self._add_wandb(run)
        if (mlflow := sys.modules.get("mlflow")) and (run := mlflow.active_run()):
            self._add_mlflow(partial(mlflow.MlflowClient, mlflow.get_tracking_uri()), run.info.run_id)

    def _adopt(self, logger: Any) -> bool:
        if is_wandb := is_a(logger, "WandbLogger"):
            self._add_wandb(logger.experiment)
        if is_mlflow := is_a(logger, "MLFlowLogger"):
            client = logger.experiment
            self._add_mlflow(lambda: client, logger.run_id)
        return is_wandb or is_mlflow

    def _add_mlflow(self, make_client: Callable[[], Any], run_id: str) -> None:
        if run_id not in self._senders:
            self._senders[run_id] = _Sender(_Mlflow(make_client, run_id))

    def _add_wandb(self, run: Any) -> None:
        if id(run) not in self._senders:
            self._senders[id(run)] = _Sender(_Wandb(run))
            # Private, but it is all that `finish()` and the end of `with` share. Both are tested.
            if hasattr(type(run), "_finish"):
                self._patches.around(type(run), "_finish", self._send_and_finish)

    def _send_and_finish(self, finish: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
        """A run that is finished takes nothing more, and a script may finish its run before we have reported."""
        if sender := self._senders.get(id(run)):
            self._send_all()
            sender.close()
        return finish(run, *args, **kwargs)
