"""A step that has not ended. It is read from the journal alone, as a job may hang before it has timed any step."""

from collections import Counter
from itertools import takewhile

from msgspec.structs import replace

from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes.sampled_sites import place_of, site_at
from lit_stallwatch._model.journal import RankJournal
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.samples import Hang, Line
from lit_stallwatch._model.steps import GAP, LOOP, NUMBER, Part
from lit_stallwatch._words import counted, duration

_COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._dynamo.output_graph",
    "torch._inductor",
    "triton.compiler",
    "torch.utils.cpp_extension",
)
_SAVERS = ("torch.serialization", "torch.distributed.checkpoint", "safetensors")
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")
_PLUMBING = ("lit_stallwatch", "threading", "queue", "selectors", "multiprocessing", "contextlib", "functools")
_MAX_WORKER_LINES = 3
_LOOK = "Look at what this line is waiting for. StallWatch only reports it, and leaves the job running."


def find(journal: RankJournal) -> list[Finding]:
    latest = {hang.number: hang for hang in journal.entries(Hang)}
    rank = journal.header.rank if journal.header.world_size > 1 else None
    return [describe(_as_timed(hang, journal), rank) for hang in latest.values()]


def _as_timed(hang: Hang, journal: RankJournal) -> Hang:
    """A stuck step is noticed only at a poll. Once it has ended, the timer has its whole length."""
    names, table = [loop.name for loop in journal.loops], journal.table
    if not hang.ended or hang.step is None or hang.loop not in names:
        return hang
    is_its_step = (table.values[:, LOOP] == names.index(hang.loop)) & (table.values[:, NUMBER] == hang.step + 1)
    timed_ms = table.device_ms[is_its_step & ~table.flagged(GAP)].sum(axis=1)
    return replace(hang, waited_ms=float(timed_ms.max(initial=hang.waited_ms)))


def describe(hang: Hang, rank: int | None) -> Finding:
    """`rank` is None for a job that has only one."""
    what = f"Step {hang.step} of the {hang.loop} loop"
    if hang.step is None:
        what = f"The {hang.loop} loop, between two steps,"
    what += "" if rank is None else f" on rank {rank}"
    waited, reason, line = duration(hang.waited_ms), _known_reason(hang), _line_to_show(hang.stack)
    if hang.ended:
        title = f"{what} took {waited}" + (f", {reason}" if reason else "")
    else:
        title = f"{what} has been {reason or 'stuck'} for {waited}"
    message = "" if hang.usual_ms is None else f"A step usually takes {duration(hang.usual_ms)}. "
    message += f"The loop {'was' if hang.ended else 'is'} at {place_of(line) if line else 'an unknown line'}"
    message += f", {waits}." if (waits := _waits_for(hang)) else "."
    worker_lines = Counter(filter(None, (_line_to_show(stack or []) for stack in hang.workers)))
    workers = worker_lines.most_common(_MAX_WORKER_LINES)
    message += "".join(f" At {place_of(at)}: {counted(count, 'worker')}." for at, count in workers)
    if silent := hang.workers.count(None):
        message += f" No answer came from {counted(silent, 'worker')}, as from one that has died or is stuck in C code."
    inner = _in_library(hang.stack[: hang.stack.index(line)]) if line else None
    sites = [site_at(line, _LOOK, op="the loop", library_frame=inner and inner.library_frame)] if line else []
    sites += [site_at(at, _LOOK, op=counted(count, "worker")) for at, count in workers]
    return Finding(
        kind="hang",
        severity="note" if reason or hang.ended else "warning",
        loop=hang.loop,
        title=title,
        sites=sites,
        message=message,
        fix="Nothing, if that is as long as you expect it to take." if reason else _LOOK,
    )


def _known_reason(hang: Hang) -> str | None:
    if any(line.package in _DEBUGGERS for line in takewhile(lambda line: not line.is_users, hang.stack)):
        return "in a debugger"
    if any(line.module.startswith(_COMPILERS) for line in hang.stack):
        return "compiling"
    saving = hang.part == Part.CHECKPOINT or any(
        line.module.startswith(_SAVERS) and "save" in line.function for line in hang.stack
    )
    return "writing a checkpoint" if saving and not _in_collective(hang) else None


def _waits_for(hang: Hang) -> str | None:
    if _in_collective(hang):
        return "in a collective, which waits until every rank has joined it"
    return "waiting for the loader's workers" if any(line.function == "_try_get_data" for line in hang.stack) else None


def _in_collective(hang: Hang) -> bool:
    return any(line.module == "torch.distributed.distributed_c10d" for line in hang.stack)


def _line_to_show(stack: list[Line]) -> Line | None:
    """The user's innermost, or else that of a library."""
    return next((line for line in stack if line.is_users), None) or _in_library(stack)


def _in_library(stack: list[Line]) -> Line | None:
    return next((line for line in stack if line.package not in _PLUMBING), None)


RULE = Rule(("hang",), find_in_journal=find, has_fix=False, has_saving=False, names_rank=True, logged_at_once=True)
