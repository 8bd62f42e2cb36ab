"""The Lightning callback."""

import math
import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from typing_extensions import Unpack

from lit_stallwatch._adapters.adapter import Adapter, takes_options
from lit_stallwatch._adapters.lightning_regions import LoggedLines, Regions
from lit_stallwatch._config import LOG_EVERY, OptionArguments, switched_off
from lit_stallwatch._model.journal import TrainerFacts
from lit_stallwatch._model.report import Results
from lit_stallwatch._record.device import describe_loader
from lit_stallwatch._record.schedule import LoopPlan
from lit_stallwatch._report.report import Report
from lit_stallwatch._store.results import parse_report
from lit_stallwatch._torch.lightning_internals import batches_begun_in_epoch, loaders_of
from lit_stallwatch._torch.versions import callback_bases, is_a


class StallWatch(Adapter, *callback_bases()):  # type: ignore[misc]
    """Finds the lines that stall a Lightning job, and what fixing each would save.

    Args:
        wait: Steps before a window's warm-up, as in `torch.profiler.schedule`.
        warmup: Steps for which the profiler runs without keeping anything.
        active: Steps that a window traces. 0 turns the profiler off.
        repeat: Windows in each loop. 0 repeats them until the run ends.
        dirpath: Where files go. By default, `stallwatch/` in the trainer's log folder.
        min_saving: The share of the run that a fix must save to be worth a warning.
        trace_ranks: The ranks that open windows, or "all". Every rank is timed.
        simulate_gpu: With no GPU, report all that would block on one. It can change which kernels run.
        all_loggers: Send the scalars to the job's other loggers too, and the findings to W&B and MLflow.
    """

    __module__ = "lit_stallwatch"  # the path under which it is pickled
    _NOT_COPIED = ("_regions", "_trainer", "on_")

    @takes_options
    def __init__(self, **options: Unpack[OptionArguments]) -> None:
        super().__init__(**options)
        # A spawned rank works on a copy of this object. It leaves word here of where its report is.
        self._home, self._forwarding = os.getpid(), f"{tempfile.gettempdir()}/stallwatch-{uuid.uuid4().hex}"
        weakref.finalize(self, _remove_in, self._home, Path(self._forwarding))

    def report(self) -> Report:
        if not self._session.output and (note := Path(self._forwarding)).exists():
            files, path = fsspec.core.url_to_fs(os.fsdecode(note.read_bytes()))
            return Report((parse_report(files.cat_file(path), path) if files.exists(path) else None) or Results())
        return super().report()

    def _reset(self) -> None:
        super()._reset()
        self._regions: Regions | None = None
        self._trainer: weakref.ref[Any] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not self._is_busy_with_another(trainer):
            self._session.safely(self._session.prepare)

    # The stage starts here and not in `setup`, which the Tuner calls too, for runs that it hides from callbacks.
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "train")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._session.safely(self._begin_epoch, trainer, "train")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._start(trainer, "validate")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watches(trainer) and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._session.safely(self._begin_epoch, trainer, "train", resumed=True)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, "predict")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if regions := self._watches(trainer):
            regions.batch_started()
            if self._driver.wants_batch:
                self._driver.batch_ready(batch, lambda: [pl_module, *trainer.optimizers], [pl_module.device])

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if regions := self._watches(trainer):
            regions.batch_ended()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    # `manual_backward` has no profiler region.
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if not pl_module.automatic_optimization and (regions := self._watches(trainer)):
            regions.backward.__enter__()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if not pl_module.automatic_optimization and (regions := self._watches(trainer)):
            regions.backward.__exit__(None, None, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if not self._is_busy_with_another(trainer):
            self._stop(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not self._is_busy_with_another(trainer):
            self._stop()

    def _watches(self, trainer: Any) -> Regions | None:
        return self._regions if self._trainer and self._trainer() is trainer else None

    def _is_busy_with_another(self, trainer: Any) -> bool:
        """Trainers in threads may share one list of callbacks. The first to start is watched."""
        other = self._trainer() if self._trainer and self._regions else None
        return other is not None and other is not trainer and other.state.status == "running"

    def _stop(self, error: BaseException | None = None, *, hurried: bool = False) -> None:
        regions, self._regions = self._regions, None
        self._session.stop(error, whole=not (regions and regions.in_batch), hurried=hurried)

    def _start(self, trainer: Any, loop: str) -> None:
        if self._is_busy_with_another(trainer):
            return
        if self._regions and (loop == "train" or not self._watches(trainer)):
            self._stop(hurried=True)  # another callback's hook has raised, and kept the last stage's end from us
        if not self._regions and not switched_off():
            coming = {"train", "validate"} if loop == "train" else {loop}
            if self._trainer is None or self._trainer() is not trainer or coming & self._driver.loops.keys():
                earlier = self._session
                self._reset()
                self._session.safely(earlier.hand_over, self._session)
            self._trainer = weakref.ref(trainer)
            self._session.safely(self._attach, trainer)
        if loop != "train":
            self._session.safely(self._begin_epoch, trainer, loop)

    def _attach(self, trainer: Any) -> None:
        session = self._session
        if any(other is not self and getattr(other, "_regions", None) for other in trainer.callbacks):
            raise RuntimeError("this Trainer already has a StallWatch")
        boards = [logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]
        others = [logger for logger in trainer.loggers if not is_a(logger, "TensorBoardLogger")]
        writer = boards[0].experiment if boards and trainer.is_global_zero else None
        every, device = trainer.log_every_n_steps or LOG_EVERY, trainer.strategy.root_device
        session.start(_default_folder(trainer), device, every, writer, others)
        if os.getpid() != self._home and trainer.is_global_zero and (output := session.output):
            with suppress(OSError):  # on another machine, where nobody will look
                folder = output.location if output.mirror else output.folder.path
                Path(self._forwarding).write_bytes(os.fsencode(f"{folder}/{output.folder.report.name}"))
        session.sites.adopt([trainer.lightning_module, trainer.datamodule])
        session.sites.mark_start()
        session.sites.resolver = LoggedLines(trainer, session)
        self._regions = Regions(trainer, session, self)

    def _begin_epoch(self, trainer: Any, name: str, *, resumed: bool = False) -> None:
        if regions := self._watches(trainer):
            loop = self._driver.begin_epoch(
                name,
                lambda done: _plan(trainer, name, done, resumed),
                resumed=resumed,
                precision=str(trainer.precision),
                loader=describe_loader(loaders_of(trainer, name)),
                framework="lightning",
                steps_from="trainer",
                trainer=_facts_of(trainer),
            )
            regions.loop = loop


def _remove_in(process: int, path: Path) -> None:
    if os.getpid() == process:
        path.unlink(missing_ok=True)


def _facts_of(trainer: Any) -> TrainerFacts:
    accumulates_later = any(is_a(each, "GradientAccumulationScheduler") for each in trainer.callbacks)
    return TrainerFacts(
        clips=bool(trainer.gradient_clip_val),
        accumulates=trainer.accumulate_grad_batches > 1 or accumulates_later,
        may_resume=bool(trainer.ckpt_path) or "SLURM_JOB_ID" in os.environ,  # a requeued job resumes unasked
    )


def _default_folder(trainer: Any) -> str:
    # As `trainer.log_dir`, which is a collective.
    first = trainer.loggers[0] if trainer.loggers else None
    versioned = is_a(first, "TensorBoardLogger") or is_a(first, "CSVLogger")
    folder = getattr(first, "log_dir" if versioned else "save_dir", None) or trainer.default_root_dir
    return f"{os.fspath(folder).rstrip('/')}/stallwatch"


def _plan(trainer: Any, name: str, done: int, resumed: bool) -> LoopPlan:
    other_profiler = is_a(trainer.profiler, "PyTorchProfiler")
    if name != "train":
        batches = sum(getattr(trainer, f"num_{'val' if name == 'validate' else name}_batches"))
        return LoopPlan(end=done + int(batches) if math.isfinite(batches) else None, other_profiler=other_profiler)
    cycle, per_epoch = trainer.accumulate_grad_batches, trainer.num_training_batches
    gone = batches_begun_in_epoch(trainer) if resumed or trainer.ckpt_path else 0
    gone = gone if resumed or gone < per_epoch else 0
    left = math.inf
    if trainer.max_epochs not in (None, -1):
        left = (trainer.max_epochs - trainer.current_epoch) * per_epoch - gone
    if trainer.max_steps != -1:
        left = min(left, (trainer.max_steps - trainer.global_step) * cycle // max(len(trainer.optimizers), 1))
    every = trainer.val_check_batch if trainer.enable_validation else None
    to_validation = every - gone % every if every and math.isfinite(every) else None
    end = done + int(left) if 0 < left < math.inf else None
    return LoopPlan(end, done + int(to_validation) if to_validation else None, cycle, other_profiler=other_profiler)
