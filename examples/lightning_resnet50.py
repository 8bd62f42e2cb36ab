"""torchvision's ResNet-50 under Lightning, on made-up JPEG files. Needs a GPU and torchvision.

python lightning_resnet50.py && python lightning_resnet50.py --fixed
stallwatch compare runs/resnet50/version_0 runs/resnet50/version_1
"""

import io
import sys

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

from lit_stallwatch import StallWatch

FIXED = "--fixed" in sys.argv


class Photos(Dataset):
    def __init__(self):
        Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50).convert("RGB").save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()
        self.transform = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])

    def __len__(self):
        return 128 * 80

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.jpeg))), index % 1000


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = models.resnet50()

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        if FIXED:
            self.log("loss", loss)
        else:
            self.log("loss", loss, prog_bar=True)
        return loss

    def train_dataloader(self):
        if FIXED:
            return DataLoader(Photos(), batch_size=128, num_workers=8, pin_memory=True)
        return DataLoader(Photos(), batch_size=128, num_workers=8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


if __name__ == "__main__":
    logger = TensorBoardLogger("runs", name="resnet50")
    trainer = pl.Trainer(max_epochs=1, devices=1, precision="bf16-mixed", logger=logger, callbacks=[StallWatch()])
    trainer.fit(Classifier())
