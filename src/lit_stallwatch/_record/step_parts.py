"""Times the backward passes and the optimizer's steps of a loop that has no hooks."""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.driver import StepDriver
from lit_stallwatch._torch.patches import Patches

_MAX_CYCLE_STEPS = 64  # of an accumulation that a window is stretched to hold
_UPDATES_TO_LEARN_CYCLE = 20
_FORWARD, _OPTIMIZER, _OTHER = int(Part.FORWARD), int(Part.OPTIMIZER), int(Part.OTHER)


class StepParts:
    """Make it once the driver has started. Call it on the loop's thread, and not from code that is being compiled."""

    def __init__(self, driver: StepDriver) -> None:
        assert driver.stage
        self._driver, self._timer, self._in_backward = driver, driver.stage.timer, driver.region(Part.BACKWARD)
        self._first_update: int | None = None
        self._updates = self._updated_at = 0
        self._cycles: Counter[int] = Counter()  # how often that many steps went into one optimizer step

    def hook_torch(self, patches: Patches, loops_thread: Callable[[], threading.Thread | None]) -> None:
        """For a caller that has no hooks of its own on backward passes and optimizers."""

        def is_the_loop() -> bool:
            return not torch.compiler.is_compiling() and threading.current_thread() is loops_thread()

        def around(backward: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(backward)
            def timed_backward(*args: Any, **kwargs: Any) -> Any:
                return self.time_backward(backward, args, kwargs) if is_the_loop() else backward(*args, **kwargs)

            return timed_backward

        def hook_for(event: Callable[[], None]) -> Callable[..., None]:
            return lambda *_: event() if is_the_loop() else None

        patches.wrap(torch.autograd, "backward", around)
        patches.callback(register_optimizer_step_pre_hook(hook_for(self.begin_update)).remove)
        patches.callback(register_optimizer_step_post_hook(hook_for(self.end_update)).remove)

    def time_backward(self, backward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._driver.loop:
            return backward(*args, **kwargs)
        self._timer.recast(_OTHER, _FORWARD)  # whatever leads up to a backward pass is a forward pass
        try:
            with self._in_backward:
                return backward(*args, **kwargs)
        finally:
            self._timer.recast(_FORWARD, _OTHER)

    def begin_update(self) -> None:
        if self._driver.loop:
            self._driver.switch(_OPTIMIZER)

    def end_update(self) -> None:
        """Also learns how many batches go into one optimizer step, so that a window can hold whole cycles."""
        if not (loop := self._driver.loop):
            return
        self._driver.switch(_OTHER)
        # A second optimizer in the same step makes no new cycle.
        if self._updates < _UPDATES_TO_LEARN_CYCLE and loop.entry.name == "train" and loop.steps > self._updated_at:
            self._updates += 1
            self._cycles[loop.steps - self._updated_at] += 1
            self._updated_at, self._first_update = loop.steps, self._first_update or loop.steps
            self._driver.replan(loop, **self.accumulation())

    def accumulation(self) -> dict[str, Any]:
        """Fields of the training loop's `LoopPlan`."""
        cycle = next((steps for steps, _ in self._cycles.most_common() if steps <= _MAX_CYCLE_STEPS), 1)
        return {"cycle": cycle, "first_update": self._first_update}
