"""Switches off clients that `network` can't serve: they send from other code than Python's, or need a real answer."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from lit_stallwatch._script.request import Request
from lit_stallwatch._torch.patches import patch

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_XET": "1",
}
# A script's own arguments win over the variables.
_OFFLINE_ARGUMENTS = {
    "wandb:init": {"mode": "disabled"},
    "swanlab:init": {"mode": "disabled"},
    "trackio:init": {"space_id": None},
    "comet_ml:Experiment.__init__": {"disabled": True},
    "comet_ml:ExistingExperiment.__init__": {"disabled": True},
    "comet_ml:start": {"online": False},
}
_SKIPPED = ("mlflow:set_tracking_uri", "mlflow:tracking.set_tracking_uri")
# Before version 1, the Hub's client reads these in the result of a commit.
_NO_COMMIT = SimpleNamespace(
    commit_url="stallwatch/held-back/commit/0", commit_message="", commit_description="", oid="0", pr_url=None
)


def switch_off(request: Request, refuse: Callable[[str], NoReturn]) -> None:
    set_variables(request)
    for name, keywords in _OFFLINE_ARGUMENTS.items():
        patch(name, lambda start, *args, _off=keywords, **kwargs: start(*args, **kwargs | _off))
    patch("mlflow:MlflowClient.__init__", lambda init, client, *_, **__: init(client, _store(request), _store(request)))
    for name in _SKIPPED:
        patch(name, lambda *_, **__: None)
    patch("huggingface_hub.hf_api:HfApi.create_commit", lambda *_, **__: _NO_COMMIT)
    for name in ("litlogger:Experiment", "litlogger:init"):  # it has no way to stay offline
        patch(name, _accept_anything)
    for name in ("wandb:sweep", "wandb:agent"):
        patch(name, lambda *_, **__: refuse("it would take part in a W&B sweep. Give it one set of values."))


def set_variables(request: Request) -> None:
    os.environ.update(_VARIABLES, MLFLOW_TRACKING_URI=_store(request), WANDB_DIR=request.scratch)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name what the scratch store doesn't have
        os.environ.pop(name, None)


def _store(request: Request) -> str:
    return Path(request.scratch, "mlruns").as_uri()


def _accept_anything(*_: Any, **__: Any) -> Any:
    from unittest.mock import MagicMock

    return MagicMock()
