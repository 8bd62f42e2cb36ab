"""Where one setting gives the loaders of several loops their workers, they are all advised one number."""

from msgspec.structs import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._findings.rule import Replayed
from lit_stallwatch._fixes.loader.num_workers import NumWorkers
from lit_stallwatch._fixes.loader.pin_memory import PinMemory
from lit_stallwatch._fixes.settings.setup import setup_of
from lit_stallwatch._model.report import Finding
from lit_stallwatch._replay.changes import BatchesEvery
from lit_stallwatch._source.tree import argument, is_literal

_WORKERS = NumWorkers()


def workers_for_all(loops: list[Evidence], findings: list[Finding]) -> int | None:
    """The number that saves most, where the loops' own findings differ about one setting."""
    advising = [each for each in findings if _WORKERS.name in each.advised]
    now = {each.times.entry.workers for each in loops if each.times.entry.name in {one.loop for one in advising}}
    if len({each.advised[_WORKERS.name] for each in advising}) < 2 or len(now) > 1 or not _has_one_setting(loops[0]):
        return None
    return max(advising, key=lambda each: each.saving or 0).advised[_WORKERS.name]


def with_shared_workers(evidence: Evidence, found: Replayed) -> Replayed:
    finding, fetches, entry, count = found.finding, evidence.fetches, evidence.times.entry, evidence.shared_workers
    if not (count and entry.loader) or finding.advised.get(_WORKERS.name, count) == count:
        return found
    fix = f"Set {_WORKERS.name_in(entry.framework)}={count} (it is {entry.workers}), a setting that the loaders share."
    fix, _, advised = _WORKERS.raised_to(count, entry.loader, fix).followed_by(PinMemory().for_data_wait(entry))
    batches_ms = (entry.workers * fetches.step_ms or fetches.host_ms) / count
    finding = replace(
        finding,
        saved_ms=min(finding.saved_ms or 0, max(fetches.step_ms - batches_ms, 0)),
        fix=" ".join([fix, *(site.fix for site in finding.sites[:1])]),
        advised=advised,
        timeline=None,
    )
    return found._replace(finding=finding, changes=found.changes | {BatchesEvery(batches_ms)})


def _has_one_setting(evidence: Evidence) -> bool:
    """Every DataLoader is given the same variable or key. The Hugging Face Trainer has only one."""
    setup, given = setup_of(evidence), set()
    calls = setup.sources.calls_to("DataLoader")
    for call in calls:
        value = argument(call.node, _WORKERS.name) or next((each.value for each in call.node.args if each.star), None)
        given.add(call.tree.code(value) if value and not is_literal(value) else None)
    return setup.framework == "transformers" or len(calls) == 1 or (len(given) == 1 and None not in given)
