"""Slow loaders, each with exact timers around its parts. They need torchvision, pandas and `tokenizers<1`.

A line that is timed ends in `# part: NAME`, and a transform is timed under its own name.
"""

import json
import random
import re
import tempfile
import time
import zlib
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

ROWS = 1_000_000
WORDS = ["".join(random.Random(seed).choices("etaoinshrdlu", k=3 + seed % 7)) for seed in range(5000)]
spent_s = Counter()


@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    spent_s[name] += time.perf_counter() - began


@cache
def photos(width, height):
    from PIL import Image

    folder, noise = Path(tempfile.mkdtemp()), np.random.default_rng(0)
    for number in range(8):
        coarse = Image.fromarray(noise.integers(0, 255, (height // 8, width // 8, 3), np.uint8))
        coarse.resize((width, height), Image.BICUBIC).save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.iterdir())


def text(index, words):
    return " ".join(random.Random(index).choices(WORDS, k=words))


class Job(Dataset):
    batch_size, workers = 8, 0
    options = {}

    def __len__(self):
        return ROWS

    def loader(self, workers):
        options = self.options if workers else {}
        pinned = torch.cuda.is_available()
        return DataLoader(self, self.batch_size, num_workers=workers, pin_memory=pinned, **options)

    def time_exactly(self, batches=12):
        """Each part's share of a batch."""
        next(batch_stream := iter(self.loader(0)))
        spent_s.clear()
        began = time.perf_counter()
        for _ in range(batches):
            next(batch_stream)
        whole_s = time.perf_counter() - began
        return {name: seconds / whole_s for name, seconds in spent_s.most_common()}


class Photos(Job):
    size = 640, 480

    def __init__(self):
        from torchvision import transforms

        self.files, self.transform = photos(*self.size), transforms.Compose(self.steps(transforms))

    def __getitem__(self, index):
        from PIL import Image

        with timed("decode"):
            image = Image.open(self.files[index % len(self.files)]).convert("RGB")  # part: decode
        return self.transform(image)

    def time_exactly(self):
        def with_timer(step):
            return timed(type(step).__name__)(step.__call__)

        steps = self.transform.transforms
        self.transform.transforms = list(map(with_timer, steps))
        shares = super().time_exactly()
        self.transform.transforms = steps
        return shares


class ColorJitter(Photos):
    batch_size, workers = 4, 1

    def steps(self, transforms):
        return [
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
            transforms.RandomResizedCrop(96),
            transforms.ToTensor(),
        ]


class LargePhotos(Photos):
    size, batch_size = (2000, 1500), 3

    def steps(self, transforms):
        return [transforms.RandomCrop(96), transforms.RandomHorizontalFlip(), transforms.ToTensor()]


class SpawnedBlur(Photos):
    batch_size, workers = 6, 1
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}

    def steps(self, transforms):
        return [
            transforms.Resize((224, 224)),
            transforms.ToTensor(),
            transforms.GaussianBlur(15),
        ]


class Tokenizer(Job):
    batch_size, workers = 32, 1

    def __init__(self):
        from tokenizers import ByteLevelBPETokenizer

        self.texts, self.tokenizer = [text(index, 900) for index in range(64)], ByteLevelBPETokenizer()
        self.tokenizer.train_from_iterator(self.texts, vocab_size=2000, show_progress=False)

    def __getitem__(self, index):
        with timed("clean"):
            cleaned = re.sub(r"\s+", " ", self.texts[index % 64].lower())  # part: clean
        with timed("tokenize"):
            ids = self.tokenizer.encode(cleaned).ids  # part: tokenize
        return torch.tensor(ids[:64])


class Pandas(Job):
    batch_size = 128

    def __init__(self):
        import pandas as pd

        self.columns = [f"x{number}" for number in range(32)]
        self.table = pd.DataFrame(np.random.rand(50_000, 32), columns=self.columns).assign(name="row", label=1)

    def __getitem__(self, index):
        with timed("row"):
            row = self.table.iloc[index % 50_000]  # part: row
        with timed("columns"):
            return row[self.columns].to_numpy("float32")  # part: columns


class SlowFiles(Job):
    """Each file comes after a delay, as from a network file system."""

    workers, latency_s = 1, 0.012

    def __init__(self):
        self.path = Path(tempfile.mkdtemp(), "sample.z")
        self.path.write_bytes(zlib.compress(text(0, 12_000).encode()))

    def __getitem__(self, index):
        with timed("read"):
            packed = time.sleep(self.latency_s) or self.path.read_bytes()  # part: read
        with timed("unpack"):
            data = zlib.decompress(packed)  # part: unpack
        return np.frombuffer(data[:256], np.uint8).copy()


class SlowFilesInTheLoop(SlowFiles):
    workers, latency_s = 0, 0.004


class Spectrogram(Job):
    workers = 1

    def __getitem__(self, index):
        with timed("noise"):
            sound = np.random.default_rng(index).standard_normal(1 << 17)  # part: noise
        with timed("fft"):
            power = np.log1p(np.abs(np.fft.fft(np.tile(sound, 2))))  # part: fft
        return power[:256].astype("float32")


class LabelSearch(Job):
    batch_size = 64

    def __init__(self):
        self.groups, self.rows = np.arange(2_000_000) // 4, torch.randn(1024, 32)

    def __getitem__(self, index):
        with timed("search"):
            partner = np.flatnonzero(self.groups == index % 1000)[0]  # part: search
        return self.rows[partner % 1024]


class PaddingInPython(Job):
    batch_size, workers = 256, 1

    def __getitem__(self, index):
        with timed("sample"):
            return list(range(500 + index % 1500))  # part: sample

    def loader(self, workers):
        loader = super().loader(workers)
        loader.collate_fn = self.pad
        return loader

    def pad(self, rows):
        longest = max(map(len, rows))
        with timed("pad"):
            padded = torch.tensor([row + [0] * (longest - len(row)) for row in rows])  # part: pad
        return padded[:, :64].clone()


class WeightedSampler(Job):
    """Workers can't help: a sampler runs in the loop."""

    def __getitem__(self, index):
        return torch.zeros(32)

    def __iter__(self):
        weights = np.full(ROWS, 1 / ROWS)
        while True:
            with timed("draw"):
                indices = [np.random.choice(ROWS, p=weights) for _ in range(3)]  # part: draw
            yield indices

    def loader(self, workers):
        return DataLoader(self, batch_sampler=self, num_workers=workers)


class JsonLines(Job, IterableDataset):
    batch_size, workers = 16, 1

    def __iter__(self):
        line = json.dumps({"values": list(np.random.rand(6000)), "text": text(0, 3000)})
        while True:
            with timed("parse"):
                record = json.loads(line)  # part: parse
            with timed("count"):
                counts = sorted(Counter(record["text"].split()).values())  # part: count
            yield torch.tensor(counts[-32:])


class TensorRows(Job):
    batch_size = 4096

    def loader(self, workers):
        table = TensorDataset(torch.randn(ROWS, 8), torch.zeros(ROWS))
        return DataLoader(table, self.batch_size, num_workers=workers)

    def time_exactly(self):
        data, began = self.loader(0), time.perf_counter()
        for indices in islice(data.batch_sampler, 12):
            with timed("rows"):
                data.collate_fn([data.dataset[index] for index in indices])
        return {"taking rows one by one, and stacking them again": spent_s.pop("rows") / (time.perf_counter() - began)}


JOBS = {
    re.sub("(?<=.)(?=[A-Z])", "_", job.__name__).lower(): job
    for job in (
        ColorJitter, LargePhotos, SpawnedBlur, Tokenizer, Pandas, SlowFiles, SlowFilesInTheLoop, Spectrogram,
        LabelSearch, PaddingInPython, WeightedSampler, JsonLines, TensorRows,
    )
}  # fmt: skip
