"""Whether a fix has left the training the same, judged against how far two runs of the unchanged script differ."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lit_stallwatch._script.trial.record import Behaviour

EARLY_LOSSES = "the early losses"
_TIMES_SCATTER = 4  # a choice: two runs give one reading of the scatter, and a third is seldom that much further off
# What float32 may differ by where nothing has changed but the order of a sum. A choice: a hundred times its precision.
_EXACT = 1e-5
_EXACT_GRADIENTS = 1e-3  # a choice: single gradients are small differences of large numbers
# What a change of rounding may do. Choices: bfloat16 keeps three digits, and its error grows with each step.
_FIRST_LOSS, _ROUNDED_LOSSES, _NORMS = 0.02, 0.05, 0.1


class Sameness(NamedTuple):
    same: bool | None  # None where it can't be told
    why: str  # a clause with no capital and no full stop, such as "from step 1, norm.weight gets no gradient"
    checked: list[str]  # what was found to agree


class Check(NamedTuple):
    what: str
    difference: float  # relative
    allowed: float

    @property
    def passes(self) -> bool:
        return self.difference <= self.allowed


def checks(
    tried: Behaviour, original: Behaviour, reruns: Sequence[Behaviour], *, changes_rounding: bool
) -> list[Check]:
    """`changes_rounding` says that a fix in `tried` changes rounding. What even a rerun does otherwise is left out."""
    found = []
    scatters = [
        {what: difference for what, difference, _ in _differences(rerun, original, changes_rounding)}
        for rerun in reruns
    ]
    for what, difference, floor in _differences(tried, original, changes_rounding):
        scatter = max(each.get(what, 0.0) for each in scatters)
        if math.isfinite(scatter):
            found.append(Check(what, difference, floor + _TIMES_SCATTER * scatter))
    return found


def losses_agree(tried: Behaviour, original: Behaviour) -> bool:
    """For runs that have no rerun of their own. A change of rounding is allowed."""
    pairs = [pair for pair in zip(tried.losses, original.losses, strict=False) if math.isfinite(pair[1])]
    return not pairs or _distance(*zip(*pairs, strict=True)) <= _ROUNDED_LOSSES


def describe_failure(check: Check) -> str:
    if not math.isfinite(check.difference):
        return f"it changes {check.what}"
    return f"it changes {check.what} by {_percent(check.difference)}, where {_percent(check.allowed)} is allowed"


def _percent(share: float) -> str:
    return f"{share * 100:.2g}%" if share < 0.1 else f"{share:.0%}"


def _differences(one: Behaviour, other: Behaviour, changes_rounding: bool) -> Iterator[tuple[str, float, float]]:
    """Each with the least that it may be. Infinite means that they are not the same at all."""
    if other.indices:
        yield "the samples and their order", 0.0 if _start_alike(one.indices, other.indices) else math.inf, 0.0
    if other.batches:
        pairs = [
            pair for key, sums in other.batches.items() for pair in zip(one.batches.get(key, ()), sums, strict=False)
        ]
        same = bool(pairs) and all(math.isclose(*pair, rel_tol=_EXACT) for pair in pairs)
        yield "the values in the first batches", 0.0 if same else math.inf, 0.0
    if other.losses:
        if changes_rounding:
            yield "the first loss", _distance(one.losses[:1], other.losses[:1], other.losses), _FIRST_LOSS
        distance = _distance(one.losses, other.losses)
        yield EARLY_LOSSES, distance, _ROUNDED_LOSSES if changes_rounding else _EXACT
    if other.gradient_norm is not None and changes_rounding:
        yield "the first gradients", _distance([one.gradient_norm or 0], [other.gradient_norm]), _NORMS
    elif other.gradients:
        yield "the first gradients", _distance(one.gradients, other.gradients), _EXACT_GRADIENTS
    if other.update_norm is not None:
        distance = _distance([one.update_norm or 0], [other.update_norm])
        yield "the weights' first changes", distance, _NORMS if changes_rounding else _EXACT_GRADIENTS


def _start_alike(one: dict[str, list[int]], other: dict[str, list[int]]) -> bool:
    """Workers draw some batches ahead, so one run may have drawn more."""
    pairs = [pair for name, drawn in other.items() for pair in zip(one.get(name, ()), drawn, strict=False)]
    return bool(pairs) and all(first == second for first, second in pairs)


def _distance(values: Sequence[float], others: Sequence[float], scale: Sequence[float] | None = None) -> float:
    """Relative to the usual size of `scale`, or else of `others`."""
    if len(values) != len(others):
        return math.inf
    size = math.hypot(*(scale or others)) / math.sqrt(len(scale or others))
    distance = math.dist(values, others) / math.sqrt(len(others))
    return math.inf if math.isnan(distance) or (distance and not size) else distance / (size or 1)
