"""Tells the parts of a Lightning step apart, and finds the lines behind Lightning's own syncs.

Hooks can't tell a fetch from a copy, but the regions that Lightning reports to its profiler can. So the methods
of the trainer's own profiler are shadowed, and each region's name is read as a part of the step.
"""

import inspect
import re
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, cast

from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.probe import AfterStep, LoopState
from lit_stallwatch._record.session import Session
from lit_stallwatch._torch import lightning_internals
from lit_stallwatch._torch.lightning_internals import is_empty_hook
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._torch.versions import is_a

_NAME = re.compile(r"(?:\[(\w+)\](.*)\.)?(\w+)", re.DOTALL)
_PARTS: dict[tuple[str | None, str], Part] = {
    **{("Strategy", f"{loop}_step"): Part.FORWARD for loop in ("training", "validation", "test", "predict")},
    ("Strategy", "backward"): Part.BACKWARD,
    ("LightningModule", "optimizer_step"): Part.OPTIMIZER,
    ("LightningModule", "lr_scheduler_step"): Part.OPTIMIZER,
    (None, "optimizer_step"): Part.OPTIMIZER,
    (None, "save_checkpoint"): Part.CHECKPOINT,
}
_ENDS_STEPS = re.compile(r"on_\w+_epoch_end|on_(train|validation|test|predict)_end|on_validation_(start|model_\w+)")
_NOT_THE_USERS = ("lit_stallwatch.", "lightning.", "pytorch_lightning.")
_OTHER, _DATA_WAIT = int(Part.OTHER), int(Part.DATA_WAIT)


class _Nothing:
    """Entered twenty times a step, so its methods are a builtin that takes anything and gives a false value."""

    __enter__ = __exit__ = "".format


_NOTHING = cast(AbstractContextManager[Any], _Nothing())


class _Span:
    """A region that does something more as it is entered."""

    def __init__(self, enter: Callable[[], Any], region: AbstractContextManager[Any]) -> None:
        self._enter, self._region = enter, region

    def __enter__(self) -> None:
        self._enter()
        self._region.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._region.__exit__(kind, error, traceback)


class _ByName(dict[str, AbstractContextManager[Any]]):
    """Stands in for a profiler's `profile`, at the speed of a dictionary. A copy of the profiler gets its own back."""

    __call__ = dict.__getitem__

    def __init__(self, profiler: Any, make: Callable[[str], AbstractContextManager[Any]]) -> None:
        self._profiler, self._make = profiler, make

    def __missing__(self, name: str) -> AbstractContextManager[Any]:
        region = self[name] = self._make(name)
        return region

    def __reduce__(self) -> Any:
        return getattr, (self._profiler, "profile")


class Regions:
    """Forwards the regions that one Trainer reports to the step driver."""

    def __init__(self, trainer: Any, session: Session, ours: Any) -> None:
        self.in_batch = False  # a step has begun, and its batch has not ended
        self.backward = session.driver.region(Part.BACKWARD)
        self._trainer, self._driver, self._ours = trainer, session.driver, ours
        self._fetch = session.driver.region(Part.DATA_WAIT)
        self.loop: LoopState | None = None  # of the coming steps
        self._logger_step = lightning_internals.logger_step_reader(trainer)
        self._has_batch = False
        self._thread = threading.get_ident()
        self._regions = _ByName(trainer.profiler, lambda name: session.safely(self._read, name) or _NOTHING)

        profiler, patches = trainer.profiler, session.patches
        self._start, self._stop = profiler.start, profiler.stop
        patches.shadow(profiler, "start", self._on_start)
        patches.shadow(profiler, "stop", self._on_stop)
        if type(profiler).__name__ == "PassThroughProfiler":
            # Its own `profile` is a generator that does nothing. Skipping that pays for much of our cost.
            patches.set(profiler, "profile", self._regions)
        # Lightning skips a hook that can't be called, which saves a few microseconds for each.
        unused = ["on_before_zero_grad", "on_before_optimizer_step"]
        if trainer.lightning_module.automatic_optimization:
            unused += ["on_before_backward", "on_after_backward"]
        for hook in unused:
            if getattr(type(ours), hook).__module__.startswith(_NOT_THE_USERS):
                patches.set(ours, hook, None)
        for logger in trainer.loggers:
            region = session.driver.region(Part.LOGGING, type(logger).__name__)
            for method in ("log_metrics", "save"):
                patches.shadow(logger, method, self._timed(getattr(logger, method), region))

    def batch_started(self) -> None:
        if not self.in_batch:
            self._ensure_step()
        self._has_batch = True

    def batch_ended(self) -> None:
        self.in_batch, self._has_batch = False, True

    def _ensure_step(self, slot: int = _OTHER) -> None:
        if not self.in_batch:
            self.in_batch, self._has_batch = True, False
            training = self.loop and self.loop.entry.name == "train"  # then the step axis is that of its loggers
            self._driver.step(self.loop, self._logger_step() if training else None, slot)

    def _end_steps(self, then: AfterStep) -> None:
        self._driver.gap(then, whole=self._has_batch)
        self.in_batch = False

    def _on_start(self, name: str) -> None:
        self._start(name)
        if not name.endswith("_next"):
            self._regions[name].__enter__()
        elif self.in_batch or self.loop is None or self.loop.starts_workers:
            self._fetch.__enter__()
        else:
            self._ensure_step(_DATA_WAIT)

    def _on_stop(self, name: str) -> None:
        (self._fetch if name.endswith("_next") else self._regions[name]).__exit__(None, None, None)
        self._stop(name)

    def _timed(self, method: Callable[..., Any], region: AbstractContextManager[Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            ours = args and isinstance(args[0], dict) and str(next(iter(args[0]), "")).startswith("stallwatch/")
            with region if threading.get_ident() == self._thread and not ours else _NOTHING:
                return method(*args, **kwargs)

        return timed

    def _read(self, name: str) -> AbstractContextManager[Any]:
        match = _NAME.fullmatch(name)
        if not match or not self._driver.stage:
            return _NOTHING
        kind, owner, hook = match.groups()
        if (kind, hook) in _PARTS:
            return self._driver.region(_PARTS[kind, hook])
        if hook == "batch_to_device":
            return _Span(self._ensure_step, self._driver.region(Part.TRANSFER))
        if hook == "on_save_checkpoint":
            return _NOTHING  # it is part of the checkpoint
        region = self._hook_region(kind, owner, hook)
        if _ENDS_STEPS.fullmatch(hook):
            # A window goes on into the next epoch, unless it would trace code of the user's, which may run for long.
            then = (
                AfterStep.SHORT_GAP if hook == "on_train_epoch_end" and not self._has_epoch_hooks() else AfterStep.GAP
            )
            return _Span(lambda: self._end_steps(then), region)
        return region

    def _has_epoch_hooks(self) -> bool:
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        hooks = [getattr(owner, f"on_train_epoch_{end}") for owner in owners for end in ("start", "end")]
        return not all(str(getattr(hook, "__module__", "")).startswith(_NOT_THE_USERS) for hook in hooks)

    def _hook_region(self, kind: str | None, owner: str, hook: str) -> AbstractContextManager[Any]:
        """A hook that does nothing is not worth timing."""
        if kind == "Callback":
            callback = next((each for each in self._trainer.callbacks if each.state_key == owner), None)
            if callback is None or callback is self._ours or is_empty_hook(callback, hook):
                return _NOTHING
            part = Part.CHECKPOINT if is_a(callback, "Checkpoint") else Part.CALLBACKS
            return self._driver.region(part, type(callback).__name__)
        if kind in ("LightningModule", "LightningDataModule") and hook.startswith("on_"):
            holder = self._trainer.lightning_module if kind == "LightningModule" else self._trainer.datamodule
            if not is_empty_hook(holder, hook):
                part = Part.TRANSFER if hook.endswith("_batch_transfer") else Part.CALLBACKS
                return self._driver.region(part, f"{owner}.{hook}")
        return _NOTHING


class LoggedLines:
    """Leads the syncs that Lightning makes on the user's behalf back to the line that asked for them."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._patches = Patches()
        self._lines: dict[str, CallSite] = {}
        self._written: CallSite | None = None  # of a value that goes to the logger at each write

    def follow(self, on: bool) -> None:
        self._patches.close()
        if on:
            lightning_internals.follow_logging(self._patches, self._trainer, self._on_log)

    def resolve(self, library: list[FrameType]) -> CallSite | None:
        for frame in library:
            if (value := lightning_internals.logged_value_being_read(frame)) is not None:
                return self._lines.get(lightning_internals.name_of_logged(value))
            if lightning_internals.writes_to_loggers(frame):
                return self._written
            if frame.f_code.co_name == "batch_to_device" and not self._trainer.sanity_checking:
                return self._loader_line()
        return None

    def _on_log(self, logged: Any, key: str) -> None:
        if key not in self._lines:
            self._session.safely(self._remember, logged, key, sys._getframe())

    def _remember(self, logged: Any, key: str, frame: FrameType) -> None:
        line = self._session.sites.user_line(frame)
        self._lines[key] = self._lines[lightning_internals.name_of_logged(logged[key])] = line
        if lightning_internals.goes_to_logger_each_step(logged[key]):
            self._written = self._written or line

    def _loader_line(self) -> CallSite | None:
        """The hook that makes the running loop's loader, if it is one of the user's."""
        hook = lightning_internals.loader_hook(self._trainer)
        code = getattr(inspect.unwrap(hook), "__code__", None) if hook else None
        if not code or str(getattr(hook, "__module__", "")).startswith(_NOT_THE_USERS):
            return None
        return self._session.sites.line_at(code, code.co_firstlineno)
