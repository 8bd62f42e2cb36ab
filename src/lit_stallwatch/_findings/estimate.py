"""Gathers what a change does to each kernel and to the host, as changes for the replay."""

import numpy as np

from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._replay.changes import Changes, ScaleKernels, ShortenHost
from lit_stallwatch._replay.replay import Replay


class Estimate:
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

    def scale_launch(self, row: int, factor: float) -> None:
        if row in self._at:
            self._scales[self._at[row]] *= factor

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
