"""The user's lines that make a step slow now and then."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lit_stallwatch._evidence.loop_times import LoopTimes
from lit_stallwatch._evidence.spots import Sample, Spot, ms_by_line, tally, total_ms
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.samples import Spike
from lit_stallwatch._model.steps import Array
from lit_stallwatch._statistics import SLOW_RATIO, long_events, without_one_off

_MIN_CAUSE_SHARE = 0.5  # of the slow steps' extra time, for a function to be their cause
_NAMES_AN_OPERATOR = re.compile(r"\b(torch|F)\.[\w.]+\(|\s@=?\s")


@dataclass(frozen=True, slots=True)
class RareWork:
    """The slow lines of one function."""

    spots: list[Spot]  # with their times on one occasion
    lost_ms: Array  # by step, on the device's clock


def find_rare_work(
    loop: LoopTimes,
    samples: list[Sample],
    usual: list[Sample],
    excess_ms: dict[int, float],
    spikes: list[Spike],
    syncs: list[CallSite],
) -> list[RareWork]:
    """`samples` are from the `spikes` of slow steps, whose parts took `excess_ms` more than those of `usual`."""
    syncing = {(site.file, site.line) for site in syncs}
    functions: dict[tuple[int, str, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        stack, line = sample.stack, sample.stack.user
        if line and stack.is_users_work and (line.file, line.number) not in syncing:
            functions[stack.part, line.file, line.function].append(sample)
    found, usual_ms = [], ms_by_line(usual)
    for (part, *_), own in functions.items():
        spots = [
            spot.scaled(1 - usual_ms.get(spot.line, 0) / spot.ms)
            for spot in tally(own, 1)
            if _is_no_tensor_work(spot) and spot.ms > SLOW_RATIO * usual_ms.get(spot.line, 0)
        ]
        in_part = [spike for spike in spikes if spike.part == part]
        least_ms, most_ms = _sizes_like_its_own(own, in_part)
        of_other_causes_ms = sum(spike.excess_ms for spike in in_part if not least_ms <= spike.excess_ms <= most_ms)
        share = min(total_ms(spots) / max(excess_ms.get(part, np.inf) - of_other_causes_ms, 1e-9), 1)
        if share < _MIN_CAUSE_SHARE:
            continue
        host_ms, device_ms = loop.host[:, part], loop.base[:, part]
        extra_ms = host_ms - np.median(host_ms[loop.steady])
        slow = loop.steady & long_events(host_ms, host_ms[loop.steady]) & (least_ms <= extra_ms) & (extra_ms <= most_ms)
        if slow.sum() > 1:
            lost_ms = np.zeros(loop.steps)
            lost_ms[slow] = share * without_one_off(np.maximum(device_ms[slow] - np.median(device_ms[loop.steady]), 0))
            each_ms = share * float(np.median(extra_ms[slow]))
            found.append(RareWork([spot.scaled(each_ms / total_ms(spots)) for spot in spots], lost_ms))
    return found


def _sizes_like_its_own(own: list[Sample], spikes: list[Spike]) -> tuple[float, float]:
    """The least and the most extra time of a spike that may be this function's. The rest have other causes.

    Any size may, unless the function was most of two spikes or more, since one pause can fall on any line.
    """
    own_ms: dict[float, float] = defaultdict(float)
    for sample in own:
        own_ms[sample.at_s] += sample.ms
    caused_ms = [spike.excess_ms for spike in spikes if own_ms[spike.end_s] > _MIN_CAUSE_SHARE * spike.excess_ms]
    if len(caused_ms) < 2:
        return 0.0, np.inf
    least_ms, most_ms = min(caused_ms) / SLOW_RATIO, max(caused_ms) * SLOW_RATIO
    # With no sign of a longer cause, a longer step that was not sampled is most likely its own too.
    return least_ms, most_ms if any(spike.excess_ms > most_ms for spike in spikes) else np.inf


def _is_no_tensor_work(spot: Spot) -> bool:
    """With no trace, a line that computes and calls no Python may be in one of torch's operators."""
    if spot.stack.called or spot.stack.uses_numpy:
        return True
    # An operator sleeps too, as it waits for its other threads.
    return spot.waiting_ms > spot.cpu_ms and not _NAMES_AN_OPERATOR.search((spot.line and spot.line.text) or "")
