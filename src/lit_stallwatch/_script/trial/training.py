"""Notes a trial's first losses, gradients and update."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_stallwatch._model.samples import Line
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._script.trial.loaders import is_plain, loaders, sample_of
from lit_stallwatch._script.trial.record import Behaviour
from lit_stallwatch._torch.patches import patch

_LOSSES = 6  # a choice: rounding grows from step to step, until later losses say nothing


class _Training:
    """Listens from before the run's first step, which a plain loop is seen to have made only afterwards."""

    def __init__(self) -> None:
        self.behaviour, self.backward_stack = Behaviour(), list[Line]()
        self.has_optimizer = False
        self.optimizers: list[Any] = []  # that have stepped
        self.batches_to_update: int | None = None
        self._losses: list[torch.Tensor] = []  # read only at the end, or a trial would find a sync of our own
        self._weights: tuple[Any, torch.Tensor] | None = None  # of the first optimizer to step, before it did

    def start(self) -> None:
        backward = torch.autograd.backward

        @wraps(backward)
        def noted_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and len(self._losses) < _LOSSES:
                self._note_loss(tensors)
            return backward(tensors, *args, **kwargs)

        torch.autograd.backward = noted_backward
        patch("torch:optim.Optimizer.__init__", self._make_optimizer)
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def read_losses(self) -> list[float]:
        return list(map(float, self._losses))

    def _note_loss(self, tensors: Any) -> None:
        self.backward_stack = stack_of(threading.get_ident())
        if is_plain(tensors):
            self._losses.append(tensors.detach().double().sum())

    def _make_optimizer(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.has_optimizer = True
        init(*args, **kwargs)

    def _before(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if not any(each is optimizer for each in self.optimizers):
            self.optimizers.append(optimizer)
        if not self._weights:
            self._weights = optimizer, _sampled(_weights_of(optimizer))

    def _after(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling() or not self._weights or self._weights[0] is not optimizer:
            return
        before, self._weights, weights = self._weights[1], (None, torch.empty(0)), _weights_of(optimizer)
        self.batches_to_update = max(loaders.fetches.values(), default=0)
        gradients = [grad for weight in weights if (grad := weight.grad) is not None and is_plain(grad)]
        # Later batches are made from the script's own random numbers, which workers change.
        if gradients and self.batches_to_update <= loaders.seeded_batches:
            self.behaviour.gradients = _sampled(gradients).tolist()
            self.behaviour.gradient_norm = sum(float(each.float().norm()) ** 2 for each in gradients) ** 0.5
            if len(after := _sampled(weights)) == len(before):
                self.behaviour.update_norm = float((after - before).norm())


def _weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if is_plain(weight)]


def _sampled(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.empty(0), *map(sample_of, tensors)])


training = _Training()
