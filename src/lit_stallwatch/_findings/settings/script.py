"""Ties a setting to the user's script."""

from collections import defaultdict

from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._advice.switches import ADVICE, WITH_CUDA_GRAPHS, Script
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._model.report import Basis, Finding, Site
from lit_stallwatch._model.settings import SettingSources


def setting(
    evidence: Evidence,
    subject: str,
    title: str,
    message: str,
    saved_ms: float,
    basis: Basis = "rough",
    advice: Advice | None = None,
    sites: list[Site] | None = None,
    advised: dict[str, bool | int] | None = None,
) -> Finding:
    """Unless they are given, the advice is the subject's usual one, and the sites are looked for in the source."""
    script, switch = _script_of(evidence), "cuda_graphs" if advice is WITH_CUDA_GRAPHS else subject
    advice = script.adapted(switch, advice or ADVICE[subject])
    sites = script.sites(switch, advice) if sites is None else sites
    return Finding(
        kind="setting",
        subject=subject,
        saved_ms=saved_ms,
        basis=basis,
        title=title,
        sites=sites,
        message=message,
        fix=sites[0].fix if sites else advice.with_condition,
        example=None if sites else advice.example,
        changes=advice.changes,
        advised=advised or {},
    )


def _script_of(evidence: Evidence) -> Script:
    entries, compute = evidence.journal.entries(SettingSources) if evidence.journal else [], evidence.compute
    ran: dict[str, set[int]] = defaultdict(set)
    for line in {line for stack in {each.stack for each in evidence.sampled.samples} for line in stack.lines}:
        ran[line.file].add(line.number)
    return Script(
        {file: text for entry in entries for file, text in entry.files.items()},
        dict(ran),
        evidence.times.entry.framework,
        compute.optimizer or "",
        not compute.speeds or compute.speeds.has_bfloat16,
    )
