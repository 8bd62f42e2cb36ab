"""Messages between ranks through torch.distributed's store: no collective, and no wait without a limit."""

import socket
import time
import uuid
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
import torch

from lit_stallwatch._record import torch_internals
from lit_stallwatch._record.cores import allowed_cores

_POLL_S = 0.02
_FOLDER_WAIT_S = 10.0
_CLOCK_SLACK_S = 2.0  # a process's start is known only to about a second
_runs = count()  # ranks start their runs in the same order, so this names the same run on each


class _Offer(msgspec.Struct):
    """What rank 0 tells the others. The store may outlive a restart, and still hold the offer from before it."""

    token: str
    time: float
    folder: bytes


class Ranks:
    def __init__(self) -> None:
        several = _in_group() and torch.distributed.get_world_size() > 1
        self.rank, self.world_size = _place() if several else (0, 1)
        self._prefix = f"stallwatch/{next(_runs)}/" if several else ""

    @property
    def connected(self) -> bool:
        return self.world_size > 1 and _in_group() and _place() == (self.rank, self.world_size)

    @property
    def _store(self) -> Any:
        """Never kept: a store that is held on to outlives its process group, and breaks the next one on that port."""
        if not self.connected:
            raise RuntimeError("the process group has gone")
        return torch_internals.default_store()

    def agree(self, choose: Callable[[], str]) -> str:
        """Rank 0's choice of a folder. A rank that doesn't hear of it in time makes its own."""
        if not self.connected:
            return choose()
        offer = self._await_offer() if self.rank else None
        if not offer:
            offer = _Offer(uuid.uuid4().hex, time.time(), choose().encode(errors="surrogateescape"))
        if not self.rank:
            self._store.set(self._prefix + "offer", msgspec.msgpack.encode(offer))
        self._prefix += f"{offer.token}/"
        for key in (f"took/{self.rank}", "joined", *self._neighbour_keys()):
            self._add(key, 1)
        return offer.folder.decode(errors="surrogateescape")

    def neighbours(self) -> tuple[int, int] | None:
        """Of the ranks that have joined so far: those on this machine, and those on the very same cores."""
        if not self.connected:
            return None
        on_machine, on_cores = (self._add(key, 0) for key in self._neighbour_keys())
        return (on_machine, on_cores) if on_machine else None

    def send(self, occasion: str, message: bytes) -> None:
        self._store.set(f"{self._prefix}rank/{self.rank}", message)
        self._add(f"sent/{occasion}", 1)

    def collect(self, occasion: str, wait_s: float, give_up: Callable[[], bool]) -> list[bytes]:
        """The latest message of each other rank, after waiting a while for those of this occasion."""
        _until(lambda: give_up() or self._add(f"sent/{occasion}", 0) >= self._count_joined() - 1, wait_s)
        keys = [f"{self._prefix}rank/{rank}" for rank in range(1, self.world_size)]
        if not self._store.check(keys):
            keys = [key for key in keys if self._store.check([key])]
        return [bytes(self._store.get(key)) for key in keys]

    def _await_offer(self) -> _Offer | None:
        import psutil

        key, started = self._prefix + "offer", psutil.Process().create_time()

        def untaken() -> _Offer | None:
            offer = msgspec.msgpack.decode(self._store.get(key), type=_Offer) if self._store.check([key]) else None
            return offer if offer and not self._add(f"{offer.token}/took/{self.rank}", 0) else None

        # One from before this process began is stale, unless no other comes: then the machines' clocks differ.
        _until(lambda: bool((offer := untaken()) and offer.time > started - _CLOCK_SLACK_S), _FOLDER_WAIT_S)
        return untaken()

    def _count_joined(self) -> int:
        """A new process group has a new store, which has forgotten them."""
        return self._add("joined", 0) or self.world_size

    def _neighbour_keys(self) -> tuple[str, str]:
        machine = f"machine/{socket.gethostname()}"
        return machine, f"{machine}/{sum(1 << core for core in allowed_cores()):x}"

    def _add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _place() -> tuple[int, int]:
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def _until(condition: Callable[[], bool], limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return met
