"""Tells a script's steps from what it does, with no word from its author.

- A training step is a batch from a DataLoader with the backward passes that follow it. Batches that come with no
  backward pass between them are one step's, as those of zipped loaders and of one that is read ahead are.
- A loader whose batches go to a model, and lead to no backward pass, is being evaluated. Each batch is a step.
- With no loader, a step ends at each step of the first optimizer. With no optimizer either, it begins at each call of
  the outermost module.
- A new run begins where, as in a sweep, the trained model is gone, and the next has another size or other batches.

What a batch is for shows only afterwards. Until then its times are only noted, and its step is added late.
"""

import atexit
import gc
import multiprocessing.util
import sys
import time
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lit_stallwatch._config import LOG_EVERY, Options
from lit_stallwatch._model.steps import StepsFrom
from lit_stallwatch._record.overrides import overrides
from lit_stallwatch._record.signals import SignalErrorsKept, pass_on_signals
from lit_stallwatch._script import ending
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.steps.module_calls import ModuleCalls

if TYPE_CHECKING:
    from lit_stallwatch._record.plain_loop import PlainLoop
    from lit_stallwatch._record.step_parts import StepParts

# After this many batches with no backward pass, or optimizer steps with no batch, none is coming.
_MAX_UNEXPLAINED = 10
_MIN_CALLS_OF_A_LOOP = 3  # a model is often called once or twice only to check its shapes
# Each costs a collection of garbage, and maybe a report. A federated job may change its model many times a second.
_FREE_JOB_CHANGES, _S_FOR_A_JOB_CHANGE = 8, 30


class _Job(NamedTuple):
    model: "weakref.ref[torch.nn.Module]"
    sizes: tuple[int | None, ...]  # of its model, its batches and its pool of workers


@dataclass(slots=True)
class _KnownLoader:
    job: _Job | None = None
    loop: str | None = None  # that its batches have gone to
    is_read_ahead: bool = False


@dataclass(slots=True, eq=False)
class Pass:
    """One pass over a loader."""

    finder: "StepFinder"
    loader: Any
    known: _KnownLoader
    loop: str | None  # that its batches are taken to be for
    batches: int = 0
    has_begun_a_step: bool = False
    last_batch_s: float = 0.0
    # When those of its fetches began that no backward pass has followed yet.
    unexplained_s: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_UNEXPLAINED))


def _job_of(model: torch.nn.Module, loader: Any) -> _Job:
    weights = sum(each.numel() for each in model.parameters() if not isinstance(each, torch.nn.UninitializedParameter))
    return _Job(
        weakref.ref(model), (weights, getattr(loader, "batch_size", None), getattr(loader, "num_workers", None))
    )


class StepFinder:
    def __init__(self, request: Request, modules: ModuleCalls, *, only_training: bool) -> None:
        self.has_fetched = self.has_optimizer = False
        self.parts: StepParts | None = None  # from the first step on
        self._request, self._modules, self._only_training = request, modules, only_training
        self._loaders = WeakIdKeyDictionary()  # by identity, as a loader's class may have its own `__eq__`
        self._steps_from: StepsFrom | None = None  # of training, or of a loop with no loader
        self._job: _Job | None = None  # that the run is of
        self._job_changes = 0
        self._began_s = time.perf_counter() - (time.time() - request.began)  # of the run
        # The step under way.
        self._loop: str | None = None
        self._step_pass: Pass | None = None  # that began it, while that lasts
        self._zipped: list[Pass] = []  # that have given an evaluation step a batch
        self._had_backward = False  # there has been a backward pass since the last fetch
        self._has_no_batch = False  # it began with a backward pass, after its loader had ended
        self._put_off: bool | None = None  # as `begin_fetch` has said, if the fetch under way begins a step
        self._idle_from_s: float | None = None
        # What is not explained yet.
        self._fetched: deque[Pass] = deque(maxlen=_MAX_UNEXPLAINED)  # since the last backward pass
        self._model_evaluates: bool | None = None  # at its first call since the first of those batches
        self._calls_s: dict[int, list[float]] = defaultdict(list)  # by the id of an outermost module
        self._optimizer: int | None = None  # the id of the one whose steps count
        self._other_updates = self._updates_with_batch = 0  # in a row: of other optimizers, and each after a new batch
        self._got_batch = False
        self._batchless_updates_s: list[float] = []
        self._look_for_module_loop()

    @cached_property
    def _run(self) -> "PlainLoop":
        """It is made on first use: many a process imports torch and has no loop."""
        with SignalErrorsKept():
            from lit_stallwatch._record.plain_loop import PlainLoop
            from lit_stallwatch._record.session import Session

        session = Session(Options(**self._request.options), by_step_finder=True)
        session.safely(session.prepare)
        session.prepared_at = self._began_s
        main = getattr(sys.modules["__main__"].__spec__, "name", "__main__")
        folder = str(Path(self._request.folder, "stallwatch"))
        run = PlainLoop(session, LOG_EVERY, None, folder, main.split(".")[0], hooks_torch=False)
        run.claim_thread()
        return run

    def begin_pass(self, loader: Any) -> Pass:
        """The script has asked a loader for an iterator."""
        run, known = self._run, self._loaders.setdefault(loader, _KnownLoader())
        one_pass = Pass(self, loader, known, known.loop)
        if self._loop == one_pass.loop == "train" and self._had_backward and run.one_batch_iterators > 1:
            run.driver.step(run.driver.loop)  # starting the loader is part of each step's fetch
            self._step_pass, self._had_backward, one_pass.has_begun_a_step = one_pass, False, True
        elif one_pass.loop and self._begins_step(one_pass):
            self._leave_step()  # starting its workers is part of no step
        return one_pass

    def begin_fetch(self, one_pass: Pass) -> None:
        self.has_fetched, self._put_off = True, None
        if one_pass.unexplained_s and self._is_evaluated(one_pass):
            self._add_late_evaluation(one_pass)
        now = time.perf_counter()
        if one_pass.loop and self._begins_step(one_pass):
            if one_pass.loop != self._loop or not one_pass.has_begun_a_step:
                self._enter_loop(one_pass.loop, one_pass)
            self._step_pass, self._zipped, one_pass.has_begun_a_step = one_pass, [], True
            self._put_off = self._run.begin_fetch(one_pass.loop, one_pass.batches)
            self._had_backward = False
        if one_pass.loop in (None, "train"):
            one_pass.unexplained_s.append(now)
        else:
            self._zipped.append(one_pass)

    def end_fetch(self, one_pass: Pass, batch: Any) -> None:
        one_pass.batches += 1
        if self._put_off is not None and self._loop:
            self._run.end_fetch(self._loop, batch, put_off=self._put_off)
        if one_pass.loop in (None, "train") and one_pass not in self._fetched:
            self._fetched.append(one_pass)
            # A loader that has been trained on may be evaluated too, so each pass is checked.
            if (one_pass.batches == 1 or not one_pass.loop) and self._run.one_batch_iterators < 2:
                self._watch_for_model()
        one_pass.last_batch_s = time.perf_counter()

    def no_batch(self, one_pass: Pass) -> None:
        """A fetch has ended with the loader's end, or with its failure."""
        if one_pass.batches == 1 and self._put_off is None:  # its one batch was read ahead, and is still to be used
            one_pass.last_batch_s = time.perf_counter()
            return
        if self._put_off is not None and self._loop and self._loop != "train" and one_pass.known.is_read_ahead:
            self._run.end_fetch(self._loop, None, put_off=self._put_off)  # the last batch's work is still to come
            self._run.driver.leave_out()
            one_pass.last_batch_s = 0.0
            return
        if self._put_off is not None:
            self._run.driver.gap(whole=False)
            self._loop, self._idle_from_s = None, time.perf_counter()
        elif self._loop and self._steps_from != "optimizer" and not (self._loop == "train" and self._had_backward):
            self._leave_step(whole=False)  # the shorter of two zipped loaders has ended
        self._forget(one_pass)
        self._run.one_batch_iterators = 0

    def drop_pass(self, one_pass: Pass) -> None:
        """The loop has been left, as by `break`, or one batch was all that the pass was for."""
        run, began_step = self._run, one_pass is self._step_pass
        at_once = run.is_at_once(one_pass.last_batch_s)
        if one_pass.batches == 1 and at_once:  # next(iter(loader)): the step's work is still to come
            self._step_pass = None if began_step else self._step_pass
            if began_step and self._loop == "train":
                run.end_steps(one_batch=True)
            self._look_for_module_loop()
            return
        if self._is_evaluated(one_pass):
            self._add_late_evaluation(one_pass)
        if one_pass is self._step_pass:
            self._leave_step(whole=self._had_backward if self._loop == "train" else not at_once)
            run.one_batch_iterators = 0
        self._forget(one_pass)

    def on_backward(self) -> None:
        if self._steps_from == "module" or (self._had_backward and not self._fetched):
            self._had_backward = True
            return
        misread = self._step_pass
        if misread and self._loop != "train" and misread.batches <= 1 + misread.known.is_read_ahead:
            misread.unexplained_s.append(misread.last_batch_s)  # it was evaluated before, and is trained on now
            self._fetched.append(misread)
            self._leave_step(whole=False)
        latest = self._fetched[-1] if self._fetched else None
        if latest and latest.known.job and not latest.known.loop:
            self._begin_job(latest.known.job)
        began_s = self._idle_from_s
        is_new = self._loop != "train" or (self._had_backward and self._steps_from == "loader")
        while self._fetched:
            one_pass = self._fetched.popleft()
            if one_pass.unexplained_s:
                began_s = one_pass.unexplained_s[0]
            one_pass.loop = one_pass.known.loop = "train"
            one_pass.unexplained_s.clear()
        if latest or self._steps_from:
            self._modules.stop()
            self._steps_from = self._steps_from or "loader"
            if is_new:
                self._add_late_steps("train", [began_s or time.perf_counter()], latest)
                self._has_no_batch = not latest
        self._idle_from_s = self._idle_from_s or time.perf_counter()
        self._got_batch, self._had_backward, self._model_evaluates = self._got_batch or bool(latest), True, None

    def on_new_optimizer(self) -> None:
        self.has_optimizer = True
        self._modules.stop()
        if self._steps_from == "module":
            self._leave_step()
            self._steps_from = None

    def on_update(self, optimizer: Any) -> None:
        if self.parts:
            self.parts.end_update()
        if self._fetched or not self._had_backward:
            self.on_backward()  # gradients may come from `torch.autograd.grad`, or from no backward pass at all
        self._other_updates = 0 if self._optimizer in (None, id(optimizer)) else self._other_updates + 1
        if 0 < self._other_updates <= _MAX_UNEXPLAINED:
            return
        self._optimizer, got_batch, self._got_batch = id(optimizer), self._got_batch, False
        self._updates_with_batch = self._updates_with_batch + 1 if got_batch else 0
        if self._steps_from == "optimizer" and self._updates_with_batch > 1:  # what came before was only a warm-up
            self._take_steps_from("loader")
        elif self._steps_from == "loader":
            # A loader that is read ahead has ended before its last step, and nothing else would end that.
            ends_epoch, self._has_no_batch = self._has_no_batch and self._loop == "train" and not got_batch, False
            if got_batch or ends_epoch:
                self._batchless_updates_s.clear()
            self._batchless_updates_s.append(time.perf_counter())
            if len(self._batchless_updates_s) > _MAX_UNEXPLAINED:
                self._add_late_steps("train", self._batchless_updates_s[:-1])
                self._take_steps_from("optimizer")
            elif ends_epoch:
                self._leave_step()
        elif not self._steps_from:
            self._steps_from = "optimizer"
            self._add_late_steps("train", [self._idle_from_s or time.perf_counter()])
        if self._steps_from == "optimizer":
            self._run.step_without_batch("train")
            self._step_pass, self._had_backward = None, False

    def on_module(self, module: torch.nn.Module) -> None:
        if self._steps_from == "module":
            name = self._loop or "predict"
            if name != "predict":
                name = "train" if module.training or torch.is_grad_enabled() else "validate"
                if name != self._loop:
                    self._enter_loop(name, None)
            self._run.step_without_batch(name)
        elif not self._seeks_module_loop:
            self._model_evaluates = not (module.training and torch.is_grad_enabled())
            self._modules.stop()
            for one_pass in self._fetched:
                one_pass.known.is_read_ahead = len(one_pass.unexplained_s) == 2
                if not (one_pass.known.loop or self._model_evaluates):
                    one_pass.known.job = _job_of(module, one_pass.loader)
        else:
            (calls_s := self._calls_s[id(module)]).append(time.perf_counter())
            if len(calls_s) == _MIN_CALLS_OF_A_LOOP:
                self._steps_from = "module"
                self._fetched.clear()
                self._add_late_steps("train" if self._had_backward else "predict", calls_s)
                self._modules.follow(module)

    def finish(self) -> None:
        self._modules.stop()
        if "_run" in vars(self) and not self._run.is_over:
            if self._loop:
                self._run.driver.leave_out()  # whatever the script did after its last step is in it
                self._leave_step()
            self._run.finish(getattr(sys, "last_value", None))

    def fail(self, error: Exception) -> None:
        self._modules.stop()
        if "_run" in vars(self):
            self._run.session.fail(error)
        else:  # making the session is what failed
            pass_on_signals(error)
            ending.cannot_watch("The loop", error)
            ending.after_failure(self._request)

    def _begin_job(self, job: _Job) -> None:
        """Jobs of the same sizes stay one run: a meta-learner makes a model and a loader for each task."""
        earlier, self._job = self._job, self._job or job
        if not earlier or earlier.sizes == job.sizes or earlier.model() is job.model() or overrides.is_trial:
            return
        if self._job_changes >= _FREE_JOB_CHANGES + (time.time() - self._request.began) / _S_FOR_A_JOB_CHANGE:
            return
        self._job, self._job_changes = _Job(earlier.model, job.sizes), self._job_changes + 1
        gc.collect()  # what torch imports for a process's first optimizer keeps it in a cycle
        if earlier.model() is not None or self._run.driver.loops["train"].steps <= _MAX_UNEXPLAINED:
            return
        self._leave_step()
        self._run.finish(None)
        del self._run
        # The step under way is timed from here, as reporting took a while.
        self._job, self._optimizer = job, None
        self._began_s = self._idle_from_s = time.perf_counter()
        for one_pass in self._fetched:
            one_pass.unexplained_s.clear()

    def _begins_step(self, one_pass: Pass) -> bool:
        if one_pass.loop == "train":
            return self._steps_from == "loader" and (self._loop != "train" or self._had_backward)
        reads_ahead = one_pass.known.is_read_ahead and one_pass.batches == 1
        return self._loop != one_pass.loop or not self._step_pass or (one_pass in self._zipped and not reads_ahead)

    def _is_evaluated(self, one_pass: Pass) -> bool:
        if not one_pass.unexplained_s or (self._only_training and not self._steps_from) or self._steps_from == "module":
            return False
        if len(one_pass.unexplained_s) == _MAX_UNEXPLAINED:  # evaluation may lack `eval()` and `no_grad()`, or a module
            return self._model_evaluates is not None or not torch.is_grad_enabled()
        return bool(self._model_evaluates)

    def _add_late_evaluation(self, one_pass: Pass) -> None:
        name = "validate" if self.has_optimizer or self._steps_from else "predict"
        began_s = list(one_pass.unexplained_s)
        if one_pass.known.is_read_ahead:
            del began_s[1:2]
        for each in [each for each in self._fetched if each.unexplained_s and each.unexplained_s[0] >= began_s[0]]:
            each.loop, each.known.loop = name, each.known.loop or name  # with those that are zipped with it
            self._zipped.append(each)
            self._forget(each)
        self._add_late_steps(name, began_s, one_pass)

    def _add_late_steps(self, name: str, began_s: list[float], one_pass: Pass | None = None) -> None:
        """The last of them goes on."""
        steps_ms = [(end - start) * 1e3 for start, end in pairwise([*began_s, time.perf_counter()])]
        is_first, self._seeks_module_loop = not self._run.session.output, False
        self._modules.stop()
        self._run.take_back(sum(steps_ms))
        self._enter_loop(name, one_pass)
        self._run.add_late_steps(name, steps_ms)
        self._step_pass = one_pass
        if one_pass:
            one_pass.has_begun_a_step = True
        if is_first:
            atexit.register(self.finish)
            if multiprocessing.parent_process():  # a forked process runs no `atexit`
                multiprocessing.util.Finalize(None, self.finish, exitpriority=sys.maxsize)

    def _enter_loop(self, name: str, one_pass: Pass | None) -> None:
        self._leave_step()
        steps_from = self._steps_from if self._steps_from and name == "train" else "loader" if one_pass else "module"
        begins_epoch = one_pass is not None and not one_pass.has_begun_a_step
        self._run.enter_loop(name, one_pass.loader if one_pass else None, steps_from, begins_epoch=begins_epoch)
        self._loop, self.parts = name, self._run.parts

    def _leave_step(self, *, whole: bool | None = None) -> None:
        if not self._loop:
            return
        if whole is None:
            by_update = self._steps_from == "optimizer"  # such a step ends only with the next update
            whole = self._loop != "train" or self._steps_from == "module" or (self._had_backward and not by_update)
        self._run.driver.gap(whole=whole)
        self._had_backward &= self._loop == "train" and whole
        self._loop, self._step_pass, self._idle_from_s = None, None, time.perf_counter()

    def _take_steps_from(self, steps_from: StepsFrom) -> None:
        self._steps_from, self._batchless_updates_s = steps_from, []
        self._run.describe("train", steps_from=steps_from)

    def _forget(self, one_pass: Pass) -> None:
        one_pass.unexplained_s.clear()
        if one_pass in self._fetched:
            self._fetched.remove(one_pass)
        if one_pass is self._step_pass:
            self._step_pass = None
        if not self._fetched:
            self._model_evaluates = None
            self._look_for_module_loop()

    def _watch_for_model(self) -> None:
        if self._steps_from != "module":
            self._model_evaluates, self._seeks_module_loop = None, False
            self._modules.watch_all()

    def _look_for_module_loop(self) -> None:
        """Only in a script that has shown no other kind of step, nor any sign that it trains."""
        has_steps = "_run" in vars(self) and self._run.session.output
        self._seeks_module_loop = not (self._only_training or self.has_optimizer or has_steps)
        if self._seeks_module_loop:
            self._modules.watch_all()
        elif self._steps_from != "module":
            self._modules.stop()
