"""One report from those of several ranks."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from lit_stallwatch._analysis.verdict import (
    MOST_SAVED,
    counts_in_all,
    is_additive,
    judged,
    of_shown_step,
    ranked,
    storable,
    with_saving,
)
from lit_stallwatch._evidence.job import JobEvidence, figures_across
from lit_stallwatch._evidence.throughput import with_rates
from lit_stallwatch._findings import RULES, rule_of
from lit_stallwatch._findings.rule import Rule, SlowRank
from lit_stallwatch._model.report import Finding, Loop, RankResults, Results
from lit_stallwatch._words import duration, listed

_MAX_OWN_FINDINGS = _MAX_CAVEATS = 20  # the report of a thousand ranks must stay short enough to read
_ALIKE = 0.05  # of a step, by which the ranks' steps may differ and still read as one figure
_MAX_RANKS = 1 << 20  # above any real job. A damaged trace may claim any number


def merge(ranks: list[RankResults], min_saving: float, *, from_traces: bool = False) -> Results:
    ranks = sorted(ranks, key=lambda each: each.rank)
    first = ranks[0].results
    world_size = max(first.run.world_size or 1, len(ranks))
    caveats = list(islice(_caveats(ranks), _MAX_CAVEATS))
    missing = sorted(set(range(min(world_size, _MAX_RANKS))) - {each.rank for each in ranks})
    if missing and (len(ranks) > 1 or not from_traces):
        caveats.append(
            f"Nothing is known of {len(missing)} of the {world_size} ranks ({listed(list(map(str, missing)))})."
        )
    if len(ranks) == 1:
        findings = [replace(finding, rank=ranks[0].rank) for finding in first.findings]
        unknown = {name: with_rates(loop, None, None) for name, loop in first.loops.items() if missing}
        return replace(first, loops=first.loops | unknown, findings=findings, caveats=caveats)

    loops, findings, saving, added = {}, [], first.saving_if_all_fixed, 0.0
    for name in dict.fromkeys(name for each in ranks for name in each.results.loops):
        having = [each for each in ranks if name in each.results.loops]
        loop = figures_across(name, having, len(having) + len(missing))
        across = list(_across_ranks(name, loop, having, min_saving, from_traces))
        slow = next((each for each in across if isinstance(each, SlowRank)), None)
        blamed, merged = _merge_findings(name, having, loop, slow.finding if slow else None)
        if slow and blamed and not slow.is_by_design and (from_traces or _its_rank_agrees(blamed, having)):
            # What each rank has found includes its waiting, so only what they all share is added.
            shared = sum(each.saving or 0 for each in merged if each.rank is None and is_additive(each))
            saving, merged = min((blamed.saving or 0) + shared, MOST_SAVED), [blamed, *merged]
            loop = replace(loop, fixed_step_ms=(loop.step_ms or 0) * (1 - saving))
        # The joint saving so far may be rank 0's, and a finding another rank's.
        if largest := max(filter(counts_in_all, merged), key=lambda each: each.saving or 0, default=None):
            if loop.step_ms and largest.saved_ms and not rule_of(largest).is_between_steps:
                fixed_ms = min(loop.fixed_step_ms or loop.step_ms, loop.step_ms - largest.saved_ms)
                loop = replace(loop, fixed_step_ms=fixed_ms)
            saving = max(saving or 0, largest.saving) if largest.saving and name in first.first_stage else saving
        of_the_job = [each for each in across if isinstance(each, Finding)]
        if loop.step_ms and (saved_ms := sum(each.saved_ms or 0 for each in of_the_job if is_additive(each))):
            between_ms = sum(each.saved_ms or 0 for each in of_the_job if rule_of(each).is_between_steps)
            fixed_ms = (loop.fixed_step_ms or loop.step_ms) - saved_ms + between_ms
            loop = replace(loop, fixed_step_ms=max(fixed_ms, loop.step_ms * (1 - MOST_SAVED)))
            if name in first.first_stage:
                added += (saved_ms - between_ms) * _run_share_per_ms(loop)
                # Fewer steps save a share of what the other fixes leave.
                added += between_ms * _run_share_per_ms(loop) * (1 - (saving or 0) - added)
        loops[name] = judged(loop, merged + of_the_job, on_gpu=first.run.device != "cpu")
        findings += merged + of_the_job
    return Results(
        run=replace(first.run, world_size=world_size),
        loops=loops,
        windows=[window for each in ranks for window in each.results.windows],
        findings=ranked(findings),
        saving_if_all_fixed=min((saving or 0) + added, MOST_SAVED) if added else saving,
        run_time_ms=first.run_time_ms,
        caveats=caveats,
    )


def _caveats(ranks: list[RankResults]) -> Iterator[str]:
    """Each once, with its ranks unless it is of all."""
    for caveat in dict.fromkeys(caveat for each in ranks for caveat in each.results.caveats):
        having = [str(each.rank) for each in ranks if caveat in each.results.caveats]
        which = f"Rank{'s' if len(having) > 1 else ''} {listed(having)}"
        yield caveat if len(having) == len(ranks) else f"{which}: {caveat}"


def _across_ranks(
    name: str, loop: Loop, ranks: list[RankResults], min_saving: float, from_traces: bool
) -> Iterator[Finding | SlowRank]:
    """Runs the rules across ranks, and gives each finding its saving."""

    def rated(finding: Finding) -> Finding:
        return with_saving(storable(finding), name, _run_share_per_ms(loop), min_saving)

    for rule in RULES:
        if rule.find_across_ranks and len(ranks) > 1:
            sent = {each.rank: each.collected.get(rule.name, {}).get(name) for each in ranks}
            collected = {rank: data for rank, data in sent.items() if data is not None}
            job = JobEvidence(name, loop.ranks or [], collected, ranks[0].framework, from_traces)
            for found in rule.find_across_ranks(job):
                yield found._replace(finding=rated(found.finding)) if isinstance(found, SlowRank) else rated(found)


def _run_share_per_ms(loop: Loop) -> float:
    return (loop.run_share or 1) / (loop.step_ms or 1)


def _its_rank_agrees(blamed: Finding, ranks: list[RankResults]) -> bool:
    """Where a rule looks at the slow part on each rank, that rule must have found a cost in it."""
    own = next(each.results.findings for each in ranks if each.rank == blamed.rank)
    is_looked_at = any(_explains(rule, blamed) for rule in RULES)
    return not is_looked_at or any(_explains(rule_of(finding), blamed) and finding.saved_ms for finding in own)


def _explains(rule: Rule, blamed: Finding) -> bool:
    return rule.part is not None and rule.part.key == blamed.subject


def _merge_findings(
    name: str, ranks: list[RankResults], loop: Loop, blamed: Finding | None
) -> tuple[Finding | None, list[Finding]]:
    """The slow rank's finding, with that rank's lines and fix; and what all ranks have, then what only some have."""
    everyone = {each.rank for each in ranks}
    traced = {each.rank for each in ranks if any(window.loop in (name, None) for window in each.results.windows)}
    shared, own = [], []
    for found in _alike(name, ranks, traced):
        sample = next(iter(found.values()))
        if rule_of(sample).names_rank:
            own += [replace(finding, rank=rank) for rank, finding in found.items()]
            continue
        lines = [] if rule_of(sample).subjects else sample.own_sites
        # A rank with no window counts the same syncs, but can't estimate their cost.
        needs_trace = bool(lines) or rule_of(sample).needs_trace
        seeing = traced if needs_trace and traced & found.keys() else everyone
        if seeing <= found.keys() and (not lines or lines[0].file is None or everyone <= found.keys()):
            # What every rank has is what the best of them has; the rest of it is one slow rank's.
            by_saving = sorted(seeing, key=lambda rank: found[rank].saving or 0)
            # Only a rank with a window has lines to show, and advice that follows from them.
            sampled = [rank for rank in by_saving if found[rank].sites and not lines]
            rank = sampled[0] if sampled else by_saving[len(by_saving) // 2 if needs_trace else 0]
            shared.append(replace(_in_the_jobs_step(found[rank], rank, loop), rank=None))
            continue
        rank = max(found, key=lambda each: found[each].saving or 0)
        if blamed and blamed.rank in found and _explains(rule_of(sample), blamed):
            its_own = found[blamed.rank]
            blamed = replace(
                blamed,
                message=f"{blamed.message} {its_own.message}",
                sites=its_own.sites,
                fix=its_own.fix,
                changes=its_own.changes,
                why=blamed.message,
                advised=its_own.advised,
            )
        elif not blamed or blamed.rank in found or lines:
            own.append(replace(_in_the_jobs_step(_held_by_others(found, rank, loop), rank, loop), rank=rank))
    return blamed, [*shared, *ranked(own)[:_MAX_OWN_FINDINGS]]


def _held_by_others(found: dict[int, Finding], rank: int, loop: Loop) -> Finding:
    """Ranks keep in step, so speeding up some of them gains no more than the others wait for them."""
    waits = [each.exposed_communication_ms for each in loop.ranks or () if each.rank not in found]
    finding = found[rank]
    if finding.basis != "bound" or not (finding.saving and waits) or None in waits:
        return finding
    return replace(finding, saving=min(finding.saving, min(ms or 0 for ms in waits) * _run_share_per_ms(loop)))


def _in_the_jobs_step(finding: Finding, rank: int, loop: Loop) -> Finding:
    """The report's step is a mean over the ranks, and the finding's words are of one."""
    own_ms = next(each.step_ms or 0 for each in loop.ranks or () if each.rank == rank)
    if abs(own_ms - (loop.step_ms or 0)) > _ALIKE * own_ms:
        finding = replace(
            finding, message=f"{finding.message} That is on rank {rank}, in a step of {duration(own_ms)}."
        )
    return of_shown_step(finding, loop)


def _alike(name: str, ranks: list[RankResults], traced: set[int]) -> list[dict[int, Finding]]:
    """Each finding, by the ranks that have it. Ranks may group syncs differently, so one common site is enough."""
    groups: list[dict[int, Finding]] = []
    by_key: dict[object, dict[int, Finding]] = {}
    for each in sorted(ranks, key=lambda each: each.rank not in traced):
        for finding in (finding for finding in each.results.findings if finding.loop == name):
            lines = [] if rule_of(finding).subjects else finding.own_sites  # several settings may be made at one line
            keys: list[object] = [*(site.place for site in lines)] or [finding.identity]
            group = next((by_key[key] for key in keys if key in by_key), None)
            if group is None or (each.rank in group and len(group) == 1):
                groups.append(group := {})
            group.setdefault(each.rank, finding)
            by_key.update({key: group for key in keys if key not in by_key})
    return groups
