"""Things that a fix can change about a step. Any set of them can be replayed together, and order doesn't matter."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from lit_stallwatch._model.steps import COMPUTE, Array, Part
from lit_stallwatch._replay.graph import Graph

READY_FETCH_MS = 0.15  # about what a DataLoader takes to hand out a batch that is waiting
_MAX_LAUNCH_US_PER_EVENT = 30.0  # host time beyond it is the user's own Python


class Change:
    stall: int | None = None  # the stall that it removes, if any
    least_step_ms: float = 0.0  # no step can be shorter once it is made

    def host_us_saved(self, graph: Graph, host_us: Array) -> Array | float:
        """What it takes off the host's time for each action."""
        return 0.0

    def kernel_scale(self, graph: Graph) -> Array | float:
        """What it multiplies the kernel of each action by."""
        return 1.0


Changes = frozenset[Change]
AS_IT_IS: Changes = frozenset()


@dataclass(frozen=True, slots=True)
class RemoveStall(Change):
    """The actions of one stall wait for nothing, and their copies run at the speed of pinned memory."""

    stall: int = field()


@dataclass(frozen=True, slots=True)
class ShortenHost(Change):
    """Each action loses a share of its host time."""

    shares: tuple[float, ...]

    def host_us_saved(self, graph: Graph, host_us: Array) -> Array:
        return np.asarray(host_us * self.shares)


@dataclass(frozen=True, slots=True)
class ScaleKernels(Change):
    """Kernels take a multiple of their time: one factor for all actions, or one for each."""

    factors: float | tuple[float, ...]

    def kernel_scale(self, graph: Graph) -> Array:
        return np.asarray(self.factors)


@dataclass(frozen=True, slots=True)
class BatchesEvery(Change):
    """The loader's new workers deliver a step's batches no more often than this."""

    least_step_ms: float = field()


class _ReadyFetches(Change):
    def host_us_saved(self, graph: Graph, host_us: Array) -> Array:
        fetch_us = host_us * [action.part == Part.DATA_WAIT for action in graph.actions]
        return np.asarray(fetch_us * max(1 - READY_FETCH_MS * 1e3 * graph.steps / max(fetch_us.sum(), 1e-9), 0))


class _FreeLaunches(Change):
    def host_us_saved(self, graph: Graph, host_us: Array) -> Array:
        launching = [each.part in COMPUTE or bool(each.work and each.part != Part.DATA_WAIT) for each in graph.actions]
        return np.asarray(_MAX_LAUNCH_US_PER_EVENT * np.maximum([each.events for each in graph.actions], 1) * launching)


READY_FETCHES: Changes = frozenset({_ReadyFetches()})  # every batch is waiting when the loop asks for it
FREE_LAUNCHES: Changes = frozenset({_FreeLaunches()})  # launching costs the host nothing


def removing(stalls: Iterable[int]) -> Changes:
    return frozenset(map(RemoveStall, stalls))
