"""Finds the steps and their parts in a loop that has no hooks: from its iterators, backward passes and optimizers."""

import functools
import threading
import time
from collections import Counter
from typing import Any

import torch
from msgspec.structs import replace
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_stallwatch._config import switched_off
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.device import describe_loader, device_in_use
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.schedule import LoopPlan
from lit_stallwatch._record.session import Session

_UNMARKED = (Part.TRANSFER.key, Part.CALLBACKS.key, Part.LOGGING.key, Part.CHECKPOINT.key)
_TOO_FEW_TO_FIT = 4  # a choice: a window in an epoch this short would leave no step to time
# Choices: the longest accumulation that a window is stretched to hold, and the optimizer steps that it is learnt from.
_LONGEST_CYCLE, _UPDATES_TO_TELL = 64, 20
_MOST_ZIPPED = 16  # a limit on the loaders that can give one step a batch
# A choice: an iterator that is dropped this soon after its first batch was made only to get that batch.
AT_ONCE_S = 0.002
_NEW_ITERATORS = (
    "A new iterator is made for each batch, as by next(iter(loader)). Starting it counts as data wait, and more "
    "workers would only make that longer: keep one iterator."
)
_INTERRUPTED = (
    "Another loop starts inside most steps of the {} loop, and ends them. What follows it is missing from the step "
    "time: leave the inner loader unwrapped."
)
_OTHER_THREAD = "Some batches were fetched on another thread than the loop began on. Those steps were not watched."


class PlainLoop:
    """One run. Its iterators share it, to tell which of them began the step under way."""

    def __init__(self, session: Session, log_every: int, device: torch.device | str | None) -> None:
        self.session, self.driver, self._log_every, self._device = session, session.driver, log_every, device
        self.leader: object = None  # the key of the live iterator that began the step
        self.fetched: list[object] = []  # the keys of the iterators that have given it a batch, and their loaders' ids
        self.one_batch_iterators = 0  # in a row
        self.last_batch_at = 0.0  # of such an iterator
        self._interruptions = 0
        self.thread: threading.Thread | None = None
        self.is_over = self._met_other_thread = False
        self._first_update: int | None = None
        self._updated_at = 0
        self._cycles: Counter[int] = Counter()  # how often that many steps went into one optimizer step

    def begin_epoch(self, loader: Any, name: str, length: int | None) -> LoopState | None:
        return None if switched_off() else self.session.safely(self._begin_epoch, loader, name, length)

    def claim_thread(self) -> bool:
        """Whether this is the loop's thread. Timers and the profiler are that thread's alone."""
        current = threading.current_thread()
        if current is not self.thread and not (self.thread and (self.thread.is_alive() or self.leader)):
            self.thread = current
        self._met_other_thread |= current is not self.thread
        return current is self.thread

    def in_step_of(self, name: str) -> bool:
        return bool(self.driver.loop and self.driver.loop.entry.name == name)

    def joins_step(self, name: str, fetcher: object) -> bool:
        """Zipped loaders each give a step one batch. One that is asked again has no partner, and cuts steps itself."""
        if fetcher in self.fetched or len(self.fetched) >= 2 * _MOST_ZIPPED or not self.in_step_of(name):
            return False
        return self.leader is not None or time.perf_counter() - self.last_batch_at < AT_ONCE_S

    def end_steps(self, *, one_batch: bool) -> None:
        """After `next(iter(loader))` the step's work is still to come, so it lasts until the next one begins."""
        self.leader, self.one_batch_iterators = None, self.one_batch_iterators + 1 if one_batch else 0
        if not one_batch:
            self.driver.gap()
        elif self.one_batch_iterators == 3 and (loop := self.driver.loop):  # one or two may only be a look at the data
            self.session.caveat(_NEW_ITERATORS)
            self.driver.describe(loop, loader=loop.entry.loader and replace(loop.entry.loader, restarts_each_step=True))

    def note_interruption(self) -> None:
        """Another loop has begun inside a step. Validation now and then is ordinary."""
        self._interruptions += 1
        if (loop := self.driver.loop) and self._interruptions > max(loop.steps / 2, 2):
            self.session.caveat(_INTERRUPTED.format(loop.entry.name))

    def finish(self, error: BaseException | None) -> None:
        leader, self.leader, self.is_over = self.leader, None, True
        if self._met_other_thread:
            self.session.caveat(_OTHER_THREAD, warn=True)
        self.session.stop(error, whole=leader is None)

    def _begin_epoch(self, loader: Any, name: str, length: int | None) -> LoopState | None:
        if not self.session.output:
            self._attach()
        self.driver.gap()
        accumulation = self._accumulation() if name == "train" else {}

        def plan(done: int) -> LoopPlan:
            if length is None or (done == 0 and length < _TOO_FEW_TO_FIT):
                return LoopPlan(**accumulation)
            # There may be no second epoch.
            return LoopPlan(None, done + length, **accumulation) if done else LoopPlan(length, **accumulation)

        return self.driver.begin_epoch(name, plan, loader=describe_loader([loader]), unmarked=_UNMARKED)

    def _attach(self) -> None:
        session, device = self.session, torch.device(self._device or device_in_use())
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        session.start("stallwatch", device, self._log_every)
        assert self.driver.stage
        timer = self.driver.stage.timer
        session.sites.adopt_caller()
        backward, in_backward = torch.autograd.backward, self.driver.region(Part.BACKWARD)

        @functools.wraps(backward)
        def timed_backward(*args: Any, **kwargs: Any) -> Any:
            if not self._in_step():
                return backward(*args, **kwargs)
            timer.recast(Part.OTHER, Part.FORWARD)  # whatever leads up to a backward pass is a forward pass
            try:
                with in_backward:
                    return backward(*args, **kwargs)
            finally:
                timer.recast(Part.FORWARD, Part.OTHER)

        session.patches.set(torch.autograd, "backward", timed_backward)
        session.patches.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)
        session.patches.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)

    def _in_step(self) -> bool:
        return (
            not torch.compiler.is_compiling() and bool(self.driver.loop) and threading.current_thread() is self.thread
        )

    def _before_optimizer(self, *_: Any) -> None:
        if self._in_step():
            self.driver.switch(Part.OPTIMIZER)

    def _after_optimizer(self, *_: Any) -> None:
        """Also learns how many batches go into one optimizer step, so that a window can hold whole cycles."""
        if not (self._in_step() and (loop := self.driver.loop)):
            return
        self.driver.switch(Part.OTHER)
        # A second optimizer in the same step makes no new cycle.
        if loop.entry.name == "train" and loop.steps > self._updated_at and self._cycles.total() < _UPDATES_TO_TELL:
            self._cycles[loop.steps - self._updated_at] += 1
            self._updated_at, self._first_update = loop.steps, self._first_update or loop.steps
            self.driver.replan(loop, **self._accumulation())

    def _accumulation(self) -> dict[str, Any]:
        cycle = next((steps for steps, _ in self._cycles.most_common() if steps <= _LONGEST_CYCLE), 1)
        return {"cycle": cycle, "first_update": self._first_update}
