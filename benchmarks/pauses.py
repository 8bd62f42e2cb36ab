"""A job for each kind of finding that comes from the always-on record, and a healthy twin of them all.

    python benchmarks/pauses.py FOLDER [NAME...]
    torchrun --nproc-per-node 2 benchmarks/pauses.py FOLDER straggler|even_ranks

Each leaves its run in FOLDER. With no GPU they shrink. `hang` takes over a minute, and runs only if it is named.
"""

import gc
import sys
import tempfile
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lit_stallwatch import StallWatch, Watcher

GPU = torch.cuda.is_available()
WIDTH, ROWS = (2048, 16384) if GPU else (256, 256)
SCRATCH = tempfile.TemporaryDirectory()


class Rows(Dataset):
    def __init__(self, count, fetch):
        self.count, self.fetch = count, fetch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetch()
        return torch.ones(4)


def rows(count, fetch=lambda: None, **options):
    return DataLoader(Rows(count, fetch), batch_size=None, pin_memory=GPU, **options)


class Net(pl.LightningModule):
    """`extra(module, batch_idx)` runs in each training step."""

    def __init__(self, extra=lambda *_: None, rows=ROWS, layers=12):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
        self.register_buffer("inputs", torch.randn(rows, WIDTH))
        self.extra = extra

    def training_step(self, batch, batch_idx):
        self.extra(self, batch_idx)
        loss = self.net(self.inputs).square().mean()
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        return self.net(self.inputs).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-6, fused=True)


def fit(folder, model, data, validation=None, callbacks=(), **options):
    options = {"devices": 1, "max_epochs": 1, "logger": False, "enable_checkpointing": False, **options}
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    callbacks = [StallWatch(dirpath=folder), *callbacks]
    pl.Trainer(callbacks=callbacks, precision="bf16-mixed" if GPU else 32, **options).fit(model, data, validation)


def healthy(folder):
    fit(folder, Net(), rows(80))


def callback(folder):
    class Histograms(pl.Callback):
        def on_train_batch_end(self, *_):
            self.counts = np.histogram(np.random.standard_normal(1_500_000), 64)

    fit(folder, Net(), rows(50), callbacks=[Histograms()])


def logging(folder):
    class Remote(CSVLogger):
        def log_metrics(self, metrics, step=None):
            time.sleep(0.1)

    fit(folder, Net(), rows(60), logger=Remote(SCRATCH.name), log_every_n_steps=5)


def checkpoint(folder):
    saver = ModelCheckpoint(SCRATCH.name, every_n_train_steps=25)
    fit(folder, Net(), rows(90), callbacks=[saver], enable_checkpointing=True)


def epoch_start(folder):
    fit(folder, Net(), rows(30, num_workers=2, worker_init_fn=lambda _: time.sleep(0.4)), max_epochs=4)


def validation(folder):
    fit(folder, Net(), rows(30), rows(150), max_epochs=2)


def slowdown(folder):
    fit(folder, Net(lambda _, step: step >= 90 and time.sleep(0.03)), rows(210))


def recompile(folder):
    @torch.compile(backend="aot_eager", dynamic=False)
    def smooth(values):
        for _ in range(100):
            values = values.sin() * 2
        return values

    fit(folder, Net(lambda module, step: smooth(module.inputs[: 8 + step // 30])), rows(130))


def garbage(folder):
    model = Net(lambda _, step: step % 15 == 14 and gc.collect())
    model.annotations = [{"box": [index]} for index in range(1_500_000)]
    fit(folder, model, rows(70))


def tiny_transforms(folder):
    """One worker makes many tiny calls, which being sampled slows the most."""

    def fetch():
        for _ in range(600):
            torch.ones(28, 28).div(255).sub(0.5)

    fit(folder, Net(rows=64, layers=2), rows(120, fetch, num_workers=1))


def launches_beside_a_small_loop(folder):
    def top_k(module, _):
        for count in range(1, 13):
            module.inputs.topk(count).values.square().sum(0).sqrt().mean()

    fit(folder, Net(top_k, rows=64, layers=24), rows(50))


def hang(folder):
    fit(folder, Net(lambda _, step: step == 40 and threading.Event().wait(66)), rows(60, num_workers=2))


def straggler(folder, fetch_s=0.03):
    dist.init_process_group("gloo")
    device = "cuda" if GPU else "cpu"
    net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).to(device))
    optimizer, inputs = torch.optim.SGD(net.parameters(), 1e-6), torch.randn(ROWS, 256, device=device)
    with Watcher(dirpath=folder, trace_ranks="all") as watch:
        for _ in watch.steps(rows(50, lambda: time.sleep(fetch_s * dist.get_rank()))):
            optimizer.zero_grad()
            net(inputs).square().mean().backward()
            optimizer.step()


def even_ranks(folder):
    straggler(folder, fetch_s=0)


QUICK = [healthy, callback, logging, checkpoint, epoch_start, validation, slowdown, recompile, tiny_transforms]
QUICK += [launches_beside_a_small_loop, garbage]
JOBS = {job.__name__: job for job in (*QUICK, hang, straggler, even_ranks)}

if __name__ == "__main__":
    for name in sys.argv[2:] or [job.__name__ for job in QUICK]:
        JOBS[name](Path(sys.argv[1], name))
