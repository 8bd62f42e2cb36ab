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
NUMBER_BYTES = 16  # the size of torch's largest scalar, a complex128
# A choice: a line that syncs this often in one step is more likely in a loop than in a function called a few times.
_MIN_SYNCS_IN_A_LOOP = 8
_COPIES = ("to", "_to_copy", "copy_")
# Calls that plainly read their argument. Any other call that syncs does so somewhere inside itself.
_DIRECT_READS = (*READS, "", "index", "range", "max", "min", "print", "str")


@dataclass(slots=True)
class Sync:
    """Everything that is known about the sync at one call site."""

    location: CallSite | None
    op: str | None = None
    wait: Wait | None = None
    part: int | None = None  # the `Part` of the step in which it happens
    node: str | None = None  # the backward node that syncs
    near: str | None = None  # the backward node, module, range or part around it, for when there is no line
    pageable_bytes: int | None = None  # the size of the copy, if it is from or to memory that isn't pinned
    per_step: float | None = None
    blocked_ms: float | None = None
    longest_ms: float | None = None  # the longest wait at this call site in a step, averaged over the steps
    waited_for: str | None = None
    code: UserCode = field(default_factory=UserCode)

    @property
    def tiny(self) -> bool:
        """Whether this is a copy of no more than one number."""
        return self.pageable_bytes is not None and self.pageable_bytes <= NUMBER_BYTES

    @property
    def in_a_loop(self) -> bool:
        """Whether a line of the user's syncs so often in a step that it is probably inside a loop."""
        is_users_line = not (self.location and self.location.library)
        return is_users_line and (self.per_step or 0) >= _MIN_SYNCS_IN_A_LOOP and self.wait not in ALLOCATIONS

    @property
    def allowed(self) -> bool:
        return bool(self.location and self.location.allowed)

    @property
    def fixable(self) -> bool:
        return advise(self).fixable and not self.allowed

    @property
    def library(self) -> str | None:
        """The library's name, if the sync is its own doing and not caused by the user's code or settings."""
        return None if self.allowed else advise(self).library


def key_of(location: CallSite) -> SyncKey:
    """Returns a key that is equal for all the syncs that one change to one line would remove."""
    known = None if location.deferred else recognise(location.library)
    if known and known.library and not location.allowed and (owner := owner_of(location.library)):
        return owner.path, owner.line, False, known
    return location.file, location.line, location.allowed, known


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
        return operations.ASSIGN if usage.assigned_to else operations.SIZE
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
    return operations.PRINT if usage.printed else operations.READ
