"""A vision transformer from timm, under Lightning, with its loss on the progress bar."""

import lightning.pytorch as pl
import timm
import torch
from torch.utils.data import DataLoader

GPU = torch.cuda.is_available()


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model("vit_base_patch16_224" if GPU else "vit_tiny_patch16_224", depth=12 if GPU else 2)

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


photos = [(torch.randn(3, 224, 224), index) for index in range(100)] * 1000
loader = DataLoader(photos, batch_size=32 if GPU else 2, shuffle=True, num_workers=4 if GPU else 0)
pl.Trainer(max_epochs=1, devices=1).fit(Classifier(), loader)
