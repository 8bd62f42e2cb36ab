"""Switches fixes on in a trial's own job, just before it first calls its model to train it."""

from typing import Any

import torch

from lit_stallwatch._fixes import FIXES
from lit_stallwatch._fixes.fix import Advised
from lit_stallwatch._torch.live_job import job_of
from lit_stallwatch._torch.patches import Around, Patches, lasting


def switch_on_later(wanted: dict[str, Advised]) -> None:
    """By then the script has made its own settings, its model and its optimizers."""
    optimizers: list[torch.optim.Optimizer] = []
    waiting, to_switch_on = Patches(), [fix for fix in FIXES if fix.name in wanted]

    def make_optimizer(init: Around, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        optimizers.append(optimizer)

    def call_module(call: Around, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        while to_switch_on and optimizers and module.training and torch.is_grad_enabled():
            waiting.close()
            fix = to_switch_on.pop(0)
            lasting.enter_context(fix.applied(job_of(optimizers), wanted[fix.name]))
        return call(module, *args, **kwargs)

    waiting.around(torch.optim.Optimizer, "__init__", make_optimizer)
    waiting.around(torch.nn.Module, "__call__", call_module)
