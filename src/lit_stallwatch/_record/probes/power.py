"""How near a GPU runs to its power limit, which says whether it could keep its clock if it were busier."""

import math
import time
from typing import Any

import numpy as np
import torch

from lit_stallwatch._model.steps import POWER, Array
from lit_stallwatch._record.probe import EARLY_STEPS, LoopState, Probe, Stage
from lit_stallwatch._record.signals import pass_on_signals
from lit_stallwatch._record.timer import TimedRows

_MAX_SHARE_OF_TIME = 0.01


class PowerProbe(Probe):
    """Reads the power for the steps near a window."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._meter = PowerMeter(stage.device) if stage.events and stage.options.traces(stage.output.rank) else None
        self._early = False

    def step(self, loop: LoopState) -> None:
        self._early = loop.steps < EARLY_STEPS  # which hold those against which the first window is calibrated

    def drain(self, rows: TimedRows) -> None:
        if self._meter and (self._early or self.stage.window):
            rows.values[:, POWER] = self._meter.shares(rows.edges)


class PowerMeter:
    """Reads the samples that the driver keeps anyway: one for each 20 ms of the last two seconds or so."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle: Any = None
        self._read_from = 0.0

    def shares(self, edges: Array) -> Array:
        """The mean share of the limit between each two times of `perf_counter`, or 0 where that is not known."""
        unknown = np.zeros(len(edges) - 1)
        if time.perf_counter() < self._read_from:
            return unknown
        try:
            times, shares = self._read()
            energy = np.r_[0, np.cumsum(np.diff(times) * shares[1:])]
            used = np.diff(np.interp(edges, times, energy, left=np.nan, right=np.nan))
        except Exception as error:  # no NVIDIA driver, a MIG slice, or a GPU with no sensor
            pass_on_signals(error)
            self._read_from = math.inf
            return unknown
        return np.nan_to_num(used / np.maximum(np.diff(edges), 1e-9))

    def _read(self) -> tuple[Array, Array]:
        import pynvml

        if self._handle is None:
            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(self._device).uuid
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        began = time.perf_counter()
        limit = pynvml.nvmlDeviceGetEnforcedPowerLimit(self._handle)
        _, samples = pynvml.nvmlDeviceGetSamples(self._handle, pynvml.NVML_TOTAL_POWER_SAMPLES, 0)
        now = time.perf_counter()
        self._read_from = began + (now - began) / _MAX_SHARE_OF_TIME
        found = np.array(sorted((each.timeStamp / 1e6, each.sampleValue.uiVal / limit) for each in samples))
        return found[:, 0] - time.time() + now, found[:, 1]
