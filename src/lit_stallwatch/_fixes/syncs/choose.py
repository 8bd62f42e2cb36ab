"""Picks the advice for a sync, from its library, its operation and the code around it."""

import re

from lit_stallwatch._evidence.syncs import Sync, SyncFixes, SyncKey
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.loader.pin_memory import PinMemory
from lit_stallwatch._fixes.syncs import operations
from lit_stallwatch._fixes.syncs.fill_element import FillElement
from lit_stallwatch._fixes.syncs.keep_on_device import KeepOnDevice
from lit_stallwatch._fixes.syncs.libraries import for_versions, owner_of, recognise
from lit_stallwatch._fixes.syncs.make_on_device import MakeOnDevice
from lit_stallwatch._fixes.syncs.non_blocking import NonBlocking
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import STAGED_BYTES
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait
from lit_stallwatch._source.usage import FROM_DATA, MOVES, READS, Usage

_COPIES = ("to", "_to_copy", "copy_")
# Calls that plainly read their argument. Any other call that syncs does so somewhere inside itself.
_DIRECT_READS = (*READS, "", "index", "range", "max", "min", "print", "str")


def key_of(location: CallSite) -> SyncKey:
    """Returns a key that is equal for all the syncs that one change to one line would remove."""
    known = None if location.deferred else recognise(location.library)
    if known and known.library and not location.allowed and (owner := owner_of(location.library)):
        return owner.path, owner.line, False, known
    return location.file, location.line, location.allowed, known


def can_remove(sync: Sync) -> bool:
    return advise(sync).fixable and not sync.allowed


def library_of(sync: Sync) -> str | None:
    """The library's name, if the sync is its own doing and not caused by the user's code or settings."""
    return None if sync.allowed else advise(sync).library


SYNC_FIXES = SyncFixes(key_of, can_remove)


def advise(sync: Sync) -> Advice:
    """Returns the advice that fits a sync best.

    Its library counts first, then its operation, then the code around it.
    """
    location = sync.location or CallSite("", 0)
    if location.deferred:
        return operations.BACKWARD_SOMEWHERE
    if known := recognise(location.library):
        return for_versions(known, sync.code.versions)
    if not location.in_step:
        return operations.NOT_THE_USERS
    op, usage = _bare_name(sync.op), sync.code.usage(location)
    if sync.wait in ALLOCATIONS and op != "empty_cache":
        return operations.DEVICE_MEMORY if sync.wait == Wait.DEVICE_MEMORY else operations.PINNED_MEMORY
    if upload := _advice_for_upload(sync, op, usage):
        return upload
    if not op and usage.rules_out_mask:  # outside a window, a GPU run doesn't record which operation synced
        return FillElement.advice if usage.assigned_to else operations.SIZE
    # All solvers check their status in the same operation, so the solver's name has to come from the source.
    solver = operations.by_name(usage.call) if op == "_linalg_check_errors" else None
    by_name = solver or operations.by_name(op or usage.call)
    if by_name is operations.EXPLICIT or (sync.wait == Wait.EXPLICIT and not by_name):
        return operations.AWAITS_COPY if usage.beside_download else operations.EXPLICIT
    if by_name:
        return operations.MASKED_ASSIGN if by_name is operations.MASK and usage.assigned_to else by_name
    if sync.node:
        return operations.BACKWARD
    inside_torch = bool(location.library) and not location.library[-1].startswith("torch/_tensor")
    if location.text and (inside_torch or (usage.call not in _DIRECT_READS and op not in ("", "is_nonzero", *_COPIES))):
        return operations.INSIDE
    return _advice_for_read(op, usage)


def _bare_name(op: str | None) -> str:
    """Returns an operation's name without its namespace, such as `item` for `aten::item`."""
    return re.split(r"::|\.", op or "")[-1]


def _advice_for_upload(sync: Sync, op: str, usage: Usage) -> Advice | None:
    """Returns the advice for a copy to the GPU, or None if the sync isn't one."""
    if sync.wait not in (Wait.UPLOAD, None):
        return None
    sure = sync.wait == Wait.UPLOAD  # with no trace, the tensor or else the code must show the direction
    if op in ("_to_copy", "copy_") and usage.assigned_to and not usage.list_index:
        return FillElement.advice
    if (op == "_to_copy" and usage.call == "index") or ("index" in (op or usage.call) and (sure or usage.list_index)):
        return operations.HOST_INDEX
    if usage.call in FROM_DATA and op != "item":
        return NonBlocking.advice if (sync.pageable_bytes or 0) > STAGED_BYTES else MakeOnDevice.advice
    if usage.call in MOVES:
        operands = sync.location.operands if sync.location and usage.call != "copy_" else ()
        from_host = all(operand.on_host for operand in operands) if operands else sure or not usage.names_host
        return NonBlocking.advice if from_host else None
    if not sure:
        return None
    if sync.tiny:
        return MakeOnDevice.advice
    is_batch = sync.part == Part.TRANSFER and sync.pageable_bytes is not None and not usage.call
    return PinMemory.advice if is_batch else NonBlocking.advice


def _advice_for_read(op: str, usage: Usage) -> Advice:
    """Returns the advice for a value that is read back, by what the code does with that value."""
    if usage.call == "tolist":
        return operations.TO_LIST
    if (op in _COPIES or usage.call in ("cpu", "numpy", *MOVES)) and not usage.read_as_number:
        return operations.DOWNLOAD
    if op == "is_nonzero" and usage.call in ("max", "min") and not usage.in_condition:
        return operations.COMPARISON
    if op == "is_nonzero" or usage.in_condition:
        return operations.NOT_FINITE if usage.checks_finite else operations.BRANCH
    if usage.as_size or usage.call == "index":
        return operations.SIZE
    return operations.PRINT if usage.printed else KeepOnDevice.advice
