"""The fixes to try, from a run's findings, the most promising first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from lit_stallwatch._fixes import FIXES, fix_named
from lit_stallwatch._fixes.estimate import MIN_BUSY_SHARE
from lit_stallwatch._fixes.fix import Fix
from lit_stallwatch._fixes.loader.setting import LoaderSetting
from lit_stallwatch._judge.timing import LEAST_GAIN
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Effect, Finding, most_changed
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.variant import Variant


@dataclass(frozen=True, slots=True)
class Candidate:
    title: str
    finding: Finding
    fixes: list[Fix]  # none for the drop-ins of a finding about syncs
    predicted: float  # the share of a step that it should save
    changes: Effect
    change: Change

    @property
    def changes_rounding(self) -> bool:
        """A loader's settings change which random numbers are drawn, but a trial takes that out."""
        return self.changes == "numerics" and self.finding.kind not in ("data_wait", "epoch_start")

    @property
    def key(self) -> object:
        """The same for the same fix in a later run, where its lines may have moved."""
        return self.title, tuple(edit.text for _, edit in self.change.edits)

    @property
    def is_ceiling(self) -> bool:
        """Whether `predicted` is only the most that it could save."""
        return self.finding.basis == "bound"

    @property
    def compiles(self) -> bool:
        return any(fix.compiles for fix in self.fixes)

    @property
    def hides_operators(self) -> bool:
        return any(fix.hides_operators for fix in self.fixes)

    @property
    def caution(self) -> str | None:
        return next((fix.caution for fix in self.fixes if fix.caution), None)

    @property
    def loader_keywords(self) -> tuple[str, ...]:
        return tuple(fix.name for fix in self.fixes if isinstance(fix, LoaderSetting))


def project_of(run: Measured, variant: Variant, script: list[str]) -> Project:
    record = run.record
    return Project(variant, record.layout, script, record.framework, has_bfloat16=record.has_bfloat16)


def candidates(run: Measured, variant: Variant, script: list[str]) -> list[Candidate]:
    project, found = project_of(run, variant, script), list[Candidate]()
    for finding, fixes in _fixes_by_finding(run, project):
        predicted = (finding.saved_ms or 0) / run.step_ms
        if finding.loop == "train" and predicted >= LEAST_GAIN:
            pasted = list(_from_drop_ins(finding, fixes, predicted, project))
            found += pasted or _written(finding, fixes, predicted, project)
    if not run.record.has_optimizer:  # a trial finds the live job by its optimizers
        found = [each for each in found if not each.change.switched_on]
    operators_matter = (run.loop.device_busy or 0) >= MIN_BUSY_SHARE

    def order(each: Candidate) -> tuple[bool, bool, float]:
        likely = each.predicted / (2 if each.is_ceiling else 1)  # a ceiling is seldom reached
        return each.compiles, each.hides_operators and operators_matter, -likely

    return sorted(found, key=order)


def _fixes_by_finding(run: Measured, project: Project) -> list[tuple[Finding, list[Fix]]]:
    """A finding that is no setting's comes once more with no fix, for any drop-ins that it has."""
    wanted: dict[int, tuple[Finding, list[Fix]]] = {}
    for fix in (each for each in FIXES if each.name not in run.loop.unsafe_settings):
        for finding in fix.findings_to_try(run.results, project):
            wanted.setdefault(id(finding), (finding, []))[1].append(fix)
    return [*wanted.values(), *((each, []) for each in run.results.findings if not fix_named(each.subject))]


def _from_drop_ins(finding: Finding, fixes: list[Fix], predicted: float, project: Project) -> Iterator[Candidate]:
    if fixes and not fix_named(finding.subject):
        return
    pasted = {site: change for site in finding.sites if site.changes != "training" and (change := project.paste(site))}
    if not pasted:
        return
    change, title = reduce(Change.__add__, pasted.values()), fixes[0].label_for(finding) if fixes else finding.title
    if finding.kind != "setting":
        title = "No waits for copies" if finding.kind == "blocking_copy" else "No waits for the GPU"
        change = replace(change, note=" ".join(dict.fromkeys(site.fix for site in pasted)))
    yield Candidate(
        title, finding, fixes, predicted, most_changed(site.changes for site in pasted) or "nothing", change
    )


def _written(finding: Finding, fixes: list[Fix], predicted: float, project: Project) -> Iterator[Candidate]:
    """The fixes that a patch can hold are tried together. Each of the others is tried alone."""
    made = {fix: change for fix in fixes if (change := fix.write(project, finding) or _switched_on(fix, finding))}
    in_patch = [fix for fix, change in made.items() if not change.to_set]
    for together in filter(None, [in_patch, *([fix] for fix in made if fix not in in_patch)]):
        title = ", ".join(fix.label_for(finding) for fix in together)
        changes = "nothing" if all(fix.changes == "nothing" for fix in together) else finding.changes or "numerics"
        change = reduce(Change.__add__, [made[fix] for fix in together])
        yield Candidate(title, finding, together, predicted, changes, change)


def _switched_on(fix: Fix, finding: Finding) -> Change | None:
    """With no place to write it, a trial can still tell whether it is worth making by hand."""
    return None if fix.needs_fresh_process else Change(switched_on={fix.name: finding.advised}, to_set=finding.fix)
