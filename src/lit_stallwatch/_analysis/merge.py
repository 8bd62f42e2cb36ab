"""One report from those of several ranks."""

from statistics import fmean

from msgspec.structs import replace

from lit_stallwatch._analysis.verdict import MOST_SAVED, judged, priced, promises, ranked
from lit_stallwatch._findings import RULES, rule_of
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._findings.straggler import find_straggler
from lit_stallwatch._model.report import TRACE_LOOP, Finding, Loop, RankFigures, RankResults, Results
from lit_stallwatch._model.steps import PART_KEYS
from lit_stallwatch._words import listed

_MAX_OWN_FINDINGS = _MAX_CAVEATS = 20  # a choice: the report of a thousand ranks must stay short enough to read
_MAX_RANKS = 1 << 20  # above any real job. A damaged trace may claim any number


def merge(ranks: list[RankResults], min_saving: float, *, traced: bool = False) -> Results:
    ranks = sorted(ranks, key=lambda each: each.rank)
    first = ranks[0].results
    world_size = max(first.run.world_size or 1, len(ranks))
    caveats = list(dict.fromkeys(caveat for each in ranks for caveat in each.results.caveats))[:_MAX_CAVEATS]
    missing = sorted(set(range(min(world_size, _MAX_RANKS))) - {each.rank for each in ranks})
    if missing and (len(ranks) > 1 or not traced):
        caveats.append(
            f"Nothing is known of {len(missing)} of the {world_size} ranks ({listed(list(map(str, missing)))})."
        )
    if len(ranks) == 1:
        findings = [replace(finding, rank=ranks[0].rank) for finding in first.findings]
        return replace(first, findings=findings, caveats=caveats)

    loops, findings, added = {}, [], 0.0
    for name in dict.fromkeys(name for each in ranks for name in each.results.loops):
        having = [each for each in ranks if name in each.results.loops]
        loop = _merge_loop(name, having)
        share_per_ms = (loop.run_share or 1) / (loop.step_ms or 1)
        one_offs = {each.rank: each.one_off_ms.get(name, {}) for each in having}
        compared = (loop.ranks or []) if name in ("train", TRACE_LOOP) else []
        stragglers = find_straggler(compared, one_offs, ranks[0].framework, traced=traced)
        stragglers = [priced(finding, name, share_per_ms, min_saving) for finding in stragglers]
        mine = _merge_findings(name, having, stragglers[0] if stragglers else None)
        if stragglers and not traced and not _recurs(stragglers[0], having):
            mine, stragglers = mine[1:], []
        if stragglers:
            # What the ranks have each found includes their waiting, so only what they share is added to it.
            shared = sum(f.saving or 0 for f in mine if f.rank is None and promises(f))
            saving = min((stragglers[0].saving or 0) + shared, MOST_SAVED)
            loop, added = replace(loop, fixed_step_ms=(loop.step_ms or 0) * (1 - saving)), max(added, saving)
        loops[name] = judged(loop, mine, on_gpu=first.run.device != "cpu")
        findings += mine
    return Results(
        run=replace(first.run, world_size=world_size),
        loops=loops,
        windows=[window for each in ranks for window in each.results.windows],
        findings=ranked(findings),
        saving_if_all_fixed=added or first.saving_if_all_fixed,
        run_time_ms=first.run_time_ms,
        caveats=caveats,
    )


def _recurs(straggler: Finding, ranks: list[RankResults]) -> bool:
    """Where the rank's own rules look at its slow part, they decide. A checkpoint is rank 0's by design."""
    own = next(each.results.findings for each in ranks if each.rank == straggler.rank)
    if any(_explains(rule, straggler) for rule in RULES):
        return any(_explains(rule_of(finding), straggler) and finding.saved_ms for finding in own)
    return straggler.subject != "checkpoint"


def _explains(rule: Rule, straggler: Finding) -> bool:
    return rule.part is not None and rule.part.key == straggler.subject


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _merge_loop(name: str, ranks: list[RankResults]) -> Loop:
    loops = [each.results.loops[name] for each in ranks]
    figures = [
        RankFigures(
            rank=each.rank,
            steps=loop.steps,
            step_ms=loop.step_ms,
            verdict=loop.verdict,
            hidden_data_wait_ms=loop.hidden_data_wait_ms,
            breakdown_ms=loop.breakdown_ms,
            exposed_communication_ms=loop.exposed_communication_ms,
        )
        for each, loop in zip(ranks, loops, strict=True)
    ]
    return replace(
        loops[0],
        step_ms=_mean([loop.step_ms for loop in loops]),
        hidden_data_wait_ms=_mean([loop.hidden_data_wait_ms for loop in loops]),
        breakdown_ms={key: _part_mean([loop.breakdown_ms.get(key) for loop in loops]) for key in PART_KEYS},
        device_busy=_mean([loop.device_busy for loop in loops]),
        exposed_communication_ms=_mean([loop.exposed_communication_ms for loop in loops]),
        calls=[replace(call, meaning=f"On rank {ranks[0].rank}: {call.meaning}") for call in loops[0].calls],
        ranks=figures,
    )


def _part_mean(values: list[float | None]) -> float | None:
    return None if _mean(values) is None else fmean(value or 0 for value in values)


def _merge_findings(name: str, ranks: list[RankResults], straggler: Finding | None) -> list[Finding]:
    """The straggler comes first, then what all ranks have, then what only some have."""
    everyone = {each.rank for each in ranks}
    traced = {each.rank for each in ranks if any(window.loop in (name, None) for window in each.results.windows)}
    shared, own = [], []
    for found in _alike(name, ranks, traced):
        sample = next(iter(found.values()))
        if rule_of(sample).names_rank:
            own += [replace(finding, rank=rank) for rank, finding in found.items()]
            continue
        lines = [] if rule_of(sample).subjects else sample.own_sites
        # A rank with no window counts the same syncs, but can't price them.
        needs_trace = bool(lines) or rule_of(sample).needs_trace
        seeing = traced if needs_trace and traced & found.keys() else everyone
        if seeing <= found.keys() and (not lines or lines[0].file is None or everyone <= found.keys()):
            # What every rank has is what the best of them has; the rest of it is a straggler's.
            by_saving = sorted((found[rank] for rank in seeing), key=lambda finding: finding.saving or 0)
            # Only a rank with a window has lines to show, and advice that follows from them.
            sampled = [finding for finding in by_saving if finding.sites and not lines]
            shared.append(
                replace(sampled[0] if sampled else by_saving[len(by_saving) // 2 if needs_trace else 0], rank=None)
            )
            continue
        rank = max(found, key=lambda each: found[each].saving or 0)
        if straggler and straggler.rank in found and _explains(rule_of(sample), straggler):
            its_own = found[straggler.rank]
            straggler = replace(
                straggler,
                message=f"{straggler.message} {its_own.message}",
                sites=its_own.sites,
                fix=its_own.fix,
                changes=its_own.changes,
                why=straggler.message,
                advised=its_own.advised,
            )
        elif not straggler or straggler.rank in found or lines:
            own.append(replace(found[rank], rank=rank))
    return [*filter(None, [straggler]), *shared, *ranked(own)[:_MAX_OWN_FINDINGS]]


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
