"""Memory on the device or the host that grows with every step."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from lit_stallwatch._evidence.compute import line_of
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.growing_lines import joining_lines, lines_that_slow_down
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes import slow_code
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.sampled_sites import site_of
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.settings import MemoryLimits
from lit_stallwatch._model.steps import Array
from lit_stallwatch._statistics import steady_growth, swing_around
from lit_stallwatch._words import counted, gibibytes

_MIN_GROWTH_MIB = 16.0  # over the run. An allocator's own pools grow a little
# The host's allocator keeps freed blocks, so its memory climbs in lumps before it levels off. In examples/train.py
# it climbs by 14 lumps of 10 MiB, over 200 steps.
_MAX_SPARE_SWINGS, _MAX_SPARE_MIB = 40, 1024.0
_LONG_JOB_STEPS = 100_000  # assumed for a job whose length isn't known, or that this run was a trial for
_ADDS_TO_ITSELF = re.compile(r"([\w.\[\]\"']+)\s*(\+=|=\s*\1\s*\+)")
_JOINS_IN_NUMPY = re.compile(r"\b(np|numpy|pd)\.(concat|append|[vh]stack)")
_KEEP_LESS = Advice(
    "it keeps tensors from one step to the next",
    "Keep only what you need: .detach() drops a tensor's graph, and a sum, a mean or a copy on the host is smaller. "
    "If this is a cache that will fill up, nothing is wrong.",
    "nothing",
)


def find(evidence: Evidence) -> Iterator[Finding]:
    loop, journal = evidence.times, evidence.journal
    if not (journal and (limits := journal.latest(MemoryLimits, loop.entry.name))):
        return
    allocated, peak, resident = loop.memory_mib.T
    # A step needs room for its own peak, beyond what it begins with.
    last = int(np.flatnonzero(resident)[-1]) if resident.any() else 0
    step_needs = float(peak[last] - allocated[last])
    device_free = None if limits.device_free is None else max(limits.device_free - step_needs, 0)
    # A window takes memory, and gives back more than it took.
    windows = [each.first_step for each in journal.windows if each.loop == loop.entry.name]
    for place, used, free in (("GPU", allocated, device_free), ("host", resident, limits.host_free)):
        steps = np.flatnonzero((used > 0) & loop.past_start)
        growth = leak_per_step(steps, used[steps], windows, counts_freed_blocks=place == "host")
        if growth and free is not None:
            yield _describe(evidence, place, growth, free, limits.steps_left)


def leak_per_step(steps: Array, used_mib: Array, windows: Sequence[int], *, counts_freed_blocks: bool) -> float | None:
    """The growth in MiB, if it is steady and adds up to more than an allocator may be keeping spare."""
    if not (growth := steady_growth(steps, used_mib, unknown_at=windows)):
        return None
    swing = swing_around(growth, steps, used_mib, unknown_at=windows) if counts_freed_blocks else 0
    spare_mib = min(_MAX_SPARE_SWINGS * swing, _MAX_SPARE_MIB)
    return growth if growth * np.ptp(steps) >= max(spare_mib, _MIN_GROWTH_MIB) else None


def _describe(evidence: Evidence, place: str, growth: float, free: float, planned: int | None) -> Finding:
    joins = _joins(evidence)
    lines, steps = list(dict.fromkeys([*joins, *_keeping_lines(evidence)])), int(free / growth)
    # While the run goes on, growth with no such line may be a cache that is still filling.
    steps_left = 10 * evidence.times.steps if planned is None else planned
    horizon = max(_LONG_JOB_STEPS if planned == 0 or lines else 0, steps_left)
    about = counted(int(float(f"{steps:.2g}")), "step")
    cause = "Look for a list, a dictionary or a sum that each step adds to."
    if lines:
        cause = "This line keeps tensors from one step to the next."
    return Finding(
        kind="memory",
        severity="warning" if steps < horizon else "note",
        subject="device" if place == "GPU" else place,
        title=f"Memory on the {place} grows by {gibibytes(growth)} with every step",
        sites=[site_of(line, slow_code.JOINS if line in joins else _KEEP_LESS) for line in lines],
        message=f"{gibibytes(free)} is free, so at this rate it runs out in about {about}. {cause}",
        fix=_KEEP_LESS.fix,
        changes="nothing",
    )


def _joins(evidence: Evidence) -> list[CallSite]:
    """A trace shows torch's joins. NumPy's are known by their text, among the lines that slow down."""
    slower = [spot.line for spot in lines_that_slow_down(evidence.sampled) if spot.line]
    in_numpy = [each for each in slower if _JOINS_IN_NUMPY.search(each.text or "")]
    return joining_lines(evidence.compute) + [
        CallSite(at.file, at.number, at.text, function=at.function) for at in in_numpy
    ]


def _keeping_lines(evidence: Evidence) -> list[CallSite]:
    """Lines that add to a long list of tensors, or to a sum whose graph no backward pass ever goes through."""
    compute, sites = evidence.compute, evidence.journal.call_sites if evidence.journal else []
    sums = [
        line_of(each)
        for each in compute.operators
        if each.makes_node and not each.has_backward and each.short_name in ("add", "add_")
    ]
    lists = [sites[number] for number in compute.calls.kept if 0 <= number < len(sites)]
    return list(dict.fromkeys([*lists, *(line for line in sums if line and _ADDS_TO_ITSELF.search(line.text or ""))]))


RULE = Rule(("memory",), find, has_saving=False)
