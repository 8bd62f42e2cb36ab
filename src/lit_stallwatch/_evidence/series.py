"""Every step of a loop, thinned out for the page without losing a spike."""

import base64
import math

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._model.report import Series
from lit_stallwatch._model.steps import Array

_MAX_BUCKETS = 10_000  # a choice: enough to zoom in on, in a page that stays small
_MAX_PAUSES = 500  # a choice: more marks than this can't be told apart on a chart


def series_of(loop: LoopTimes, windows: list[tuple[int, int]], pauses: list[tuple[int, float, str]]) -> Series:
    steps, parts_ms = loop.steps, loop.measured
    stride = math.ceil(steps / _MAX_BUCKETS)
    table = np.column_stack([parts_ms, loop.hidden_wait])
    starts = np.arange(0, steps, stride)
    mean = np.add.reduceat(table, starts) / np.diff(np.r_[starts, steps])[:, None]
    totals = np.pad(parts_ms.sum(axis=1), (0, len(starts) * stride - steps), constant_values=-1)
    worst = starts + totals.reshape(-1, stride).argmax(axis=1)
    longest = sorted(sorted(pauses, key=lambda pause: -pause[1])[:_MAX_PAUSES])
    return Series(
        stride, _packed(mean), _packed(np.column_stack([worst, table[worst]])) if stride > 1 else "", windows, longest
    )


def _packed(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
