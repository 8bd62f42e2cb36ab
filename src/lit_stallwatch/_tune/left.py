"""What `tune` leaves for a person. Its lines are numbered as they are with the patch, which is applied first."""

from lit_stallwatch._findings import rule_of
from lit_stallwatch._fixes import fix_named
from lit_stallwatch._judge.timing import LEAST_GAIN
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.tuning import Left
from lit_stallwatch._report.phrases import fix_words, place
from lit_stallwatch._source.project import Project
from lit_stallwatch._tune.candidates import Candidate, Diagnosed


def left_to_do(form: Diagnosed, tried: list[Candidate]) -> list[Left]:
    """Advice that a trial has settled is not given again. Nor is a ceiling for another loop, or for what graphs do."""
    left, project = [], form.project()
    has_graphs = bool(project.sources.calls_to("graphed"))
    for finding in form.run.results.findings:
        is_about_launches = finding.kind == "launch_bound" or "cuda_graphs" in finding.advised
        if is_about_launches and (has_graphs or finding.loop != "train"):
            continue
        rule, site = rule_of(finding), next((site for site in finding.sites if site.file and site.line), None)
        matters = finding.severity == "warning" or (rule.is_opportunity and (finding.saving or 0) >= LEAST_GAIN)
        was_tried = any((each.finding.kind, each.finding.subject) == (finding.kind, finding.subject) for each in tried)
        if not (matters and rule.has_fix) or (was_tried and (finding.kind == "setting" or not site)):
            continue
        only_the_line = was_tried and site and not finding.own_sites
        fix = fix_words(site if site and only_the_line else finding)
        why_not = None if was_tried else _why_not_tried(finding, project)
        left.append(
            Left(
                title=finding.title,
                place=place(site) if site else None,
                saving=finding.saving,
                is_ceiling=finding.basis == "bound" or bool(only_the_line),
                fix=f"{fix} It was not tried. {why_not}" if why_not else fix,
            )
        )
    return left


def _why_not_tried(finding: Finding, project: Project) -> str | None:
    fixes = filter(None, map(fix_named, finding.advised))
    return next(filter(None, (fix.why_not_written(project, finding) for fix in fixes)), None)
