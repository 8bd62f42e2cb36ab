"""The page's data and its one front end, which `report.html` and the TensorBoard tab share."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2
import msgspec

from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.report import HEADLINES, Results
from lit_stallwatch._report import text


def asset(name: str) -> str:
    return (files("lit_stallwatch") / "_report" / "assets" / name).read_text(encoding="utf-8")


def script() -> str:
    """One module, so that the page needs no build step and no second file."""
    style = f"const STYLE = {msgspec.json.encode(asset('page.css')).decode()};"
    return "\n".join([style, *map(asset, ("base.js", "chart.js", "timeline.js", "page.js"))])


def page_data(results: Results) -> dict[str, Any]:
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(results))
    for loop, shown in zip(results.loops.values(), data["loops"].values(), strict=True):
        shown.update(headline=HEADLINES[loop.verdict], in_use=text.settings_in_use(loop))
        for row in (*shown["modules"], *shown["operators"]):
            row.update(speed=row["flops_per_s"] and text.speed(row["flops_per_s"]))
    data["run_time"] = f"{text.run_time(results)} {text.memory(results.run)}".strip()
    for finding, shown in zip(results.findings, data["findings"], strict=True):
        shown.update(gain=text.gain(finding, results), short_gain=text.short_gain(finding), fix=text.fix_words(finding))
        shown.update(is_opportunity=rule_of(finding).is_opportunity, code="\n".join(text.example_code(finding)))
        shown.update(lesson=rule_of(finding).lesson, names_rank=rule_of(finding).names_rank)
        shown.update(cost_unknown=finding.saving is None and bool(finding.own_sites) and rule_of(finding).has_saving)
        for site, shown_site in zip(finding.sites, shown["sites"], strict=True):
            shown_site.update(place=site.place, facts=text.site_facts(site), code="\n".join(text.fix_code(site)))
    return data


def to_html(results: Results) -> str:
    code = script() + '\nnew Page(document.body).show(JSON.parse(document.getElementById("data").textContent));\n'
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(asset("report.html")).render(data=page_data(results), code=code, digest=digest)
