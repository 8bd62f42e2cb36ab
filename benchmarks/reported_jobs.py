"""Jobs that retell public reports of slow training. Each docstring gives the right answer.

The first four show on a CPU; the others need a GPU.
"""

import contextlib
import os
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from workloads import Base, Batches, Text


class Mlp(Base):
    """About 10 ms a step on one core."""

    rows, width, depth = 256, 512, 3

    def make(self):
        hidden = [m for _ in range(self.depth) for m in (nn.Linear(self.width, self.width), nn.ReLU())]
        net = nn.Sequential(nn.Linear(32, self.width), *hidden, nn.Linear(self.width, 10))
        return net, [torch.randn(self.rows, 32), torch.randint(10, (self.rows,))]


class Pairs(Dataset):
    def __init__(self, indexed):
        self.groups = np.arange(2_000_000) // 4
        self.rows, self.indexed = torch.randn(1024, 32), indexed

    def __len__(self):
        return 100_000

    def __getitem__(self, group):
        if self.indexed:
            return self.rows[self.groups.searchsorted(group) % 1024], group % 10
        partner = np.flatnonzero(self.groups == group)[0]  # stall: label_scan
        return self.rows[partner % 1024], group % 10


class LabelScan(Mlp):
    """__getitem__ searches every label for each sample; look it up in an index, rather than adding workers."""

    kind = "data_wait"
    rows = 128

    def train_dataloader(self):
        return DataLoader(Pairs(self.fixed), batch_size=self.rows)


class FreshIterator(Mlp):
    """Each step starts a new iterator, and so new workers, to take one batch; keep the iterator."""

    kind = "data_wait"

    def train_dataloader(self):
        table = TensorDataset(torch.randn(60_000, 32), torch.randint(10, (60_000,)))
        loader = DataLoader(table, batch_size=self.rows, shuffle=True, num_workers=1)

        def stream():
            kept = iter(loader) if self.fixed else None
            while True:
                yield next(kept if self.fixed else iter(loader))  # stall: fresh_iterator

        self.stream = stream()
        return self.stream

    def teardown(self, stage):
        self.stream.close()


class AnomalyMode(Mlp):
    """Anomaly detection was switched on and never off, so each op records a stack and checks for NaN; switch it off."""

    rows, width, depth = 64, 64, 40

    def setup(self, stage):
        self.before = torch.is_anomaly_enabled()

    def on_train_start(self):  # not in setup(): Lightning sets the mode itself after that
        torch.autograd.set_detect_anomaly(not self.fixed)  # stall: anomaly_mode

    def teardown(self, stage):
        torch.autograd.set_detect_anomaly(self.before)


class WideBeamValidation(Mlp):
    """Validation decodes with a wide beam and takes far longer than training; narrow the beam, or validate less."""

    options = {"limit_train_batches": 15, "limit_val_batches": 8, "num_sanity_val_steps": 0}

    def val_dataloader(self):
        return DataLoader(Batches([self.batch[0][:32]]), batch_size=None)

    def validation_step(self, batch, batch_idx):
        beam = 1 if self.fixed else 10  # stall: wide_beam_validation
        state = batch[0].repeat_interleave(beam, 0)
        score = torch.zeros(len(batch[0]), beam)
        for _ in range(16):
            options = score[..., None] + self.net(state).log_softmax(1).unflatten(0, (-1, beam))
            score, chosen = options.flatten(1).topk(beam)
            state = torch.cat([state[:, 1:], (chosen % 10).reshape(-1, 1) / 10], 1)
        self.log("score", score.mean(), batch_size=len(score))


class RowMaskLoop(Text):
    """Padding is masked row by row, with a read-back and a few tiny kernels for each; use one broadcast mask."""

    kind = "sync"
    shape = (256, 32, 768, 6)

    def make(self):
        net, (tokens, labels) = super().make()
        width = net[0].embedding_dim
        parts = nn.ModuleDict({"encode": net[:2], "score": nn.Linear(width, 1), "head": nn.Linear(width, 10)})
        return parts, [tokens, labels, torch.randint(1, tokens.shape[1], (len(tokens),))]

    def loss(self, batch):
        tokens, labels, lengths = batch
        states = self.net["encode"](tokens)
        scores = self.net["score"](states).squeeze(2).clone()
        if self.fixed:
            scores = scores.masked_fill(torch.arange(scores.shape[1], device=self.device) >= lengths[:, None], -1e4)
        else:
            for row in range(len(scores)):
                scores[row, int(lengths[row]) :] = -1e4  # stall: row_mask_loop
        return F.cross_entropy(self.net["head"]((scores.softmax(1)[..., None] * states).sum(1)), labels)


class FullPrecision(Text):
    """The model runs in float32, off the tensor cores, so the GPU is busy but slow; half precision fixes it."""

    def setup(self, stage):
        self.before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")  # torch's default, which build() changes

    def teardown(self, stage):
        torch.set_float32_matmul_precision(self.before)

    def loss(self, batch):
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.fixed):  # stall: full_precision
            return super().loss(batch)


class NumpyNoise(Text):
    """NumPy draws a large random mask on the host in every step; draw it on the GPU (pinning the copy buys little)."""

    kind = "slow_line"

    def make(self):
        net, batch = super().make()
        self.register_buffer("bank", torch.randn(64 if self.small else 49152, 10))
        self.register_buffer("shape_parameter", torch.full(self.bank.shape, 1.5))
        return net, batch

    def loss(self, batch):
        logits = self.net(batch[0])
        if self.fixed:
            mix = torch.distributions.Beta(self.shape_parameter, self.shape_parameter, validate_args=False).sample()
        else:
            drawn = np.random.beta(1.5, 1.5, self.bank.shape).astype("float32")  # stall: numpy_noise
            mix = torch.from_numpy(drawn).to(self.device)
        others = torch.lerp(self.bank, self.bank.roll(1, 0), mix)
        return F.cross_entropy(logits, batch[1]) + 0.01 * (logits @ others.T).logsumexp(1).mean()


class Compressing(Dataset):
    """A fixed amount of real work for each batch, so that workers that share a core slow each other."""

    def __init__(self, batch, size):
        self.batch, self.blob = batch, np.random.default_rng(0).bytes(size)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        zlib.compress(self.blob)
        return self.batch


class WorkersShareCores(Text):
    """Eight workers inherit an affinity mask of two cores out of many; widen it, as more workers buy nothing."""

    kind = "setting"

    def setup(self, stage):
        self.cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(self.cores)[: 1 if self.small else 2])  # stall: workers_share_cores

    def teardown(self, stage):
        for thread in Path("/proc/self/task").iterdir():  # threads started meanwhile took the narrow mask too
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread.name), self.cores)

    def widen(self, worker):
        os.sched_setaffinity(0, self.cores)

    def train_dataloader(self):
        return DataLoader(
            Compressing(self.batch, 20_000 if self.small else 4_000_000),
            batch_size=None,
            num_workers=2 if self.small else 8,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=self.widen if self.fixed else None,
            multiprocessing_context="fork",
        )


WORKLOADS = {
    "label_scan": LabelScan,
    "fresh_iterator": FreshIterator,
    "anomaly_mode": AnomalyMode,
    "wide_beam_validation": WideBeamValidation,
    "row_mask_loop": RowMaskLoop,
    "full_precision": FullPrecision,
    "numpy_noise": NumpyNoise,
    "workers_share_cores": WorkersShareCores,
}
