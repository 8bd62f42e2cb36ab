"""What the settings of a DataLoader share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._fixes.fix import Advised, Fix
from lit_stallwatch._model.journal import Loader, LoopEntry
from lit_stallwatch._model.report import Effect, Finding
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.shared_loader import CannotTellApart
from lit_stallwatch._source.training_loader import TrainingLoader
from lit_stallwatch._source.tree import cst


@dataclass(frozen=True, slots=True)
class DataWait:
    """A wait for a DataLoader, which its finding has priced."""

    fetches: FetchTimes
    entry: LoopEntry
    loader: Loader
    cores: int
    ready_ms: float  # the step, if every batch were waiting
    only_computes: bool = False  # a batch is known to take its time on a core, where it might otherwise be waiting


class LoaderAdvice(NamedTuple):
    fix: str
    changes: Effect
    advised: Advised

    def followed_by(self, other: LoaderAdvice) -> LoaderAdvice:
        """`other` changes nothing, and may be empty."""
        return self._replace(fix=f"{self.fix} {other.fix}".strip(), advised=self.advised | other.advised)


class LoaderSetting(Fix):
    """Its `name` is the keyword. It is set for the training's loader alone: only that one's dataset was looked at."""

    default: str  # the code of the value that a DataLoader takes without it
    leaves_the_model_alone = True
    needs_workers = False  # a DataLoader with none raises if it is set
    copies_dataset = False  # into workers, which not every dataset can take

    def advise(self, wait: DataWait) -> LoaderAdvice | None:
        return None

    def worth_a_trial(self, value: bool | int) -> Finding:
        """Where no analysis has advised it."""
        advised = {self.name: value}
        return Finding(
            kind="data_wait", loop="train", title="", message="", fix="", changes=self.changes, advised=advised
        )

    def name_in(self, framework: str | None) -> str:
        return f"dataloader_{self.name}" if framework == "transformers" else self.name

    def label_for(self, finding: Finding) -> str:
        return f"{self.name}={finding.advised[self.name]}"

    def words_for(self, finding: Finding) -> str:
        return f"Give the training's loader {self.label_for(finding)}."

    def write(self, project: Project, finding: Finding) -> Change | None:
        try:
            change = self._set(project, finding.advised)
        except CannotTellApart:
            return None
        return change and replace(change, loader_settings={self.name: finding.advised[self.name]})

    def why_not_written(self, project: Project, finding: Finding) -> str | None:
        try:
            self._set(project, finding.advised)
        except CannotTellApart:
            if call := TrainingLoader(project).call:
                return f"{project.place_of(call)} makes other loaders too, so set it for the training's alone."
            return "The Trainer gives that setting to its evaluation's loaders too, so check their datasets first."
        return None

    def _set(self, project: Project, advised: Advised) -> Change | None:
        value = advised[self.name]
        if project.framework == "transformers":
            if self.copies_dataset and _may_evaluate_another_kind_of_dataset(project):
                raise CannotTellApart
            return project.set_on_trainer(self.name_in(project.framework), value)
        loader, code = TrainingLoader(project), ""
        if self.needs_workers and (workers := loader.workers_code(advised.get("num_workers"))):  # it may turn out 0
            code = f"{workers} > 0" if value is True else f"{value} if {workers} > 0 else {self.default}"
        return loader.set_keyword(self.name, value, self.default, code)


def _may_evaluate_another_kind_of_dataset(project: Project) -> bool:
    """A Hugging Face Trainer gives one setting to all its loaders."""
    sources = project.sources
    return bool(sources.first_use("eval_dataset") or sources.calls_to("evaluate", "predict")) and any(
        method.node.name.value in ("__getitem__", "__iter__")
        and (owner := method.tree.enclosing(method.node, cst.ClassDef))
        and owner.name.value not in project.layout.dataset_classes
        and not any("Sampler" in method.tree.code(base) for base in owner.bases)
        for method in sources.find(cst.FunctionDef, "__getitem__", "__iter__")
    )
