"""Ranks findings, and says in a word and a sentence what bounds a loop."""

from msgspec.structs import replace

from lit_stallwatch._model.report import Finding, Loop, Verdict
from lit_stallwatch._model.steps import COMPUTE
from lit_stallwatch._words import duration, percent

_BY_KIND: dict[str, Verdict] = {
    **dict.fromkeys(("data_wait", "epoch_start"), "data_bound"),
    **dict.fromkeys(("sync", "blocking_copy", "allocator"), "sync_bound"),
    **dict.fromkeys(("gc", "recompile", "callback", "logging", "checkpoint"), "host_bound"),
    "launch_bound": "launch_bound",
    "straggler": "communication_bound",
}
_SENTENCES: dict[Verdict, str] = {
    "compute_bound": "Compute sets the pace",
    "data_bound": "Data loading sets the pace",
    "sync_bound": "Syncs leave the GPU idle",
    "launch_bound": "The GPU waits for the host to launch its kernels",
    "host_bound": "Work on the host sets the pace",
    "communication_bound": "The ranks spend their time waiting for each other",
    "unknown": "No stall was found, but what sets the pace is not known",
}
_BUSY, _COMMUNICATION = 0.7, 0.2
_OTHER_SHARE = 0.25
MOST_SAVED = 0.99


def priced(finding: Finding, loop: str, share_per_ms: float, min_saving: float) -> Finding:
    """`share_per_ms` is the share of the run that a millisecond in each of the loop's steps comes to."""
    saving = None if finding.saved_ms is None else min(max(finding.saved_ms * share_per_ms, 0.0), MOST_SAVED)
    warns = bool(saving) and saving is not None and saving >= min_saving
    title = finding.title
    if not warns:
        title = title.replace(" makes the GPU wait", " syncs").replace(" make the GPU wait", " sync")
    return replace(finding, loop=loop, saving=saving, severity="warning" if warns else "note", title=title)


def ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(
        findings, key=lambda f: (f.severity != "warning", f.basis == "bound", f.saving is None, -(f.saving or 0))
    )


def judged(loop: Loop, findings: list[Finding], *, on_gpu: bool) -> Loop:
    verdict = _verdict(loop, [finding for finding in findings if finding.severity == "warning"], on_gpu)
    summary = _SENTENCES[verdict]
    if verdict == "host_bound" and _mostly_other(loop) and not any(each.severity == "warning" for each in findings):
        other = percent((loop.breakdown_ms["other"] or 0) / (loop.step_ms or 1))
        summary += f": {other} of a step is in no known part. In a loop of your own, watch.part() can name it"
    if verdict == "compute_bound" and loop.device_busy is not None:
        summary += f": the GPU is {percent(loop.device_busy)} busy"
    if (hidden := loop.hidden_data_wait_ms or 0) > 0.02 * (loop.step_ms or 0) and verdict == "compute_bound":
        fetch = hidden + (loop.breakdown_ms.get("data_wait") or 0)
        summary += f". Of the loader's {duration(fetch)} a step, {percent(hidden / fetch)} is hidden behind its work"
    if verdict == "compute_bound":
        summary += ". StallWatch doesn't look inside compute, where there may be much to gain"
    return replace(loop, verdict=verdict, summary=f"{summary}.")


def _mostly_other(loop: Loop) -> bool:
    return (loop.breakdown_ms.get("other") or 0) > max(_OTHER_SHARE * (loop.step_ms or 0), 1.0)


def _verdict(loop: Loop, warnings: list[Finding], on_gpu: bool) -> Verdict:
    # A bound is a ceiling, so it leads only where it is far above the rest.
    weighed = [(f.saved_ms or 0) / (2 if f.basis == "bound" else 1) for f in warnings]
    for _, finding in sorted(zip(weighed, warnings, strict=True), key=lambda pair: -pair[0]):
        if finding.kind in _BY_KIND:
            return _BY_KIND[finding.kind]
    if not loop.step_ms:
        return "unknown"
    if (loop.exposed_communication_ms or 0) > _COMMUNICATION * loop.step_ms:
        return "communication_bound"
    if loop.device_busy is not None:
        return "compute_bound" if loop.device_busy >= _BUSY else "host_bound"
    compute = [loop.breakdown_ms.get(part.key) for part in COMPUTE]
    if compute == [None] * len(compute):
        return "unknown"
    if sum(ms or 0 for ms in compute) < loop.step_ms / 2 or _mostly_other(loop):
        return "host_bound"
    # With no trace, only a fetch that was hidden shows that the device had a backlog.
    ahead = (loop.hidden_data_wait_ms or 0) > 2 * (loop.breakdown_ms.get("data_wait") or 0)
    return "compute_bound" if ahead or not on_gpu else "unknown"
