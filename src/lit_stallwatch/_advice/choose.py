"""Picks the advice for a sync, from its library, its operation and the code around it."""

import re
from dataclasses import dataclass, field

from lit_stallwatch._advice import operations
from lit_stallwatch._advice.libraries import BATCH_TRANSFER, for_versions, owner_of, recognise
from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._advice.user_code import UserCode
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import STAGED_BYTES
from lit_stallwatch._model.usage import FROM_DATA, MOVES, READS, Usage
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait

SyncKey = tuple[object, ...]
NUMBER_BYTES = 16  # a complex128
_LOOP_TIMES = 8
_COPIES = ("to", "_to_copy", "copy_")
_PLAIN = (*READS, "", "index", "range", "max", "min", "print", "str")


@dataclass(slots=True)
class Sync:
    """All that is known of one site."""

    location: CallSite | None
    op: str | None = None
    wait: Wait | None = None
    part: int | None = None
    node: str | None = None  # the backward node that syncs
    near: str | None = None  # the nearest thing to a line that a trace has
    pageable_bytes: int | None = None  # of a copy from or to memory that isn't pinned
    per_step: float | None = None
    blocked_ms: float | None = None
    longest_ms: float | None = None  # of a step's waits here
    waited_for: str | None = None
    code: UserCode = field(default_factory=UserCode)

    @property
    def tiny(self) -> bool:
        """A copy of one number."""
        return self.pageable_bytes is not None and self.pageable_bytes <= NUMBER_BYTES

    @property
    def in_a_loop(self) -> bool:
        own = not (self.location and self.location.library)
        return own and (self.per_step or 0) >= _LOOP_TIMES and self.wait not in ALLOCATIONS

    @property
    def allowed(self) -> bool:
        return bool(self.location and self.location.allowed)

    @property
    def fixable(self) -> bool:
        return advise(self).fixable and not self.allowed

    @property
    def library(self) -> str | None:
        """The library whose own sync it is."""
        return None if self.allowed else advise(self).library


def key_of(location: CallSite) -> SyncKey:
    """The same for syncs that one change to one line would remove."""
    known = None if location.deferred else recognise(location.library)
    if known and known.library and not location.allowed and (owner := owner_of(location.library)):
        return owner.path, owner.line, False, known
    return location.file, location.line, location.allowed, known


def advise(sync: Sync) -> Advice:
    location = sync.location or CallSite("", 0)
    if location.deferred:
        return operations.BACKWARD_SOMEWHERE
    if known := recognise(location.library):
        return for_versions(known, sync.code.versions)
    if not location.in_step:
        return operations.NOT_THE_USERS
    op, usage = _short(sync.op), sync.code.usage(location)
    if sync.wait in ALLOCATIONS and op != "empty_cache":
        return operations.DEVICE_MEMORY if sync.wait == Wait.DEVICE_MEMORY else operations.PINNED_MEMORY
    if upload := _upload(sync, op, usage):
        return upload
    if not op and usage.rules_out_mask:  # outside a window, a GPU doesn't say which operation synced
        return operations.ASSIGN if usage.assigned_to else operations.SIZE
    # A solver's check of its status doesn't say which solver it is.
    by_name = operations.by_name(usage.call if op == "_linalg_check_errors" else "") or operations.by_name(
        op or usage.call
    )
    if by_name is operations.EXPLICIT or (sync.wait == Wait.EXPLICIT and not by_name):
        return operations.AWAITS_COPY if usage.beside_download else operations.EXPLICIT
    if by_name:
        return operations.MASKED_ASSIGN if by_name is operations.MASK and usage.assigned_to else by_name
    if sync.node:
        return operations.BACKWARD
    inside_torch = bool(location.library) and not location.library[-1].startswith("torch/_tensor")
    if location.text and (inside_torch or (usage.call not in _PLAIN and op not in ("", "is_nonzero", *_COPIES))):
        return operations.INSIDE
    return _read(op, usage)


def _short(op: str | None) -> str:
    return re.split(r"::|\.", op or "")[-1]


def _upload(sync: Sync, op: str, usage: Usage) -> Advice | None:
    if sync.wait not in (Wait.UPLOAD, None):
        return None
    sure = sync.wait == Wait.UPLOAD  # with no trace, the direction comes from the tensor, or else from the code
    if op in ("_to_copy", "copy_") and usage.assigned_to and not usage.list_index:
        return operations.ASSIGN
    if (op == "_to_copy" and usage.call == "index") or ("index" in (op or usage.call) and (sure or usage.list_index)):
        return operations.HOST_INDEX
    if usage.call in FROM_DATA and op != "item":
        return operations.UPLOAD if (sync.pageable_bytes or 0) > STAGED_BYTES else operations.FROM_PYTHON
    if usage.call in MOVES:
        operands = sync.location.operands if sync.location and usage.call != "copy_" else ()
        from_host = all(operand.on_host for operand in operands) if operands else sure or not usage.names_host
        return operations.UPLOAD if from_host else None
    if not sure:
        return None
    if sync.tiny:
        return operations.FROM_PYTHON
    is_batch = sync.part == Part.TRANSFER and sync.pageable_bytes is not None and not usage.call
    return BATCH_TRANSFER if is_batch else operations.UPLOAD


def _read(op: str, usage: Usage) -> Advice:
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
    return operations.PRINT if usage.printed else operations.READ
