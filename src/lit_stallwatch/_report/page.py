"""The page's data and its one front end, which `report.html` and the TensorBoard tab share."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2
import msgspec

from lit_stallwatch._analysis.verdict import fix_first
from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import HEADLINES, Finding, Results, Site
from lit_stallwatch._report import phrases
from lit_stallwatch._report.finding_text import diff_lines, sites_to_fix

_SCRIPTS = ("base.js", "chart.js", "timeline.js", "findings.js", "figures.js", "page.js")


def asset(name: str) -> str:
    return (files("lit_stallwatch") / "_report" / "assets" / name).read_text(encoding="utf-8")


def script() -> str:
    """One module, so that the page needs no build step and no second file."""
    style = f"const STYLE = {msgspec.json.encode(asset('page.css')).decode()};"
    return "\n".join([style, *map(asset, _SCRIPTS)])


def page_data(results: Results) -> dict[str, Any]:
    """The results, with the phrases that the page shows for them."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(results))
    for loop, shown in zip(results.loops.values(), data["loops"].values(), strict=True):
        shown.update(headline=loop.headline or HEADLINES[loop.verdict], in_use=phrases.settings_in_use(loop))
        shown.update(steps_told=phrases.steps_from(loop))
        shown.update(throughput=phrases.throughput(loop), of_operators=phrases.OF_OPERATORS)
        for row in (*shown["modules"], *shown["operators"]):
            row.update(speed=row["flops_per_s"] and phrases.speed(row["flops_per_s"]))
    data.update(together=phrases.together(results), memory=phrases.memory(results.run))
    data.update(first=list(map(results.findings.index, fix_first(results.findings))), caveats=phrases.caveats(results))
    data["covers_all"] = phrases.joint_covers_all(results)
    data["run_parts"] = [(phrases.run_part(name), ms) for name, ms in (results.run_time_ms or {}).items()]
    for finding, shown in zip(results.findings, data["findings"], strict=True):
        rule = rule_of(finding)
        shown.update(gain=phrases.gain(finding, results), short_gain=phrases.short_gain(finding))
        shown.update(fix=phrases.fix_words(finding), is_opportunity=rule.is_opportunity, lesson=rule.lesson)
        shown.update(names_rank=rule.names_rank, fixes_by_line=bool(finding.own_sites) and rule.has_fix)
        shown.update(id=_card_id(finding), stands_out=finding.severity == "warning" or bool(rule.ranks_as))
        shown.update(after_ms=phrases.step_once_fixed_ms(finding, results.loops[finding.loop]))
        shown["sites"] = list(map(_site_data, sites_to_fix(finding) if shown["fixes_by_line"] else finding.sites))
    return data


def _card_id(finding: Finding) -> str:
    """The same in a later analysis of the run, so that a refresh can keep the reader's place."""
    places = sorted(site.place for site in finding.own_sites)
    return " ".join(map(str, [finding.kind, finding.loop, finding.subject, finding.rank, *places]))


def _site_data(site: Site) -> dict[str, Any]:
    words = {"place": phrases.place(site), "facts": phrases.site_facts(site), "fix": phrases.fix_words(site)}
    return msgspec.structs.asdict(site) | words | {"diff": diff_lines(site) if site.replacement else []}


def to_html(results: Results) -> str:
    code = script() + '\nnew Page(document.body).show(JSON.parse(document.getElementById("data").textContent));\n'
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(asset("report.html")).render(data=page_data(results), code=code, digest=digest)
