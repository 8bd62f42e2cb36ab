"""For a call with an output that is made from another, as a loss is from logits.

A replay is one autograd node, inside which the logits get their gradient unseen. So the loss gets a node of its own,
with an edge to the logits. It sends nothing along that edge, unless the job looks at their gradient.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lit_stallwatch._torch import torch_internals

Gradients = Sequence[torch.Tensor | None]


def linked(copies: list[torch.Tensor], made_from: list[list[int]]) -> list[torch.Tensor]:
    """`made_from` has, for each of a replay's results, the places of those that lie behind it."""
    inner = {place for places in made_from for place in places}
    watches: list[Callable[[], bool]] = []
    for place in sorted(range(len(copies)), key=lambda place: len(made_from[place])):
        if behind := made_from[place]:
            copies[place] = _Link.apply(place, behind, watches, copies[place], *(copies[each] for each in behind))
        if place in inner:
            watches.append(torch_internals.watch_for_gradient_readers(copies[place]))
    return copies


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        node: Any, place: int, behind: list[int], watches: list[Callable[[], bool]], result: torch.Tensor, *_: Any
    ) -> torch.Tensor:
        node.replay, node.place, node.behind, node.watches = result.grad_fn, place, behind, watches
        node.set_materialize_grads(False)
        return result.data  # no view, as the job may change it in place

    @staticmethod
    def backward(node: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        replay, behind = node.replay, node.behind
        replay.turn.is_looked_into |= torch_internals.in_partial_backward() or any(each() for each in node.watches)
        if gradient is None or not replay.turn.is_looked_into:
            return None, None, None, gradient, *(None for _ in behind)
        arrived = replay.capture.between_results(replay, node.place, gradient)
        return None, None, None, gradient, *(arrived[each] for each in behind)


def stop_at_results(results: list[torch.Tensor], given: Gradients, undo: ExitStack) -> Gradients:
    """Lets only what is `given` flow on from each result. A backward pass fills the list with what arrives there."""
    arrived: list[torch.Tensor | None] = [None] * len(results)

    def stop(place: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        arrived[place] = gradient
        return torch.zeros_like(gradient) if given[place] is None and gradient is not None else given[place]

    for place, result in enumerate(results):
        if result.requires_grad:
            undo.enter_context(result.register_hook(partial(stop, place)))
    return arrived
