"""Arithmetic on spans of time, each given by its start and its end."""

import numpy as np

from lit_stallwatch._model.steps import Array


def merge_spans(start: Array, end: Array) -> tuple[Array, Array]:
    """Merges the spans that overlap, and returns the new starts and ends. The input must be sorted by start."""
    if not len(start):
        return start, end
    latest_end = np.maximum.accumulate(end)
    opens = np.flatnonzero(np.r_[True, start[1:] > latest_end[:-1]])
    return start[opens], latest_end[np.r_[opens[1:] - 1, len(start) - 1]]


def covered_until(start: Array, end: Array, times: Array) -> Array:
    """Returns, for each of `times`, the total time before it that the spans cover."""
    start, end = merge_spans(start, end)
    if not len(start):
        return np.zeros(len(times))
    last = np.maximum(np.searchsorted(start, times, side="right") - 1, 0)
    before = np.r_[0.0, np.cumsum(end - start)]
    return np.asarray(before[last] + np.clip(times - start[last], 0, (end - start)[last]))
