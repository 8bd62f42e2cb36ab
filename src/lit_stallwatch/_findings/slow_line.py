"""A line of host code that holds the device up, or that on a CPU is not tensor work."""

from collections.abc import Iterator

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.host_lines import HostWork, action_at, without_host_work
from lit_stallwatch._evidence.rare_lines import RareWork
from lit_stallwatch._evidence.spots import Spot, total_ms
from lit_stallwatch._evidence.stall_groups import without
from lit_stallwatch._findings.rule import Replayed, Rule
from lit_stallwatch._fixes import slow_code
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import large_enough
from lit_stallwatch._fixes.sampled_sites import place_of, sites_of
from lit_stallwatch._model.report import Basis, Finding, StepDiagram
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.changes import AS_IT_IS, Changes
from lit_stallwatch._replay.diagram import draw
from lit_stallwatch._replay.graph import Wait
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._words import duration, rate

_MIN_SHARE_OF_STEP = 0.02  # about what the gaps of a few traced steps can be off by
_MAX_LINES_TO_UPLOAD = 3  # an upload this close below the work is taken to be that of its result
_LESSON = (
    "Python only hands work to the GPU, which runs it later. While Python is busy with this line it hands over "
    "nothing, and once the GPU has run what it had, it stands idle."
)


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    sampled, replay = evidence.sampled, evidence.traced.replay
    yield from (_rare(evidence, work) for work in sampled.rare_work if _is_large(evidence, _mean_loss(evidence, work)))
    if evidence.fetches.starved:  # time that is saved in the step would only make the wait for workers longer
        return
    in_loops = {spot.line for loop in sampled.op_loops for spot in loop.spots}  # which have a finding of their own
    host_work = [work for work in sampled.host_work if work.spots[0].line not in in_loops]
    if replay:
        found = [_on_gpu(evidence, replay, work) for work in host_work]
        yield from (each for each in found if _is_large(evidence, each.finding.saved_ms or 0))
    elif evidence.times.entry.device == "cpu":
        on_cpu = (_on_cpu(evidence, work) for work in host_work)
        yield from (each for each in on_cpu if _is_large(evidence, each.saved_ms or 0))


def without_slow_lines(evidence: Evidence, replay: Replay) -> Changes:
    """All that takes the host's time at a line of the user's, whether or not it holds the GPU up now."""
    return without_host_work(evidence.sampled.host_work, replay).union(
        *(loop.changes for loop in evidence.sampled.op_loops)
    )


def advise_line(spot: Spot) -> Advice:
    if spot.waiting_ms > spot.cpu_ms:
        return slow_code.WAITS
    if spot.stack.calls("torchmetrics"):
        return slow_code.METRIC
    return slow_code.NUMPY if spot.stack.uses_numpy else slow_code.ON_THE_HOST


def _is_large(evidence: Evidence, saved_ms: float) -> bool:
    step_ms = evidence.times.step_ms
    return large_enough(saved_ms, step_ms) and saved_ms >= _MIN_SHARE_OF_STEP * step_ms


def _on_cpu(evidence: Evidence, work: HostWork) -> Finding:
    # It can't take more of a step than its parts were measured to take with no profiler.
    parts = list({spot.stack.part for spot in work.spots} & set(Part))
    parts_ms = float(evidence.times.mean(evidence.times.base)[parts].sum())
    saved_ms = min(total_ms(work.spots) * evidence.window_share, parts_ms)
    message = f"It takes {duration(saved_ms)} a step, outside torch's operators."
    return _describe(work.spots, message, saved_ms, "measured")


def _on_gpu(evidence: Evidence, replay: Replay, work: HostWork) -> Replayed:
    changes, took_ms = without_host_work([work], replay), total_ms(work.spots)
    last = action_at(replay, max(work.gaps, key=lambda gap: gap.us).end_us)
    upload = _upload_after(evidence, replay, work, last)
    gain = replay.gain_ms(changes := changes | upload)
    idle_ms = min(replay.idle_gain_ms(changes), took_ms)
    message = f"It takes the host {duration(took_ms)} a step, and the GPU stands idle for {duration(idle_ms)} of that."
    message += " The saving includes the copy of its result to the GPU." if upload else ""
    return Replayed(_describe(work.spots, message, gain, evidence.traced.basis, draw(replay, changes, last)), changes)


def _upload_after(evidence: Evidence, replay: Replay, work: HostWork, last: int) -> Changes:
    """Work that moves to the device needs no upload either."""
    action, line = replay.graph.actions[last], work.spots[0].line
    for stall in evidence.traced.stalls:
        location = stall.ranked[0].location
        if action.wait == Wait.UPLOAD and stall.number == action.stall and location and line:
            if location.file == line.file and 0 <= location.line - line.number <= _MAX_LINES_TO_UPLOAD:
                return without([stall])
    return AS_IT_IS


def _mean_loss(evidence: Evidence, work: RareWork) -> float:
    return float(evidence.times.mean(work.lost_ms))


def _rare(evidence: Evidence, work: RareWork) -> Finding:
    how_often = rate(float(evidence.times.mean(work.lost_ms > 0)))
    message = f"About {how_often}, it takes {duration(total_ms(work.spots))}."
    return _describe(work.spots, message, _mean_loss(evidence, work), "measured")


def _describe(
    spots: list[Spot],
    message: str,
    saved_ms: float,
    basis: Basis,
    timeline: StepDiagram | None = None,
) -> Finding:
    first, main = spots[0], advise_line(spots[0])
    assert first.line
    own_function = first.line.file, first.line.function
    callers = [line for line in first.stack.users if (line.file, line.function) != own_function]
    return Finding(
        kind="slow_line",
        saved_ms=saved_ms,
        basis=basis,
        subject=first.line.function,
        title=f"{place_of(first.line)} holds the loop up: {main.what}",
        sites=sites_of(spots, advise_line),
        message=message + (f" It is called from {place_of(callers[0])}." if callers else ""),
        fix=main.fix,
        changes=main.changes,
        timeline=timeline,
    )


RULE = Rule(("slow_line",), find, "host_bound", needs_trace=True, needs_true_step=True, lesson=_LESSON)
