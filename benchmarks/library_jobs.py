"""Jobs with nothing planted: models from libraries, trained the way their tutorials train them.

That is float32, the loss on the progress bar, and a DataLoader with workers. Each needs its own library: torchvision,
timm, transformers or torch_geometric. With no GPU they shrink.
"""

import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import ConcatDataset, DataLoader
from workloads import Batches

SMALL = not torch.cuda.is_available()
WORKERS = 0 if SMALL else 4
PHOTOS = Path(tempfile.gettempdir()) / "stallwatch-photos"


class Job(pl.LightningModule):
    """`made` is what an earlier `make()` gave, so that a job's forms can share one model."""

    def __init__(self, made=None):
        super().__init__()
        self.net, self.batch = made or self.make()

    def train_dataloader(self):
        return DataLoader(Batches(self.batch), batch_size=None, num_workers=WORKERS)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, batch_size=1)
        return loss


def images(count):
    count = 2 if SMALL else count
    return [torch.randn(count, 3, 224, 224), torch.randint(1000, (count,))]


class ResNet50(Job):
    def make(self):
        import torchvision

        return torchvision.models.resnet50(), images(64)


class Vit(Job):
    def make(self):
        import timm

        return timm.create_model("vit_base_patch16_224"), images(32)


class Photos(Job):
    """Bound by its loader."""

    def make(self):
        import torchvision
        from PIL import Image

        random = np.random.default_rng(0)
        for index in range(64):
            (folder := PHOTOS / str(index % 4)).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 255, (60, 80, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((640, 480), Image.BICUBIC).save(folder / f"{index}.jpg", quality=90)
        return torchvision.models.resnet18(num_classes=4), None

    def train_dataloader(self):
        from torchvision import datasets, transforms

        steps = [
            transforms.ColorJitter(0.3, 0.3, 0.3, 0.1),
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.25] * 3),
        ]
        photos = ConcatDataset([datasets.ImageFolder(PHOTOS, transforms.Compose(steps))] * 200)
        return DataLoader(photos, batch_size=2 if SMALL else 32, shuffle=True, num_workers=WORKERS)


class Detector(Job):
    def make(self):
        from torchvision.models.detection import fasterrcnn_resnet50_fpn

        side = 128 if SMALL else 800
        net = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=21, min_size=side)
        corners = torch.rand(8, 2) * side / 2
        target = {"boxes": torch.cat([corners, corners + side / 4], 1), "labels": torch.randint(1, 21, (8,))}
        return net, [[torch.rand(3, side, side) for _ in range(4)], [target] * 4]

    def loss(self, batch):
        return sum(self.net(*batch).values())


class Language(Job):
    def tokens(self, count, length):
        ids = torch.randint(5, 8000, (2, 16) if SMALL else (count, length))
        mask = torch.ones_like(ids)
        mask[0, -4:] = 0
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}

    def loss(self, batch):
        return self.net(**batch).loss


class Mixtral(Language):
    def make(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        config = MixtralConfig(
            vocab_size=8000,
            hidden_size=512,
            intermediate_size=1024,
            num_hidden_layers=1 if SMALL else 6,
            num_attention_heads=8,
            num_key_value_heads=4,
        )
        return MixtralForCausalLM(config), self.tokens(8, 512)


class T5(Language):
    def make(self):
        from transformers import T5Config, T5ForConditionalGeneration

        return T5ForConditionalGeneration(T5Config(decoder_start_token_id=0)), self.tokens(16, 128)


class Graphs(Job):
    def make(self):
        from torch_geometric.nn import GCN

        nodes = 1200 if SMALL else 60_000
        edges, graph_of_node = torch.randint(nodes, (2, 10 * nodes)), torch.arange(nodes) // 120
        return GCN(128, 256, 4, 16), [torch.randn(nodes, 128), edges, graph_of_node, torch.randint(16, (nodes // 120,))]

    def loss(self, batch):
        from torch_geometric.nn import global_mean_pool

        return F.cross_entropy(global_mean_pool(self.net(batch[0], batch[1]), batch[2]), batch[3])


class Gpt2(Language):
    def make(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        return GPT2LMHeadModel(GPT2Config(n_layer=1 if SMALL else 8, vocab_size=16384)), self.tokens(8, 512)


class Bert(Language):
    """With attention written out in plain operators, as older models have it."""

    def make(self):
        from transformers import BertConfig, BertForMaskedLM

        config = BertConfig(num_hidden_layers=1 if SMALL else 6, vocab_size=8192, attn_implementation="eager")
        return BertForMaskedLM(config), self.tokens(16, 512)


class MobileNet(Job):
    """Bound by its host."""

    def make(self):
        import torchvision

        return torchvision.models.mobilenet_v3_small(), images(16)


class ConvNext(Job):
    def make(self):
        import timm

        return timm.create_model("convnext_tiny"), images(64)


class Llama(Language):
    def make(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 16000, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1 if SMALL else 6, **sizes)), self.tokens(8, 512)


class Swin(Job):
    def make(self):
        import torchvision

        return torchvision.models.swin_t(), images(64)


class Segmenter(Job):
    def make(self):
        from torchvision.models.segmentation import fcn_resnet50

        pixels = images(16)[0]
        return fcn_resnet50(weights_backbone=None), [pixels, torch.randint(21, (len(pixels), 224, 224))]

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0])["out"], batch[1])


JOBS = {job.__name__.lower(): job for job in (ResNet50, Vit, Detector, Mixtral, T5, Graphs, Photos)}
MORE_JOBS = {job.__name__.lower(): job for job in (Gpt2, Bert, MobileNet, ConvNext, Llama, Swin, Segmenter)}
