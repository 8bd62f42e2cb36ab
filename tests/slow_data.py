"""Datasets with a slow line, in a module of their own so that spawned workers can import them."""

import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

# Takes that much of its thread's processor time, however busy the machine is. It stands for a library's function.
_library = {"time": time, "__name__": "imaging"}
_SOURCE = "def compute(ms):\n end = time.thread_time() + ms / 1e3\n while time.thread_time() < end: pass"
exec(compile(_SOURCE, "/site-packages/imaging.py", "exec"), _library)
compute = _library["compute"]


class Rows(Dataset):
    def __init__(self, wait_ms=0, compute_ms=0, transform=None):
        self.wait_ms, self.compute_ms, self.transform = wait_ms, compute_ms, transform

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if self.wait_ms:  # on a busy machine, even a sleep of no time gives the core away
            time.sleep(self.wait_ms / 1e3)  # waits
        compute(self.compute_ms)  # computes
        return self.transform(np.zeros((48, 64, 3))) if self.transform else torch.ones(2)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.2)  # streams
            yield torch.ones(2)


class RandomRows(Rows):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        super().__getitem__(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()), SEEN_IN_WORKER[0]])


SEEN_IN_WORKER = [-1]


def note_worker(worker):
    SEEN_IN_WORKER[0] = worker


def slow_collate(rows):
    time.sleep(0.2)  # collates
    return torch.stack(rows)


def slow_sampler():
    while True:
        time.sleep(0.2)  # samples
        yield [0]


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, image):
        for transform in self.transforms:
            image = transform(image)
        return image


class Jitter:
    def __call__(self, image):
        compute(60)
        return image


class Crop:
    def __call__(self, image):
        return image[:8, :8]


PIPELINE = Compose(
    [
        Jitter(),  # built
        Crop(),
    ]
)
