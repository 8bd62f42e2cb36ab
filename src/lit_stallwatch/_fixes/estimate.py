"""What a fix would save, from what it does to each kernel and to the host."""

import re
from collections.abc import Callable

import numpy as np

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._fixes.fix import Offer
from lit_stallwatch._model.report import Basis
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._replay.changes import AS_IT_IS, Changes, ScaleKernels, ShortenHost
from lit_stallwatch._replay.replay import Replay

MIN_OFFERED_SHARE = 0.03  # of a step: about the error of these estimates
MIN_BUSY_SHARE = 0.7  # a GPU that works for less of a step waits for the host, and faster kernels gain little
MIN_CEILING_SHARE = 0.15  # no real change reaches a ceiling, so that must be far higher
# A job with tiny steps spends a large share of them on bookkeeping that nobody could do without, and a share alone
# would warn of it. So a cost must also be large in itself: more than Lightning's own bookkeeping takes.
_STEP_FLOOR_MS = 1.0


class Estimate:
    """Gathers the changes for the replay."""

    def __init__(self, replay: Replay) -> None:
        actions = replay.graph.actions
        self._host_us, self._parts = replay.host_us, np.array([action.part for action in actions])
        self._at = {action.row: index for index, action in enumerate(actions) if action.work}
        self._scales, self._new_host_us = np.ones(len(actions)), replay.host_us.copy()

    @property
    def changes(self) -> Changes:
        shares = 1 - self._new_host_us / np.maximum(self._host_us, 1e-9)
        return frozenset({ScaleKernels(tuple(self._scales.tolist())), ShortenHost(tuple(shares.tolist()))})

    def launch_us(self, *parts: Part) -> float:
        """What the host spends on each launch in those parts, with all the Python around it."""
        mine = np.isin(self._parts, parts)
        return float(self._host_us[mine].sum() / max(mine[list(self._at.values())].sum(), 1))

    def host_us(self, part: Part) -> float:
        return float(self._host_us[self._parts == part].sum())

    def scale(self, piece: Piece, factor: float) -> None:
        self._scales[self._actions_of(piece)] *= factor

    def remove_kernels(self, piece: Piece, names: re.Pattern[str]) -> None:
        for row, kernel, _ in piece.launches:
            if row in self._at and names.search(kernel):
                self._scales[self._at[row]] = 0

    def add_host(self, piece: Piece, us: float) -> None:
        self._new_host_us[self._actions_of(piece)[:1]] += us

    def remove(self, piece: Piece) -> None:
        """Its kernels, and the host's time for launching them."""
        self._scales[self._actions_of(piece)] = self._new_host_us[self._actions_of(piece)] = 0

    def scale_host(self, which: Part | Array, factor: float) -> None:
        """`which` is a part, or marks actions."""
        self._new_host_us[self._parts == which if isinstance(which, Part) else which] *= factor

    def _actions_of(self, piece: Piece) -> list[int]:
        return [self._at[row] for row, _, _ in piece.launches if row in self._at]


def large_enough(per_step_ms: float, step_ms: float) -> bool:
    """Whether a cost in each step passes the floor. Half the floor is enough where that is much of the step."""
    return per_step_ms >= _STEP_FLOOR_MS or (per_step_ms >= _STEP_FLOOR_MS / 2 and per_step_ms >= 0.4 * step_ms)


def gain_ms(replay: Replay, change: Callable[[Estimate], None], after: Changes = AS_IT_IS) -> float:
    change(estimate := Estimate(replay))
    return replay.gain_ms(estimate.changes | after, after)


def replayed_offer(replay: Replay, changes: Changes, title: str, why: str) -> Offer:
    return Offer(why, replay.gain_ms(changes), title=title, replayed=changes)


def offer_alone(
    evidence: Evidence,
    why: str,
    change: Callable[[Estimate], None],
    basis: Basis = "rough",
    min_share: float = MIN_OFFERED_SHARE,
) -> Offer | None:
    """For an opportunity on a GPU. None if it would gain less than `min_share` of a step."""
    if not (replay := evidence.traced.replay) or (saved_ms := gain_ms(replay, change)) < min_share * replay.step_ms():
        return None
    return Offer(why, saved_ms, basis)


def offer_on_cpu(evidence: Evidence, why: str, saved_ms: float) -> Offer | None:
    step_ms, on_cpu = evidence.times.step_ms, evidence.times.entry.device == "cpu"
    is_worth_it = on_cpu and large_enough(saved_ms, step_ms) and saved_ms > MIN_OFFERED_SHARE * step_ms
    return Offer(why, saved_ms) if is_worth_it else None
