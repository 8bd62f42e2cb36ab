"""The objects of a running job, which a fix switches itself on in. Import it only once the job has imported torch."""

import gc
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class LiveJob:
    models: list[torch.nn.Module]
    optimizers: list[torch.optim.Optimizer]


def job_of(optimizers: list[torch.optim.Optimizer]) -> LiveJob:
    """Its models are the outermost modules that hold the optimizers' weights, wherever the script keeps them."""
    trained = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module) and vars(each)]
    holders = [each for each in modules if not trained.isdisjoint(map(id, each.parameters()))]
    inner = {id(child) for each in holders for child in each.children()}
    return LiveJob([each for each in holders if id(each) not in inner], optimizers)
