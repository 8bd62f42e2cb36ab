"""Lightning: a variational autoencoder, with masked inputs, a validation and a schedule."""

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Readings(Dataset):
    def __init__(self, count):
        self.rows = np.random.default_rng(count).gamma(2, size=(count, 20)).astype("float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = np.log1p(self.rows[index]) * np.float32(np.random.uniform(0.9, 1.1))
        return row, self.rows[index] > 0.5


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 64), nn.LayerNorm(64), nn.SiLU(), nn.Dropout(0.1))
        self.mean, self.log_variance = nn.Linear(64, 4), nn.Linear(64, 4)
        self.decoder = nn.Sequential(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 20))

    def loss_of(self, rows, is_valid):
        hidden = self.encoder(rows)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = ((self.decoder(code) - rows).square() * is_valid).sum() / is_valid.sum()
        return error + 0.01 * (mean.square() + log_variance.exp() - log_variance - 1).mean()

    def training_step(self, batch):
        loss = self.loss_of(*batch)
        self.log("loss", loss.item(), prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss_of(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return [optimizer], [{"scheduler": scheduler, "interval": "epoch"}]


loader = DataLoader(Readings(1500), batch_size=32, shuffle=True)
stop = pl.callbacks.EarlyStopping("val_loss", patience=50)
trainer = pl.Trainer(max_epochs=100, devices=1, logger=False, gradient_clip_val=1.0, callbacks=[stop])
trainer.fit(Autoencoder(), loader, DataLoader(Readings(400), batch_size=32))
