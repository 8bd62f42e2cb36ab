"""Messages between ranks through torch.distributed's store: no collective, and no wait without a limit."""

import os
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from lit_stallwatch._capture import internals

_POLL_S = 0.02
_FOLDER_WAIT_S = 10.0
_runs = count()  # ranks start their runs in the same order, so this names the same run on each


class Ranks:
    def __init__(self, rank: int = 0, world_size: int = 1, store: Any = None, prefix: str = "") -> None:
        self.rank, self.world_size = rank, world_size
        self._store, self._prefix = store, prefix

    @classmethod
    def join(cls) -> "Ranks":
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_world_size() == 1:
            return cls()
        prefix = f"stallwatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_runs)}/"
        ranks = cls(distributed.get_rank(), distributed.get_world_size(), internals.default_store(), prefix)
        ranks._add("joined", 1)
        return ranks

    def reconnect(self) -> None:
        if self.world_size > 1 and torch.distributed.is_initialized():
            self._store = internals.default_store()

    def disconnect(self) -> None:
        """A store that is held on to outlives its process group, and breaks the next one on that port."""
        self._store = None

    @property
    def connected(self) -> bool:
        return self._store is not None

    def agree(self, choose: Callable[[], str]) -> str:
        """Rank 0's choice. A rank that doesn't hear of it in time makes its own."""
        key = self._prefix + "folder"
        if self.rank and _until(lambda: self._store.check([key]), _FOLDER_WAIT_S):
            return bytes(self._store.get(key)).decode(errors="surrogateescape")
        choice = choose()
        if self._store is not None and not self.rank:
            self._store.set(key, choice.encode(errors="surrogateescape"))
        return choice

    def send(self, occasion: str, message: bytes) -> None:
        self._store.set(f"{self._prefix}rank/{self.rank}", message)
        self._add(f"sent/{occasion}", 1)

    def collect(self, occasion: str, wait_s: float, give_up: Callable[[], bool]) -> list[bytes]:
        """The latest message of each other rank, after waiting a while for those of this occasion."""
        _until(lambda: give_up() or self._add(f"sent/{occasion}", 0) >= self._add("joined", 0) - 1, wait_s)
        keys = [f"{self._prefix}rank/{rank}" for rank in range(1, self.world_size)]
        if not self._store.check(keys):
            keys = [key for key in keys if self._store.check([key])]
        return [bytes(self._store.get(key)) for key in keys]

    def _add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))


def _until(condition: Callable[[], bool], limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return met
