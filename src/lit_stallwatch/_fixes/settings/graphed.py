"""Replaying the eager model as CUDA graphs. `_fixes/graphs/` does that. No estimate is made: `tune` tries it."""

from msgspec.structs import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.fix import Advised
from lit_stallwatch._fixes.settings.setting import Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.report import Finding
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.model_call import called_plainly, ready_models
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.sources import Sources
from lit_stallwatch._source.tree import cst, last_name
from lit_stallwatch._torch.live_job import LiveJob, makes_a_cache, text_models_in
from lit_stallwatch._torch.patches import Patches

_PAD = "pad_lengths"


class Graphed(Setting):
    name = "graphed"
    advice = Advice("CUDA graphs of the eager model", "Call lit_stallwatch.graphed(model) before training.", "numerics")
    caution = "The patch imports lit_stallwatch, for graphed(). Install it wherever the script runs."
    intrusion = 1

    def may_help(self, setup: Setup) -> bool:
        return setup.loop.device_clock and not (setup.is_compiled or setup.sources.calls_to("graphed"))

    def on_the_chance(self, evidence: Evidence) -> Finding | None:
        finding = super().on_the_chance(evidence)
        return replace(finding, advised={_PAD: True}) if finding and evidence.compute.sizes_vary else finding

    def write(self, project: Project, finding: Finding) -> Change | None:
        models = project.layout.models
        drops_cache = any(each.makes_a_cache for each in models) and not _may_use_the_cache(project.sources)
        pads = _PAD in finding.advised and any(each.has_text_model for each in models)
        keywords = "".join(f", {name}={value}" for name, value in _keywords(drops_cache=drops_cache, pads=pads).items())
        lines = [
            each.with_import("lit_stallwatch", f"lit_stallwatch.graphed({each.name}{keywords})")
            for each in ready_models(project, models)
        ]
        change = Change([edit for edits in lines for edit in edits], warms_up_slowly=True)
        return called_plainly(project, models, change) if lines else None

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        from lit_stallwatch._fixes.graphs.module import graph_until_undone

        for model in job.models:
            pads = _PAD in advised and bool(text_models_in(model))
            # All the few batches that a live trial repeats would be captured, as those of a real run never could.
            if pads or not any(model is other for other in job.with_new_shapes):
                graph_until_undone(model, undo, **_keywords(drops_cache=makes_a_cache(model), pads=pads))

    def is_warming_up(self) -> bool:
        from lit_stallwatch._fixes.graphs.module import has_been_preparing

        return has_been_preparing()


def _may_use_the_cache(sources: Sources) -> bool:
    """Newer versions of transformers call it `cache`, which as a plain name may be anything."""
    keywords = (last_name(each.node.keyword) for each in sources.find(cst.Arg, "cache"))
    return bool(sources.first_use("past_key_values", "cache_params")) or "cache" in keywords


def _keywords(*, drops_cache: bool, pads: bool) -> dict[str, bool]:
    return ({"use_cache": False} if drops_cache else {}) | ({_PAD: True} if pads else {})
