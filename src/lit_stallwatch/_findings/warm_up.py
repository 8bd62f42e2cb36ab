"""What the first steps cost, once."""

from collections.abc import Iterator

from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._statistics import spread
from lit_stallwatch._words import counted, duration, listed

_MIN_START_UP_MS = 50.0


def find(evidence: Evidence) -> Iterator[Finding]:
    loop, latency = evidence.times, evidence.figures.latency_ms
    causes = listed([f"{duration(ms)} {what}" for what, ms in evidence.first_use_ms.items()])
    if latency is None and sum(evidence.first_use_ms.values()) >= MIN_SAVING * loop.step_ms:  # it has no steps
        yield Finding(
            kind="warm_up",
            title="Much of this trace is first-use cost",
            message=f"It has {causes}, which a job pays once. That is not counted as a stall.",
            fix="Run a few steps before the profiler starts, with schedule(wait=..., warmup=...).",
        )
        return
    step_ms, first_ms = loop.measured.sum(axis=1), loop.measured[: loop.start_up].sum(axis=0)
    excess = first_ms - loop.start_up * loop.mean(loop.measured)
    if excess.sum() < max(_MIN_START_UP_MS, 2 * loop.step_ms) or loop.entry.name == "validate":
        return
    if not causes and excess[Part.DATA_WAIT] > excess.sum() / 2:
        causes = f"{duration(excess[Part.DATA_WAIT])} waiting for data"
    usual = ": kernels are loaded, tuned or compiled and memory is allocated on first use"
    why = f", which includes {causes}" if causes else usual
    latency = spread(step_ms[loop.steady], float(step_ms[0]))
    yield Finding(
        kind="warm_up",
        title=f"Warming up took {duration(excess.sum())}, once",
        message=f"The first {counted(loop.start_up, 'step').removeprefix('1 ')} took {duration(first_ms.sum())}"
        f"{why}. After that a step takes {duration(latency['median'])} (from {duration(latency['min'])} to "
        f"{duration(latency['max'])}; nine in ten are under {duration(latency['p90'])}).",
        fix="Nothing, for a long job. Before you serve or time requests, run a few of each size first.",
    )


RULE = Rule(("warm_up",), find, has_fix=False, needs_trace=True)
