"""Ties a setting to the user's script."""

from collections import defaultdict
from dataclasses import replace

from lit_stallwatch._advice.obstacles import FINDERS, Job, Risk, obstacles_to
from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._advice.switches import ADVICE, FUSED_AGAIN, WITH_CUDA_GRAPHS, Script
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
    job, switch = _job_of(evidence), "cuda_graphs" if advice is WITH_CUDA_GRAPHS else subject
    obstacles = obstacles_to(switch, job)
    advice = advice if advice is FUSED_AGAIN else job.script.adapted(switch, advice or ADVICE[subject])
    advice = replace(advice, condition=" ".join(filter(None, [advice.condition, *(each.words for each in obstacles)])))
    sites = job.script.sites(switch, advice, is_safe=not obstacles) if sites is None else sites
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


def is_ruled_out(evidence: Evidence, switch: str) -> bool:
    return any(each.risk is Risk.RULED_OUT for each in obstacles_to(switch, _job_of(evidence)))


def unsafe_settings(evidence: Evidence) -> dict[str, str]:
    """Those that the job can't take as it is, each with the reason. Only a fused optimizer is for a CPU too."""
    job = _job_of(evidence)
    switches = list(FINDERS) if job.on_gpu else ["fused_optimizer"]
    worst = {switch: found[0] for switch in switches if (found := obstacles_to(switch, job))}
    return {switch: each.words for switch, each in worst.items() if each.risk > Risk.UNKNOWN}


def undone_by_resume(evidence: Evidence) -> bool:
    """Whether the optimizer was made with fused=True, and has lost that."""
    settings, name = evidence.compute.settings, evidence.compute.optimizer
    optimizers = (settings and settings.optimizers) or ()
    return any(each.name == name and each.made_fused and not each.is_fused for each in optimizers)


def _job_of(evidence: Evidence) -> Job:
    compute = evidence.compute
    inner = [(operator.name, piece.name) for operator, piece in compute.pieces()]
    return Job(
        _script_of(evidence),
        evidence.times.entry,
        compute.settings,
        on_gpu=compute.on_gpu,
        autocast=compute.calls.autocast,
        operators={name for pair in inner for name in pair},
        with_gradients={each.name for each in compute.operators if each.has_backward},
        adds_to_gradients=any(outer.endswith("AccumulateGrad") and name == "aten::add_" for outer, name in inner),
    )


def _script_of(evidence: Evidence) -> Script:
    entries, compute = evidence.journal.entries(SettingSources) if evidence.journal else [], evidence.compute
    ran: dict[str, set[int]] = defaultdict(set)
    for line in {line for stack in {each.stack for each in evidence.sampled.samples} for line in stack.lines}:
        ran[line.file].add(line.number)
    trainer, optimizers = evidence.times.entry.trainer, (compute.settings and compute.settings.optimizers) or ()
    return Script(
        {file: text for entry in entries for file, text in entry.files.items()},
        dict(ran),
        evidence.times.entry.framework,
        compute.optimizer or "",
        not compute.speeds or compute.speeds.has_bfloat16,
        optimizers=sum(each.name == compute.optimizer for each in optimizers),
        has_all_files=any(entry.complete for entry in entries),
        has_resumed=bool(trainer and trainer.may_resume) or undone_by_resume(evidence),
    )
