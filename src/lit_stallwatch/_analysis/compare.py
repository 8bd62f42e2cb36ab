"""Two sets of results side by side."""

import math

from lit_stallwatch._analysis.verdict import is_offered
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._findings import rule_of
from lit_stallwatch._model.comparison import BeforeAfter, ComparedRun, Comparison, LoopChange, Side
from lit_stallwatch._model.report import TRACE_LOOP, Finding, Loop, Results, Site
from lit_stallwatch._statistics import MAX_START_UP_STEPS, NOISE_ERRORS
from lit_stallwatch._words import counted, encodable, file_name

_MAX_ALLOWED_NOISE = 0.25  # of a step, in a gate. Noisier runs can't show that nothing has changed
_MAX_DRIFT_BETWEEN_STEPS = 0.5  # of the run. What runs between steps runs seldom, so its noise is not known
_MIN_PARTLY_FIXED_SHARE = 0.3  # of a finding's cost


def compare(earlier: ComparedRun, later: ComparedRun) -> Comparison:
    before, after = earlier.results, later.results
    if not before.loops or not after.loops:
        raise StallWatchError(f"{'AFTER' if before.loops else 'BEFORE'} has no measured steps to compare.")
    pairs = {name: name for name in before.loops if name in after.loops}
    differences = [
        f"{name.replace('_', ' ')}: {old} -> {new}"
        for name in ("device", "batch_size", "precision", "world_size", "torch")
        if None not in (old := getattr(before.run, name), new := getattr(after.run, name)) and old != new
    ]
    if not pairs:
        if TRACE_LOOP not in {*before.loops, *after.loops}:
            raise StallWatchError(
                f"The runs share no loop: one has {list(before.loops)}, the other {list(after.loops)}."
            )
        pairs = {next(iter(before.loops)): next(iter(after.loops))}
        differences.append("kind: one is a trace, whose times include the profiler's own cost")
    elif alone := [name for name in (*before.loops, *after.loops) if name not in pairs]:
        differences.append(f"loops: only one has {' and '.join(alone)}")
    same = ["It is the same as BEFORE."] if earlier.path.resolve() == later.path.resolve() else []
    old = [finding for finding in before.findings if finding.loop in pairs and rule_of(finding).has_fix]
    new = [finding for finding in after.findings if finding.loop in pairs.values() and rule_of(finding).has_fix]
    gone = [each for each in old if not _is_among(each, [other for other in new if other.loop == pairs[each.loop]])]
    came = [each for each in new if not _is_among(each, [other for other in old if pairs[other.loop] == each.loop])]
    fixed = [(each, 1.0 if each in gone else _share_fixed(each, new, pairs[each.loop])) for each in old]
    predicted, not_predicted = _predicted(before, fixed)

    main = next(iter(pairs))
    wall = [(loop.step_ms or 0) / (loop.run_share or 1) for loop in (before.loops[main], after.loops[pairs[main]])]
    wall[1] /= _growth_of_step(before.loops[main], after.loops[pairs[main]])
    return Comparison(
        loops={name: _loop_change(before.loops[name], after.loops[other]) for name, other in pairs.items()},
        gone=gone,
        new=came,
        kept=[each for each in new if each not in came and (each.own_sites or each.severity == "warning")],
        predicted_saving=predicted,
        not_predicted=not_predicted,
        measured_saving=1 - wall[1] / wall[0] if all(wall) else None,
        differences=differences,
        before=Side(encodable(str(earlier.path)), before.caveats),
        after=Side(encodable(str(later.path)), after.caveats + same),
    )


def slower_loops(comparison: Comparison, percent: float) -> list[str]:
    """The loops that are slower by more than `percent`, and by more than the runs' own noise on top."""
    noises = {name: min(loop.noise or 0, _MAX_ALLOWED_NOISE) for name, loop in comparison.loops.items()}
    slower = [name for name, loop in comparison.loops.items() if (loop.change or 0) - noises[name] > percent / 100]
    # What runs between steps has no known noise, so it counts only where a warning has come with it.
    warned = any(finding.severity == "warning" and finding.basis != "bound" for finding in comparison.new)
    noise = next(iter(noises.values()))
    return slower or (["the run"] if warned and -(comparison.measured_saving or 0) - noise > percent / 100 else [])


def why_undecided(earlier: ComparedRun, later: ComparedRun, comparison: Comparison, percent: float) -> str | None:
    """Why finding no slower loop would not show that there is none."""
    before, after = earlier.results, later.results
    if doubt := earlier.doubt or later.doubt:
        return doubt[0].lower() + doubt[1:]
    if TRACE_LOOP in before.loops and TRACE_LOOP not in after.loops:
        return "BEFORE is a trace, whose times include the profiler's own cost"
    for name, loop in before.loops.items():
        other = after.loops.get(name) or after.loops.get(TRACE_LOOP)
        if not other:
            return f"AFTER has no {name} loop"
        if not loop.step_ms or not other.step_ms:
            return f"the step time of the {name} loop is not known"
        if TRACE_LOOP not in after.loops and other.steps < min(loop.steps, MAX_START_UP_STEPS):
            return f"AFTER's {name} loop ended after {counted(other.steps, 'step')}"
    if (longer := -(comparison.measured_saving or 0)) > percent / 100 + _MAX_DRIFT_BETWEEN_STEPS:
        return f"the run takes {longer:.0%} longer, though its steps don't, and no new warning says why"
    return None


def _loop_change(before: Loop, after: Loop) -> LoopChange:
    old, new, growth = before.step_ms, after.step_ms, _growth_of_step(before, after)
    errors = [ms / by for ms, by in ((before.step_error_ms, 1), (after.step_error_ms, growth)) if ms is not None]
    return LoopChange(
        step_ms=BeforeAfter(old, new),
        change=new / growth / old - 1 if old and new else None,
        noise=NOISE_ERRORS * math.hypot(*errors) / old if old and errors else None,
        breakdown_ms={part: BeforeAfter(ms, after.breakdown_ms.get(part)) for part, ms in before.breakdown_ms.items()},
        samples_per_step=BeforeAfter(before.samples_per_step, after.samples_per_step),
        samples_per_s=BeforeAfter(before.samples_per_s, after.samples_per_s),
        tokens_per_s=BeforeAfter(before.tokens_per_s, after.tokens_per_s),
        flops_utilization=BeforeAfter(before.flops_utilization, after.flops_utilization),
    )


def _growth_of_step(before: Loop, after: Loop) -> float:
    """How many times as many samples a step has afterwards. 1 where that is not known."""
    old, new = before.samples_per_step, after.samples_per_step
    return new / old if old and new else 1.0


def _is_among(finding: Finding, others: list[Finding]) -> bool:
    """A warning that has shrunk to a note has gone, unless its line still syncs."""
    alike = [other for other in others if _is_alike(finding, other)]
    return any(_is_known_by_lines(finding) or finding.severity in ("note", other.severity) for other in alike)


def _is_alike(finding: Finding, other: Finding) -> bool:
    if _is_known_by_lines(finding):
        return any(_same_site(site, its) for site in finding.own_sites for its in other.own_sites)
    return (other.kind, other.subject) == (finding.kind, finding.subject)


def _is_known_by_lines(finding: Finding) -> bool:
    return bool(finding.own_sites) and not rule_of(finding).subjects


def _share_fixed(finding: Finding, later: list[Finding], loop: str) -> float:
    """Of a finding that is still there: how much of its cost has gone, where that is more than chance."""
    left = [other for other in later if other.loop == loop and _is_alike(finding, other)]
    if not finding.saved_ms or not left or any(other.saved_ms is None for other in left):
        return 0.0
    share = max(1 - sum(other.saved_ms or 0 for other in left) / finding.saved_ms, 0.0)
    its_sites = [site for other in left for site in other.own_sites]
    lost_a_line = any(not any(_same_site(site, its) for its in its_sites) for site in finding.own_sites)
    return share if lost_a_line or (finding.severity == "warning" and share > _MIN_PARTLY_FIXED_SHARE) else 0.0


def _same_site(one: Site, other: Site) -> bool:
    """Sites are matched by what the line says, not by its number."""
    if file_name(one.file or "") != file_name(other.file or ""):
        return False
    if one.text and other.text:
        return _first_line(one.text) == _first_line(other.text)
    return (one.function, one.op) == (other.function, other.op)


def _first_line(text: str) -> list[str]:
    return text.split("\n")[0].split("#")[0].split()


def _predicted(before: Results, fixed: list[tuple[Finding, float]]) -> tuple[float | None, list[str]]:
    """The saving, and the titles of what it leaves out. `fixed` has the share of each finding that has gone."""
    gains = [(each, saving * share) for each, share in fixed if share and (saving := each.expected_saving) is not None]
    stalls = [gain for gain in gains if not rule_of(gain[0]).is_opportunity]
    counted_in = stalls or sorted(gains, key=lambda gain: gain[1])[-1:]  # taking one opportunity ends others
    if not counted_in:
        return None, []
    findings, savings = zip(*counted_in, strict=True)
    left_out = [each.title for each, share in fixed if share and is_offered(each) and each not in findings]
    ceiling = max(before.saving_if_all_fixed or 0, *savings)  # savings overlap
    return min(sum(savings), ceiling), list(dict.fromkeys(left_out))
