"""The `stallwatch` tab. It analyses a run's journal when asked, so it follows a job at no cost to the job."""

import threading
import time
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request

from lit_stallwatch._analysis.paths import analyse_run, find_runs
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._report.page import asset, page_data, script
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._words import encodable


class Tab(TBPlugin):
    plugin_name = "stallwatch"

    def __init__(self, context: TBContext) -> None:
        spec = getattr(context.flags, "logdir_spec", "") or ""
        named = [
            entry.partition(":")[::2] if ":" in entry and "://" not in entry else ("", entry)
            for entry in spec.split(",")
        ]
        self._roots = [(name, root) for name, root in named if root] or [("", context.logdir or "")]
        self._lock = threading.Lock()
        self._latest: tuple[tuple[RunFolder, str], dict[str, Any]] | None = None

    def is_active(self) -> bool:
        return True  # even with no data, as the tab then says how to record some

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", tab_name="StallWatch", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {"/index.js": self._serve_script, "/runs": self._serve_runs, "/report": self._serve_report}
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _serve_script(self, request: Request) -> Any:
        return Respond(request, f"{script()}\n{asset('tab.js')}", "text/javascript")

    def _serve_runs(self, request: Request) -> Any:
        runs = [{"name": name, "version": _version(run), "age_s": _age_s(run)} for name, run in self._runs().items()]
        return Respond(
            request, {"runs": runs, "remote": any("://" in root for _, root in self._roots)}, "application/json"
        )

    def _serve_report(self, request: Request) -> Any:
        # A name is looked up among the runs that were found, and never used as a path.
        run = self._runs().get(request.args.get("run", ""))
        if not run:
            return Respond(
                request, {"error": "There is no such run under the log folder."}, "application/json", code=404
            )
        with self._lock:
            if not self._latest or self._latest[0] != (run, _version(run)):
                self._latest = (run, _version(run)), _page_data(run)
            return Respond(request, self._latest[1], "application/json")

    def _runs(self) -> dict[str, RunFolder]:
        found = {}
        for name, location in self._roots:
            root = Path(location).expanduser().resolve()
            for run in find_runs(root) if location and "://" not in location else ():
                # A link to a run is followed, but not one from a run's own file to somewhere else.
                if all(path.resolve().is_relative_to(run.path.resolve()) for path in _files(run)):
                    found[(name / run.path.relative_to(root)).as_posix()] = run
        return found


def _files(run: RunFolder) -> list[Path]:
    return [run.report, run.peers, *run.journals()]


def _version(run: RunFolder) -> str:
    """Returns a value that changes as the run's files grow, so that the tab knows when to reload."""
    return str(sum(path.stat().st_size for path in _files(run) if path.exists()))


def _age_s(run: RunFolder) -> float:
    return time.time() - max((path.stat().st_mtime for path in _files(run) if path.exists()), default=0)


def _page_data(run: RunFolder) -> dict[str, Any]:
    try:
        return page_data(analyse_run(run))
    except (StallWatchError, OSError) as error:
        return {"problem": encodable(str(error))}
