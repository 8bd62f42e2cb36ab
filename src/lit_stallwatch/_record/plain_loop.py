"""Keeps the steps of a loop that has no hooks, as a `Watcher` marks them or `stallwatch run` finds them."""

import threading
import time
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from lit_stallwatch._config import switched_off
from lit_stallwatch._model.steps import Part, StepsFrom
from lit_stallwatch._record.device import describe_loader, device_in_use, length_of
from lit_stallwatch._record.probe import LoopState
from lit_stallwatch._record.schedule import LoopPlan
from lit_stallwatch._record.session import Session
from lit_stallwatch._record.step_parts import StepParts

_UNMARKED = (Part.TRANSFER.key, Part.CALLBACKS.key, Part.LOGGING.key, Part.CHECKPOINT.key)
_MIN_STEPS_FOR_WINDOW = 4  # in a shorter epoch, a window would leave no step to time
_MAX_ZIPPED_LOADERS = 16
_AT_ONCE_S = 0.002  # an iterator that is dropped this soon after its first batch was made only to get that batch
_MARKED = object()  # leads a step that `watch.step()` began
_FORWARD = int(Part.FORWARD)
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

    def __init__(
        self,
        session: Session,
        log_every: int,
        device: torch.device | str | None,
        folder: str = "stallwatch",
        package: str | None = None,
        *,
        hooks_torch: bool = True,
    ) -> None:
        """`folder` is for a user who has named none. `package` is the user's own code; by default, the caller's.

        Without `hooks_torch`, the caller tells `parts` of each backward pass and optimizer step.
        """
        self.session, self.driver, self._log_every, self._device = session, session.driver, log_every, device
        self._folder, self._package, self._hooks_torch = folder, package, hooks_torch
        self.parts: StepParts | None = None  # from the first loop on
        self.leader: object = None  # the key of the live iterator that began the step
        self.fetched: list[object] = []  # the keys of the iterators that have given it a batch, and their loaders' ids
        self.one_batch_iterators = 0  # in a row
        self.last_batch_at = 0.0  # of such an iterator
        self._interruptions = 0
        self.thread: threading.Thread | None = None
        self.is_over = self._met_other_thread = False
        self._lengths: dict[str, int | None] = {}  # of each loop's latest loader

    def enter_loop(self, name: str, loader: Any, steps_from: StepsFrom, *, begins_epoch: bool) -> LoopState | None:
        """The coming steps are this loop's. `loader` is None where it has none."""
        return None if switched_off() else self.session.safely(self._enter_loop, name, loader, steps_from, begins_epoch)

    def describe(self, name: str, **facts: Any) -> None:
        if loop := self.driver.loops.get(name):
            self.driver.describe(loop, **facts)

    def begin_fetch(self, name: str, batches: int) -> bool:
        """Begins a step with its fetch, after that many `batches` of the pass. Says whether the step is put off."""
        return self.driver.begin_fetch(self.driver.loops.get(name), last=batches == self._lengths.get(name))

    def end_fetch(self, name: str, batch: Any, *, put_off: bool) -> None:
        self.driver.end_fetch(self.driver.loops.get(name), _FORWARD, put_off=put_off)
        if self.driver.wants_batch:
            self.driver.batch_ready(batch)

    def step_without_batch(self, name: str) -> None:
        self.driver.step(self.driver.loops.get(name), slot=_FORWARD)
        if self.driver.wants_batch:
            self.driver.batch_ready(None)

    def mark_step(self, name: str) -> None:
        if self.claim_thread():
            if self.leader is not _MARKED or not self.in_step_of(name):
                self.enter_loop(name, None, "watcher", begins_epoch=False)
            self.leader, self.fetched = _MARKED, []
            self.step_without_batch(name)

    def take_back(self, ms: float) -> None:
        """The time that has just passed belongs to steps that will be added late."""
        if self.driver.stage:
            self.driver.leave_out(-ms)
        elif self.session.prepared_at:
            self.session.prepared_at += ms / 1e3

    def add_late_steps(self, name: str, steps_ms: list[float]) -> None:
        for ms in steps_ms:
            self.driver.step(self.driver.loops.get(name), slot=_FORWARD)
            self.driver.leave_out(ms)

    def is_at_once(self, batch_at: float) -> bool:
        """Whether so little time has passed since a batch that no work was done on it."""
        return time.perf_counter() - batch_at < _AT_ONCE_S

    def claim_thread(self) -> bool:
        """Whether this is the loop's thread. Timers and the profiler are that thread's alone."""
        current = threading.current_thread()
        if current is not self.thread:
            if self.thread and (self.thread.is_alive() or self.leader):
                self._met_other_thread = True
                return False
            self.thread = current
        return True

    def in_step_of(self, name: str) -> bool:
        return bool(self.driver.loop and self.driver.loop.entry.name == name)

    def joins_step(self, name: str, fetcher: object) -> bool:
        """Zipped loaders each give a step one batch. One that is asked again has no partner, and cuts steps itself."""
        if fetcher in self.fetched or len(self.fetched) >= 2 * _MAX_ZIPPED_LOADERS or not self.in_step_of(name):
            return False
        return self.leader is not None or self.is_at_once(self.last_batch_at)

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
        if leader is _MARKED:
            self.driver.leave_out()  # whatever followed the loop is in its last step
        self.session.stop(error, whole=leader is None or (leader is _MARKED and not error))

    def _enter_loop(self, name: str, loader: Any, steps_from: StepsFrom, begins_epoch: bool) -> LoopState | None:
        self.parts = self.parts or self._attach()
        self.driver.gap()
        if not begins_epoch and name in self.driver.loops:
            return self.driver.loops[name]
        accumulation = self.parts.accumulation() if name == "train" else {}
        length = self._lengths[name] = length_of(loader)

        def plan(done: int) -> LoopPlan:
            if length is None or (done == 0 and length < _MIN_STEPS_FOR_WINDOW):
                return LoopPlan(**accumulation)
            # There may be no second epoch.
            return LoopPlan(None, done + length, **accumulation) if done else LoopPlan(length, **accumulation)

        unmarked = (*_UNMARKED, Part.DATA_WAIT.key) if loader is None else _UNMARKED
        return self.driver.begin_epoch(
            name, plan, loader=describe_loader([loader]), unmarked=unmarked, steps_from=steps_from
        )

    def _attach(self) -> StepParts:
        session, device = self.session, torch.device(self._device or device_in_use())
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        session.start(self._folder, device, self._log_every)
        if self._package:
            session.sites.adopt_package(self._package)
        else:
            session.sites.adopt_caller()
        parts = StepParts(self.driver)
        if self._hooks_torch:
            parts.hook_torch(session.patches, partial(getattr, self, "thread"))
        return parts
