"""Brings what earlier versions stored to today's form. A field that they lack needs only its default."""

from typing import Any

import numpy as np
from msgspec import structs

from lit_stallwatch._model.report import RankResults
from lit_stallwatch._model.steps import POWER, WIDTH, Array

FEWEST_COLUMNS = POWER  # of the step table


def with_all_columns(rows: Array) -> Array:
    """In each column that has been added to the step table, 0 means that it was not read."""
    missing = WIDTH - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, missing))) if missing > 0 else rows


class StoredRankResults(RankResults, frozen=True):
    hiccup_ms: dict[str, Any] = {}  # by loop: what the straggler's rule now collects

    def upgraded(self) -> RankResults:
        return structs.replace(self, collected={"straggler": self.hiccup_ms} | self.collected)
