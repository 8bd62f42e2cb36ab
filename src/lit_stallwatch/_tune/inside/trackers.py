"""Keeps a trial from opening a run on an experiment tracker."""

import os
from functools import wraps
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}


def switch_off(scratch: str) -> None:
    store = Path(scratch, "mlruns").as_uri()
    os.environ.update(_VARIABLES, MLFLOW_TRACKING_URI=store, WANDB_DIR=scratch)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name what the scratch store doesn't have
        os.environ.pop(name, None)
    # A script's own arguments win over the variables.
    register_post_import_hook(_disable_wandb, "wandb")
    register_post_import_hook(lambda mlflow: _divert_mlflow(mlflow, store), "mlflow")


def _disable_wandb(wandb: Any) -> None:
    if init := getattr(wandb, "init", None):  # a folder of old runs is importable too
        wandb.init = wraps(init)(lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"}))


def _divert_mlflow(mlflow: Any, store: str) -> None:
    if not hasattr(mlflow, "MlflowClient"):
        return
    init = mlflow.MlflowClient.__init__
    mlflow.MlflowClient.__init__ = lambda client, *_, **__: init(client, store, store)
    mlflow.set_tracking_uri = mlflow.tracking.set_tracking_uri = lambda *_, **__: None
