"""Notes the switches that a job runs with, once for each window, and keeps the user's files that set any."""

import importlib.util
import os
import re
import threading

import torch

from lit_stallwatch._model.settings import Settings, SettingSources
from lit_stallwatch._record.cores import cores_per_rank
from lit_stallwatch._record.device import idle_gpu
from lit_stallwatch._record.probe import LoopState, NextCall, Probe, Stage
from lit_stallwatch._record.sampling.stacks import stack_of
from lit_stallwatch._record.source_search import users_files

_MAKES_A_SETTING = re.compile(
    r"Trainer\(|TrainingArguments\(|\b(Adam|AdamW|SGD)\(|detect_anomaly|CUDA_LAUNCH_BLOCKING|cudnn\.(benchmark|determin)"
    r"|use_deterministic_algorithms|set_num_threads|matmul_precision|allow_tf32|fp32_precision|attn_implementation"
)
_MOST_FILES = 8  # a limit on what the journal holds. The files of the running code come first


class SettingsProbe(Probe):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._window: object = None
        self._kept_sources = False

    def step(self, loop: LoopState) -> NextCall:
        stage = self.stage
        if stage.window and stage.window is not self._window and stage.options.traces(stage.output.rank):
            self._window = stage.window
            stage.output.add(self._settings(loop))
            if not self._kept_sources:
                self._kept_sources = True
                stage.output.add(SettingSources(self._sources()))
        return NextCall()

    def _settings(self, loop: LoopState) -> Settings:
        backends, device = torch.backends, self.stage.device
        # Reading `allow_tf32` raises once the newer `fp32_precision` has been set.
        precision = getattr(backends.cuda.matmul, "fp32_precision", None)
        return Settings(
            loop.entry.name,
            launch_blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            tf32=backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32",
            cudnn_benchmark=backends.cudnn.enabled and backends.cudnn.benchmark,
            deterministic=torch.are_deterministic_algorithms_enabled() or backends.cudnn.deterministic,
            threads=torch.get_num_threads(),
            cores=cores_per_rank(*self.stage.output.count_ranks()),
            idle_gpu=idle_gpu() if device.type == "cpu" else None,
            compiles=device.type == "cuda" and importlib.util.find_spec("triton") is not None,
        )

    def _sources(self) -> dict[str, str]:
        sites = self.stage.sites
        running = [line.file for line in stack_of(threading.get_ident()) if sites.is_users(line.module, line.file)]
        texts = (sites.source_of(file) for file in dict.fromkeys([*running, *users_files(sites)]))
        found = [(name, text) for name, text in texts if text and _MAKES_A_SETTING.search(text)]
        return dict(found[:_MOST_FILES])
