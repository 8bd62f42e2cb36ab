"""Passes messages between ranks through torch.distributed's store, with no collective and no unlimited wait."""

import socket
import time
import uuid
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
import torch

from lit_stallwatch._record.cores import allowed_cores
from lit_stallwatch._torch import torch_internals

_POLL_S = 0.02
_FOLDER_WAIT_S = 10.0  # for rank 0 to name the run's folder
_CLOCK_SLACK_S = 2.0  # the system gives a process's start time only to about a second, and this is twice that
_runs = count()  # all ranks start their runs in the same order, so a number means the same run on each


class _Offer(msgspec.Struct):
    """Rank 0's message that names the run's folder. The store may outlive a restart, and still hold an older offer."""

    token: str
    time: float
    folder: bytes


class Ranks:
    def __init__(self) -> None:
        self.rank, self.world_size = _rank_and_world_size()
        self._prefix = f"stallwatch/{next(_runs)}/" if self.world_size > 1 else ""

    @property
    def connected(self) -> bool:
        return self.world_size > 1 and _rank_and_world_size() == (self.rank, self.world_size)

    @property
    def _store(self) -> Any:
        """The group's store. It is never cached: it would outlive its group, and break the next group on that port."""
        if not self.connected:
            raise RuntimeError("the process group has gone")
        return torch_internals.default_store()

    def agree(self, choose: Callable[[], str]) -> str:
        """Returns the folder that rank 0 gets from `choose`. A rank that isn't told in time chooses its own."""
        if not self.connected:
            return choose()
        received = self._await_offer() if self.rank else None
        offer = received or _Offer(uuid.uuid4().hex, time.time(), choose().encode(errors="surrogateescape"))
        if not self.rank:
            self._store.set(self._prefix + "offer", msgspec.msgpack.encode(offer))
        self._prefix += f"{offer.token}/"
        for key in (f"took/{self.rank}", "joined", *self._neighbour_keys()):
            self._add(key, 1)
        return offer.folder.decode(errors="surrogateescape")

    def neighbours(self) -> tuple[int, int] | None:
        """Returns how many ranks have joined on this machine, and how many of those use the same cores."""
        if not self.connected:
            return None
        on_machine, on_cores = (self._add(key, 0) for key in self._neighbour_keys())
        return (on_machine, on_cores) if on_machine else None

    def send(self, occasion: str, message: bytes) -> None:
        self._store.set(f"{self._prefix}rank/{self.rank}", message)
        self._add(f"sent/{occasion}", 1)

    def collect(self, occasion: str, wait_s: float, give_up: Callable[[], bool]) -> list[bytes]:
        """Returns the latest message of each other rank, after waiting up to `wait_s` for those about this occasion."""
        _wait_until(lambda: give_up() or self._add(f"sent/{occasion}", 0) >= self._count_joined() - 1, wait_s)
        keys = [f"{self._prefix}rank/{rank}" for rank in range(1, self.world_size)]
        if not self._store.check(keys):
            keys = [key for key in keys if self._store.check([key])]
        return [bytes(self._store.get(key)) for key in keys]

    def _await_offer(self) -> _Offer | None:
        import psutil

        key, started = self._prefix + "offer", psutil.Process().create_time()

        def unused_offer() -> _Offer | None:
            offer = msgspec.msgpack.decode(self._store.get(key), type=_Offer) if self._store.check([key]) else None
            return offer if offer and not self._add(f"{offer.token}/took/{self.rank}", 0) else None

        # An offer made before this process began is probably stale. If no newer one comes, it is used all the same, as
        # the machines' clocks may differ.
        _wait_until(lambda: bool((offer := unused_offer()) and offer.time > started - _CLOCK_SLACK_S), _FOLDER_WAIT_S)
        return unused_offer()

    def _count_joined(self) -> int:
        """Returns how many ranks have joined.

        A new process group's store has lost the count, so then it is all ranks.
        """
        return self._add("joined", 0) or self.world_size

    def _neighbour_keys(self) -> tuple[str, str]:
        machine = f"machine/{socket.gethostname()}"
        return machine, f"{machine}/{sum(1 << core for core in allowed_cores()):x}"

    def _add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))


def _rank_and_world_size() -> tuple[int, int]:
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if in_group else (0, 1)


def _wait_until(condition: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
