"""`stallwatch demo`: a job with a slow line in its loader, a sync and an opportunity. Its lines count as the user's."""

import logging
import time
import warnings
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lit_stallwatch._adapters.lightning import StallWatch

_STEPS = 80  # a choice: enough for a default window, and still over in seconds
_WORDS = 30_000  # a choice: with this many weights, the optimizer is a clear share of the step on a CPU
_DECODE_S = 0.06  # a choice: long enough to be the largest finding in every run


class SlowBatches(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, size: int) -> None:
        tokens, labels = torch.randint(_WORDS, (size, 64)), torch.randint(10, (size,))
        self.batch = (tokens.pin_memory(), labels.pin_memory()) if torch.cuda.is_available() else (tokens, labels)

    def __len__(self) -> int:
        return _STEPS

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(_DECODE_S)  # stands for reading and decoding
        return self.batch


class Classifier(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        blocks = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU())]
        self.body, self.head = nn.Sequential(nn.Embedding(_WORDS, width), *blocks), nn.Linear(width, 10)
        self.losses: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        tokens, labels = batch
        return nn.functional.cross_entropy(self.head(self.body(tokens).mean(dim=1)), labels)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def run_demo() -> None:
    gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    trainer = pl.Trainer(
        accelerator="gpu" if gpu else "cpu",
        devices=1,
        max_epochs=1,
        logger=TensorBoardLogger("stallwatch-demo", name=""),
        log_every_n_steps=5,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[StallWatch()],
    )
    trainer.fit(Classifier(2048 if gpu else 128), DataLoader(SlowBatches(128 if gpu else 16), batch_size=None))
