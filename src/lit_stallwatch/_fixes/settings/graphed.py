"""Replaying the eager model as CUDA graphs. `_fixes/graphs/` does that. No estimate is made: `tune` tries it."""

from collections.abc import Iterable

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Advised
from lit_stallwatch._fixes.settings.setting import Setting
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import made_model
from lit_stallwatch._source.project import Project
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

_IMPORT = "import lit_stallwatch"


class Graphed(Setting):
    name = "graphed"
    advice = Advice("CUDA graphs of the eager model", "Call lit_stallwatch.graphed(model) before training.", "numerics")
    caution = "The patch imports lit_stallwatch, for graphed(). Install it wherever the script runs."
    hides_operators = True

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """At best, the GPU waits only for data. Where the trace can't tell how busy it is, the trial does."""
        loop = results.loops["train"]
        if results.run.device_memory_bytes and "compile" not in loop.settings_in_use:
            idle_ms = (1 - (loop.device_busy or 0)) * (loop.step_ms or 0)
            yield self.worth_a_trial(self.advice.what, idle_ms - (loop.breakdown_ms.get("data_wait") or 0))

    def write(self, project: Project, finding: Finding) -> Change | None:
        if not (made := made_model(project)):
            return None
        name, statement = made
        tree, call = statement.tree, f"lit_stallwatch.graphed({name})"
        if (imports := tree.last_import_with_torch()) and tree.end(imports) < tree.start(statement.node):
            edits = [tree.line_after(imports, _IMPORT), tree.line_after(statement.node, call)]
        else:
            edits = [tree.line_after(statement.node, f"{_IMPORT}\n{tree.indentation(statement.node)}{call}")]
        return Change([(statement.path, edit) for edit in edits])

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        from lit_stallwatch._fixes.graphs.module import graph_until_undone

        for model in job.models:
            graph_until_undone(model, undo)
