"""Notes the switches and optimizers that a job runs with, once for each window, and keeps the user's files."""

import importlib.util
import os
import threading
from typing import Any

import torch
from msgspec.structs import replace
from torch.optim.optimizer import register_optimizer_step_post_hook

from lit_stallwatch._model.settings import OptimizerFacts, Settings
from lit_stallwatch._record.cores import cores_per_rank
from lit_stallwatch._record.device import idle_gpu
from lit_stallwatch._record.optimizers import describe_optimizer
from lit_stallwatch._record.probe import LoopState, Probe, Stage
from lit_stallwatch._record.users_sources import users_sources
from lit_stallwatch._torch import versions

_OPTIMIZER_HOOK_STEPS = 1024  # the hook adds microseconds to every step, so it is removed after these
_MAX_OPTIMIZERS = 32


class SettingsProbe(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._window: object = None
        self._written: Settings | None = None
        self._kept_sources = False
        self._optimizers: dict[int, OptimizerFacts] = {}  # by id
        self._is_traced = stage.options.traces(stage.output.rank)
        self._hook = register_optimizer_step_post_hook(self._after_update) if self._is_traced else None

    def step(self, loop: LoopState) -> None:
        stage = self.stage
        if stage.window and stage.window is not self._window and self._is_traced:
            self._window, self._written = stage.window, self._settings(loop)
            stage.output.add(self._written)
            self._keep_sources()
        if self._written and self._optimizers and loop.steps > _OPTIMIZER_HOOK_STEPS:
            self.close()

    def save(self) -> None:
        optimizers = tuple(self._optimizers.values())
        if self._written and self._written.optimizers != optimizers:  # one has stepped since the window opened
            self._written = replace(self._written, optimizers=optimizers)
            self.stage.output.add(self._written)
        if self.stage.sites.sources:  # a sync's edit must suit the other files, in a run with no window too
            self._keep_sources()

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling() or id(optimizer) in self._optimizers:
            return
        if threading.get_ident() == self.stage.thread and len(self._optimizers) < _MAX_OPTIMIZERS:
            if facts := self.stage.safely(describe_optimizer, optimizer):
                self._optimizers[id(optimizer)] = facts

    def _keep_sources(self) -> None:
        if not self._kept_sources:
            self._kept_sources = True
            self.stage.output.add(users_sources(self.stage.sites))

    def _settings(self, loop: LoopState) -> Settings:
        backends, device = torch.backends, self.stage.device
        return Settings(
            loop.entry.name,
            launch_blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            tf32=versions.uses_tf32(backends.cuda.matmul),
            cudnn_benchmark=backends.cudnn.enabled and backends.cudnn.benchmark,
            deterministic=torch.are_deterministic_algorithms_enabled() or backends.cudnn.deterministic,
            threads=torch.get_num_threads(),
            cores=cores_per_rank(*self.stage.output.count_ranks()),
            idle_gpu=idle_gpu() if device.type == "cpu" else None,
            compiles=device.type == "cuda" and importlib.util.find_spec("triton") is not None,
            full_precision=_switch_for_full_precision(),
            optimizers=tuple(self._optimizers.values()),
        )


def _switch_for_full_precision() -> str | None:
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "NVIDIA_TF32_OVERRIDE=0"
    if versions.asks_for_ieee_precision():
        return 'an fp32_precision of "ieee"'
    return None if versions.uses_tf32(torch.backends.cudnn, "conv") else "cudnn.allow_tf32 = False"
