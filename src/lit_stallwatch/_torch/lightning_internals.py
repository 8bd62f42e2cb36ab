"""Every private Lightning call. tests/torch/test_internals.py notices when one of them changes."""

from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from lit_stallwatch._torch.patches import Patches, patch


def add_to_every_trainer(namespace: ModuleType, callback_for: Callable[[list[Any]], Any]) -> None:
    """As each stage begins, `callback_for` is given its callbacks, the model's own too, and may give one more."""

    def attach_ours_too(attach: Callable[[Any], None], connector: Any) -> None:
        attach(connector)
        if callback := callback_for(connector.trainer.callbacks):
            connector.trainer.callbacks = connector._reorder_callbacks([*connector.trainer.callbacks, callback])

    module = f"{namespace.__name__}.trainer.connectors.callback_connector"
    patch(f"{module}:_CallbackConnector._attach_model_callbacks", attach_ours_too)


def end_epochs_early(is_last: Callable[[], bool]) -> None:
    """Lightning goes by a loader's length. This makes it end an epoch in full after a batch that `is_last`."""

    def after_fetch(note: Callable[[Any], None], loop: Any) -> None:
        note(loop)
        if is_last():
            fetcher = loop.trainer.fit_loop._data_fetcher
            fetcher.length = loop.trainer.val_check_batch = fetcher.fetched + 1

    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        patch(f"{namespace}.loops.training_epoch_loop:_TrainingEpochLoop._on_after_fetch", after_fetch)


def loaders_of(trainer: Any, name: str) -> list[Any]:
    loop = trainer.fit_loop if name == "train" else trainer._active_loop
    return list(loop._combined_loader.flattened) if loop._combined_loader is not None else []


def loader_hook(trainer: Any) -> Any:
    """The method that makes the running loop's loader, or None where the Trainer was given the loader itself."""
    source = (trainer.fit_loop if trainer.training else trainer._active_loop)._data_source
    return getattr(source.instance, source.name, None) if source.is_module() else None


def logger_step_reader(trainer: Any) -> Callable[[], int]:
    """Gives the training's place on its loggers' step axis, and runs no Python code to do so."""
    return partial(getattr, trainer.fit_loop.epoch_loop, "_batches_that_stepped")


def batches_begun_in_epoch(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def is_empty_hook(owner: Any, hook: str) -> bool:
    """Whether it is the one that a callback or a module inherits, which does nothing."""
    home = getattr(getattr(owner, hook, None), "__module__", None) or ""
    return home.endswith((".callbacks.callback", ".core.hooks"))


def follow_logging(patches: Patches, trainer: Any, on_log: Callable[[Any, str], None]) -> None:
    """`on_log` is given Lightning's table of logged values and a key, at each `self.log`."""

    def update_metrics(update: Callable[..., Any], results: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        on_log(results, key)
        return update(results, key, *args, **kwargs)

    # It runs with the compiler off, where a shadow of `self.log` would be traced.
    patches.around(type(trainer.fit_loop.epoch_loop._results), "update_metrics", update_metrics)


def name_of_logged(value: Any) -> str:
    """For an entry of that table. It is the same for each of a loop's loaders, which its key is not."""
    return f"{value.meta.fx}.{value.meta.name}"


def goes_to_logger_each_step(value: Any) -> bool:
    return bool(value.meta.logger and value.meta.on_step)


def logged_value_being_read(frame: FrameType) -> Any:
    return frame.f_locals.get("result_metric") if frame.f_code.co_name == "metrics" else None


def writes_to_loggers(frame: FrameType) -> bool:
    return frame.f_code.co_name == "log_metrics" and frame.f_code.co_filename.endswith("logger_connector.py")
