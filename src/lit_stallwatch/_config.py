"""The options that every way of watching a job shares, checked when they are given."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, TypedDict

from lit_stallwatch._errors import StallWatchError

LOG_EVERY = 50  # steps in a TensorBoard point, as in Lightning's Trainer
MIN_SAVING = 0.05  # well above the point or so by which a saving can be off
OFF_SWITCH = "STALLWATCH_DISABLE"

Folder = str | os.PathLike[str] | None
Ranks = Sequence[int] | Literal["all"]


class OptionArguments(TypedDict, total=False):
    """The fields of `Options`, as keyword arguments."""

    wait: int
    warmup: int
    active: int
    repeat: int
    dirpath: Folder
    min_saving: float
    trace_ranks: Ranks
    simulate_gpu: bool
    all_loggers: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """`StallWatch` documents them."""

    wait: int = 15  # past start-up, with some steps to time before the window
    warmup: int = 2  # one is followed call by call, and one lets the profiler settle
    active: int = 5  # enough for the replay to reach a steady state
    repeat: int = 1  # one window for each loop
    dirpath: Folder = None
    min_saving: float = MIN_SAVING
    trace_ranks: Ranks = (0,)
    simulate_gpu: bool = False
    all_loggers: bool = False  # new fields go last: old pickles hold the values in order

    def __post_init__(self) -> None:
        for name in ("wait", "warmup", "active", "repeat"):
            require(name, getattr(self, name), _is_count(getattr(self, name)), "a whole number, 0 or more")
        is_path = isinstance(self.dirpath, str | os.PathLike) and os.fspath(self.dirpath) != ""
        require("dirpath", self.dirpath, self.dirpath is None or is_path, "a folder's path, or None")
        is_share = is_number(self.min_saving) and 0 <= self.min_saving <= 1
        require("min_saving", self.min_saving, is_share, "a share from 0 to 1, such as 0.05 for 5%")
        ranks = self.trace_ranks
        are_ranks = ranks == "all" if isinstance(ranks, str) else isinstance(ranks, Sequence)
        require("trace_ranks", ranks, are_ranks and (ranks == "all" or all(map(_is_count, ranks))), 'ranks, or "all"')
        for name in ("simulate_gpu", "all_loggers"):
            require(name, getattr(self, name), isinstance(getattr(self, name), bool), "True or False")

    def traces(self, rank: int) -> bool:
        return self.active > 0 and (isinstance(self.trace_ranks, str) or rank in self.trace_ranks)


def require(name: str, value: object, ok: bool, expected: str) -> None:
    if not ok:
        raise StallWatchError(f"{name} must be {expected}, not {value!r}.")


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "").lower() not in ("", "0", "false", "no")


def _is_count(value: object) -> bool:
    return is_number(value) and isinstance(value, Integral) and int(value) >= 0
