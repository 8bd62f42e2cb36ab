"""One call site that makes the host wait for the GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait

SyncKey = tuple[object, ...]  # equal for all the syncs that one change to one line would remove
KeyOf = Callable[[CallSite], SyncKey]
NUMBER_BYTES = 16  # the size of torch's largest scalar, a complex128
_MIN_SYNCS_IN_A_LOOP = 8  # in one step. A line with fewer is more likely in a function that is called a few times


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


class SyncFixes(NamedTuple):
    """Syncs are priced in groups that a fix would remove, so whoever asks for evidence says what can be fixed."""

    key_of: KeyOf
    can_remove: Callable[[Sync], bool]
