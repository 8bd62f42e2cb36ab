"""The time that a live loop loses to collectives, from its window and its unprofiled steps."""

import numpy as np

from lit_stallwatch._evidence.compute import Compute
from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.operators import Piece
from lit_stallwatch._evidence.traced_window import TracedWindow
from lit_stallwatch._model.steps import Array, Part
from lit_stallwatch._replay.traced_times import observe

_MAX_UNSEEN_WAITING = 1.5  # times what the window shows. Beyond that, the steps are slower for another reason


def communication_by_part(loop: LoopTimes, window: TracedWindow, compute: Compute) -> Array | None:
    """In milliseconds a step, with the copies into and out of DDP's buckets. None for a window with no collective."""
    observed = observe(window.trace, window.layout)
    if observed.communication_ms is None or not window.steps:
        return None
    lost_ms = observed.communication_ms[window.steps].mean(axis=0)
    for operator, piece in compute.pieces():
        if _is_ddps(piece):
            lost_ms[operator.part] += compute.per_step_ms(piece.us)
    measured_ms = loop.mean(loop.base)
    if compute.on_gpu:
        return np.asarray(np.minimum(lost_ms, measured_ms))
    lost_ms += np.minimum(_held_up_ms(compute, observed.communication_ms > 0), lost_ms)
    # On a CPU the profiler slows the operators, so the window tells only the share of each part. But a slowed rank also
    # waits less for the others, so what a part takes beyond the window's own work in it is waiting too.
    traced_ms = observed.host_ms[window.steps].mean(axis=0)
    by_share_ms = measured_ms * np.minimum(lost_ms / np.maximum(traced_ms, 1e-9), 1)
    beyond_own_ms = measured_ms - np.maximum(traced_ms - lost_ms, 0)
    return np.asarray(np.clip(beyond_own_ms, by_share_ms, _MAX_UNSEEN_WAITING * by_share_ms))


def _held_up_ms(compute: Compute, communicates: Array) -> Array:
    """By part, what operators take beyond their quickest call, as the collectives' threads take their cores."""
    own = [(operator, piece) for operator, piece in compute.pieces() if piece.inputs and not _is_ddps(piece)]
    quickest_us = {(piece.name, piece.inputs): piece.us for _, piece in sorted(own, key=lambda it: -it[1].us)}
    held_up_ms = np.zeros(len(Part))
    for operator, piece in own:
        if communicates[operator.step, operator.part]:
            held_up_ms[operator.part] += compute.per_step_ms(piece.us - quickest_us[piece.name, piece.inputs])
    return held_up_ms


def _is_ddps(piece: Piece) -> bool:
    return "reducer::" in f"{piece.name} {piece.caller}"
