"""What the profiler itself adds to a traced step."""

from collections.abc import Iterator

from lit_stallwatch._config import MIN_SAVING
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.trace_analysis import ROUGH
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._model.report import Finding
from lit_stallwatch._words import duration, listed, percent


def find(evidence: Evidence) -> Iterator[Finding]:
    traced, replay = evidence.traced, evidence.traced.replay
    if not (replay and replay.graph.looped):
        return
    true_ms, about = max(traced.unprofiled_ms or replay.step_ms(), 1e-9), "" if traced.unprofiled_ms else "about "
    trivial = [call for call in traced.bookkeeping if call.host_ms > MIN_SAVING / 2 * traced.traced_ms]
    traced_ms = traced.traced_ms
    if not traced.unprofiled_ms:  # the report's step is then the one as traced, and is a mean over more steps
        traced_ms, true_ms = evidence.times.step_ms, true_ms * evidence.times.step_ms / max(traced_ms, 1e-9)
    inflation = traced_ms / max(true_ms, 1e-9) - 1
    # If its fetches took another time, the window's steps were unlike the timed ones, and can't be set against them.
    if (inflation < MIN_SAVING and not trivial) or abs(replay.times.fetch_change_ms) >= ROUGH * true_ms:
        return
    message = (
        f"A step takes {duration(traced_ms)} under the profiler, and {about}{duration(true_ms)} without it. "
        "Savings here are worked out with that cost taken off."
    )
    if trivial:
        message += (
            f" {listed([call.name for call in trivial])} ({sum(call.per_step for call in trivial):,.0f} calls a step) "
            "costs time only while it is being recorded."
        )
    title = f"The profiler itself makes a step {about}{percent(max(inflation, 0))} longer"
    fix = "Nothing: that cost is gone when the profiler is off."
    yield Finding(kind="observer", title=title, message=message, fix=fix)


RULE = Rule(("observer",), find, has_fix=False, needs_trace=True, in_summary=False)
