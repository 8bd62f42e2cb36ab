"""Reading a GPU's power, with a made-up driver."""

import time
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
import torch

from lit_stallwatch._record.probes.power import PowerMeter


def test_each_stretch_gets_its_mean_and_one_that_the_samples_miss_is_unknown(monkeypatch):
    def samples(handle, kind, since):
        """350 W until a second ago, and 700 W since."""
        now = time.time()
        return None, [
            SimpleNamespace(timeStamp=(now - ago) * 1e6, sampleValue=SimpleNamespace(uiVal=700e3 / (1 + (ago >= 1))))
            for ago in np.arange(0, 2.4, 0.02)
        ]

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-1": "handle"}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetEnforcedPowerLimit", {"handle": 700e3}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetSamples", samples)

    shares = PowerMeter(torch.device("cuda")).shares(time.perf_counter() - np.array([5, 2, 1.5, 0.5, 0.3, -1]))

    assert shares == pytest.approx([0, 0.5, 0.75, 1, 0], abs=0.05)


def test_with_no_driver_the_power_is_unknown_and_is_not_asked_for_again(monkeypatch):
    tries = []

    def refuse():
        tries.append(1)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    meter = PowerMeter(torch.device("cuda"))

    assert ([meter.shares(np.arange(3.0)).tolist() for _ in range(2)], tries) == ([[0, 0]] * 2, [1])
