"""The objects of a running job, in which a fix switches itself on."""

import gc
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class LiveJob:
    models: list[Any]
    optimizers: list[Any]


def job_of(optimizers: list[Any]) -> LiveJob:
    """Its models are the outermost modules that hold the optimizers' weights, wherever the script keeps them."""
    from torch.nn import Module

    trained = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
    modules = [each for each in gc.get_objects() if issubclass(type(each), Module) and vars(each)]
    holders = [each for each in modules if not trained.isdisjoint(map(id, each.parameters()))]
    inner = {id(child) for each in holders for child in each.children()}
    return LiveJob([each for each in holders if id(each) not in inner], optimizers)
