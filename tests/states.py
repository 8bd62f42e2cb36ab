"""Datasets with state that workers would spoil, and healthy twins. A comment marks the line that must be named."""

import functools
import itertools
import os
import random
import sqlite3
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from clocks import sleep
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

ROWS = 40


class Slow(Dataset):
    def __init__(self, transform=None, **attributes):
        self.transform = transform
        vars(self).update(attributes)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        sleep(15)
        self.load(index)
        return self.transform(torch.ones(2)) if self.transform else torch.ones(2)

    def load(self, index):
        pass


class Draws(Slow):
    def load(self, index):
        self.rng.random()  # draws


class DrawsUnderADecorator(Slow):
    @torch.no_grad()
    def load(self, index):
        self.rng.random()  # draws under a decorator


class DrawsRarely(Slow):
    def load(self, index):
        if index == 10 * ROWS:
            torch.rand(1, generator=self.rng)  # draws rarely


class DrawsIfAsked(Slow):
    def load(self, index):
        if self.augments:
            self.rng.random()  # draws if asked


class Reseeds(Slow):
    def load(self, index):
        self.rng.seed(index)
        self.rng.random()


class DrawsForItsClass(Slow):
    class_rng = np.random.RandomState(0)

    def load(self, index):
        self.class_rng.rand()  # draws for its class


NOISE = np.random.default_rng(0)


def add_noise(row):
    return row + NOISE.normal()  # draws from a global


def noise_in_a_closure():
    inner = random.Random(0)
    return lambda row: row + inner.random()  # draws in a closure


def collate_with_noise(rows):
    return add_noise(torch.stack(rows))


def seed_own_generator(worker):
    get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())


def seed_global_generator(worker):
    np.random.seed(worker)


def augment(row):
    return row + torch.rand(()) + np.random.rand() + random.random()


class Caches(Slow):
    def load(self, index):
        if index not in self.cache:
            self.cache[index] = torch.ones(2)  # caches
        return self.cache[index]


class CachesIfAsked(Slow):
    def load(self, index):
        if self.mode == "ram":
            return self.cache.setdefault(index, torch.ones(2))


class Fills(Slow):
    def load(self, index):
        if not self.table[index].any():
            self.table[index] = 1  # fills


class FillsUnseen(Slow):
    def load(self, index):
        row = self.table[index]  # fills through a view
        row += 1


class Memoises(Slow):
    def load(self, index):
        return decode(index)  # memoises


@functools.cache
def decode(index):
    return np.ones(2)


class MemoisesASetting(Slow):
    def load(self, index):
        return window(16)


@functools.cache
def window(size):
    return torch.hann_window(size)


class Shards(Slow):
    number, shard = None, None

    def load(self, index):
        if index // 1000 != self.number:
            self.read_shard(index // 1000)
        return self.shard[index]

    def read_shard(self, number):
        self.number, self.shard = number, np.ones((1000, 1000))  # loads a shard


class FitsEachSample(Slow):
    method = "standard"

    def load(self, index):
        if self.method == "standard":
            self.centre = torch.arange(index + 1.0).mean()  # fits
        return index - self.centre


class CachesOnDisk(Slow):
    def load(self, index):
        if not (path := Path(f"{index}.npy")).exists():
            np.save(path, np.ones(2))  # saves


class Counts(Slow):
    served = 0

    def load(self, index):
        self.served += 1  # counts
        return self.served


class CountsForNobody(Slow):
    calls_made = 0

    def load(self, index):
        self.calls_made += 1


class Cycles(Slow):
    def load(self, index):
        return next(self.turns)  # cycles


class UsesScratch(Slow):
    def load(self, index):
        self.choose()
        return self.angle

    def choose(self):
        self.angle = random.random()


class Seeks(Slow):
    def load(self, index):
        self.file.seek(index)  # seeks
        self.file.read(1)


class ReadsMember(Slow):
    def load(self, index):
        return self.read(self.archive)  # reads a member


class ReadsAtOffset(Slow):
    def load(self, index):
        os.pread(self.file.fileno(), 1, index)


class OpensLazily(Slow):
    handle = None

    def load(self, index):
        if self.handle is None:
            self.handle = rows_file()  # opens lazily
        self.handle.seek(index)


class OpensForEachProcess(Slow):
    pid = None

    def load(self, index):
        if self.pid != os.getpid():
            self.pid, self.handle = os.getpid(), rows_file()
        self.handle.seek(index)


class OpensEachTime(Slow):
    def load(self, index):
        with rows_file() as file:
            file.seek(index)


class Indexes(Slow):
    def load(self, index):
        return self.table[index]  # indexes


class Tabular(Slow):
    def load(self, index):
        return self.frame.iloc[index], self.frame["a"][index]


class Tokenizes(Slow):
    def load(self, index):
        return self.tokenizer("a b", padding="max_length", truncation=True, max_length=4 + index % 2)


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(ROWS):
            sleep(15)
            yield torch.ones(2)


class SplitStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for _ in range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS):
            sleep(15)
            yield torch.ones(2)


OPENED = []  # for the tests to close


def kept_open(file):
    OPENED.append(file)
    return file


def rows_file(**options):
    Path("rows.bin").write_bytes(bytes(ROWS))
    return kept_open(Path("rows.bin").open("rb", **options))


def fetched_once(dataset):
    dataset[0]
    return dataset


def zipped():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("row", "1")
    return ReadsMember(archive=kept_open(zipfile.ZipFile("rows.zip")), read=lambda it: it.read("row"))


def tarred():
    with tarfile.open("rows.tar", "w") as archive:
        archive.add(rows_file().name)
    return ReadsMember(archive=kept_open(tarfile.open("rows.tar")), read=lambda it: it.extractfile("rows.bin").read())


def in_database():
    return ReadsMember(archive=kept_open(sqlite3.connect("rows.db")), read=lambda it: it.execute("select 1"))


def in_hdf5(h5py):
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = np.ones(ROWS)
    return Indexes(table=kept_open(h5py.File("rows.h5"))["rows"])


def mapped():
    np.save("rows.npy", np.ones(ROWS))
    return Indexes(table=np.load("rows.npy", mmap_mode="r"))


def already_on_disk():
    for index in range(ROWS):
        np.save(f"{index}.npy", np.ones(2))
    return CachesOnDisk()


def with_own_generator():
    return Draws(rng=np.random.default_rng())


# Each with the comment on its line, and some of the words that say what it is.
SPOILT = {
    "numpy generator": (with_own_generator, "draws", "random generator"),
    "python generator": (lambda: Draws(rng=random.Random()), "draws", "random generator"),
    "decorated": (lambda: DrawsUnderADecorator(rng=random.Random()), "draws under a decorator", "random generator"),
    "rare draw": (lambda: DrawsRarely(rng=torch.Generator()), "draws rarely", "random generator"),
    "switched on": (lambda: DrawsIfAsked(rng=random.Random(), augments=True), "draws if asked", "random generator"),
    "class attribute": (DrawsForItsClass, "draws for its class", "random generator"),
    "global": (lambda: Slow(add_noise), "draws from a global", "random generator"),
    "closure": (lambda: Slow(noise_in_a_closure()), "draws in a closure", "random generator"),
    "nested": (lambda: Subset(ConcatDataset([Slow(), with_own_generator()]), range(ROWS)), "draws", "generator"),
    "dict": (lambda: Caches(cache={}), "caches", "is a cache"),
    "array": (lambda: Fills(table=np.zeros((1 << 20, 2))), "fills", "is a cache"),
    "view of a tensor": (lambda: FillsUnseen(table=torch.zeros(ROWS, 2)), "fills through a view", "is a cache"),
    "lru_cache": (Memoises, "memoises", "is a cache"),
    "shards": (Shards, "loads a shard", "is a cache"),
    "scaler": (FitsEachSample, "fits", "is overwritten by fetches"),
    "disk": (CachesOnDisk, "saves", "cache on disk"),
    "counter": (Counts, "counts", "changes with the fetches"),
    "iterator": (lambda: Cycles(turns=itertools.cycle("ab")), "cycles", "changes with the fetches"),
    "buffered file": (lambda: Seeks(file=rows_file()), "seeks", "share its position"),
    "raw file": (lambda: Seeks(file=rows_file(buffering=0)), "seeks", "share its position"),
    "opened too early": (lambda: fetched_once(OpensLazily()), "opens lazily", "share its position"),
    "zip": (zipped, "reads a member", "share its position"),
    "tar": (tarred, "reads a member", "share its position"),
    "sqlite": (in_database, "reads a member", "share its position"),
    "device": (lambda: Indexes(table=torch.ones(ROWS, device="meta")), "indexes", "uses the GPU"),
}
HEALTHY = {
    "plain": Slow,
    "global generators": lambda: Slow(augment),
    "a library's transforms": lambda: Slow(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.ReLU())),
    "generator only for set-up": lambda: Slow(rng=np.random.default_rng()),
    "switched off": lambda: DrawsIfAsked(rng=random.Random(), augments=False),
    "seeded for each sample": lambda: Reseeds(rng=random.Random()),
    "cache switched off": lambda: CachesIfAsked(cache={}, mode="none"),
    "memo of a setting": MemoisesASetting,
    "full cache on disk": already_on_disk,
    "unread counter": CountsForNobody,
    "scratch": UsesScratch,
    "pread": lambda: ReadsAtOffset(file=rows_file()),
    "opened lazily": OpensLazily,
    "opened for each process": lambda: fetched_once(OpensForEachProcess()),
    "opened each time": OpensEachTime,
    "memmap": mapped,
    "nested": lambda: Subset(ConcatDataset([Slow(), Slow(augment)]), range(ROWS)),
    "split stream": SplitStream,
}
