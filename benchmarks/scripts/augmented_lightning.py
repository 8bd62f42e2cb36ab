"""MobileNet under Lightning, on images that torchvision augments."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

GPU = torch.cuda.is_available()


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.mobilenet_v3_small(num_classes=10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


augment = transforms.Compose(
    [
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.RandomResizedCrop(224 if GPU else 32),
        transforms.ToTensor(),
    ]
)
photos = datasets.FakeData(100_000, (3, 256, 256), transform=augment)
pl.Trainer(max_epochs=1, devices=1).fit(Classifier(), DataLoader(photos, batch_size=16 if GPU else 8, shuffle=True))
