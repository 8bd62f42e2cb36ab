"""More jobs with a known stall, in the form of workloads.py: other models, mixed precision, streams, CUDA graphs."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from host_workloads import HOST_WORKLOADS
from torch import nn
from workloads import SINK, WORKLOADS, Base, Images, Text, busy


class Wide(Base):
    """A wide perceptron: a few dozen long kernels."""

    shape = (8192, 4096, 6)  # batch, width, layers

    def make(self):
        batch, width, layers = (4, 8, 2) if self.small else self.shape
        blocks = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())]
        net = nn.Sequential(nn.Embedding(1000, width), *blocks, nn.Linear(width, 10))
        return net, [torch.randint(1000, (batch,)), torch.randint(10, (batch,))]


class MixedPrecisionItem(Text):
    """bfloat16 autocast, with the loss read back between forward and backward."""

    kind = "sync"
    shape = (64, 512, 768, 4)
    options = {"precision": "bf16-mixed"}
    fetch_ms = 4.0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.last = loss.detach() if self.fixed else loss.item()  # stall: mixed_precision_item
        busy(4)
        return loss


class NanCheckLstm(Base):
    """cuDNN's recurrent kernels, which run on streams of their own."""

    kind = "sync"
    fetch_ms = 4.0

    def make(self):
        batch, length, width = (2, 4, 8) if self.small else (1024, 48, 1024)
        net = nn.ModuleList([nn.Embedding(1000, width), nn.LSTM(width, width, 2, batch_first=True)])
        return net, [torch.randint(1000, (batch, length)), torch.randint(8, (batch,))]

    def loss(self, batch):
        return F.cross_entropy(self.net[1](self.net[0](batch[0]))[0][:, -1], batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        broken = outputs["loss"].isnan()
        if not self.fixed and broken:  # stall: nan_check_lstm
            raise FloatingPointError


class TwoStreams(Wide):
    """A frozen teacher runs on a second stream, beside the student."""

    kind = "sync"
    shape = (4096, 4096, 6)
    fetch_ms = 6.0

    def on_train_start(self):
        self.side = torch.cuda.Stream() if self.device.type == "cuda" else None

    def loss(self, batch):
        if self.side:
            self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side), torch.no_grad():
            target = self.net(batch[0].flip(0))
        output = self.net(batch[0])
        if self.side:
            torch.cuda.current_stream().wait_stream(self.side)
            target.record_stream(torch.cuda.current_stream())
        return F.mse_loss(output, target)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last = outputs["loss"] if self.fixed else outputs["loss"].tolist()  # stall: two_streams


class GraphedItem(Text):
    """Forward and backward are CUDA graphs: one launch, many kernels."""

    kind = "sync"
    shape = (16, 128, 768, 6)
    fetch_ms = 3.0

    def on_fit_start(self):
        if self.device.type == "cuda":
            self.net = torch.cuda.make_graphed_callables(self.net, (self.batch[0].to(self.device),))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last = outputs["loss"] if self.fixed else outputs["loss"].item()  # stall: graphed_item


class TensorInForward(Wide):
    """A constant made from a Python number in the middle of forward."""

    kind = "blocking_copy"
    fetch_ms = 2.0

    def loss(self, batch):
        logits = self.net(batch[0])
        make = (lambda n, device: torch.full((), n, device=device)) if self.fixed else torch.tensor
        scale = make(2.0, device=self.device)  # stall: tensor_in_forward
        busy(5)
        return F.cross_entropy(logits / scale, batch[1])


class BranchingBlocks(Wide):
    """24 small blocks, each branching on a device boolean."""

    kind = "sync"
    shape = (4096, 2048, 24)

    def loss(self, batch):
        x = batch[0]
        for layer in self.net:
            x = layer(x)
            if isinstance(layer, nn.GELU):
                large = x[0, 0].abs() > 1e9
                if not self.fixed and large:  # stall: branching_blocks
                    x = x.clamp(-1, 1)
        return F.cross_entropy(x, batch[1])


class StepTimer(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if module.device.type == "cuda":
            torch.cuda.synchronize()  # stall: timer_callback


class TimerCallback(Images):
    """A callback that synchronises in order to time each step."""

    kind = "sync"
    shape = (64, 224, 64)
    fetch_ms = 5.0

    def configure_callbacks(self):
        return [] if self.fixed else [StepTimer()]


class AccumulatedItem(Wide):
    """Gradient accumulation, with a read-back at every fourth batch only."""

    kind = "sync"
    shape = (4096, 4096, 6)
    options = {"accumulate_grad_batches": 4}
    fetch_ms = 8.0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if not self.fixed and batch_idx % 4 == 3:
            self.last = outputs["loss"].item()  # stall: accumulated_item


class UnpinnedAndProgressBar(Images):
    """Removing either wait only moves it to the other."""

    kind = "sync"
    shape = (64, 224, 64)
    fetch_ms = 4.0

    def __init__(self, fixed, small):
        super().__init__(fixed, small)
        self.pinned = fixed

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=not self.fixed, logger=False)  # stall: unpinned_and_progress_bar
        return loss


class ManyUnpinnedTensors(Wide):
    """Batches of many small tensors come from workers, and aren't pinned."""

    kind = "blocking_copy"
    workers = 4

    def __init__(self, fixed, small):
        super().__init__(fixed, small)
        self.pinned = fixed
        self.batch += [torch.zeros(1 if small else 100_000) for _ in range(10)]


class ItemsOnAnEmptyQueue(Wide):
    """Many read-backs that gain nothing, as the host is the slow one anyway."""

    shape = (64, 64, 2)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last = outputs["loss"] if self.fixed else float(outputs["loss"])  # stall: items_on_an_empty_queue

    def training_step(self, batch, batch_idx):
        busy(20)
        return self.loss(batch)


class MetricOnTheCpu(Base):
    """A segmentation network in bfloat16, whose score is copied to the CPU at each step."""

    kind = "blocking_copy"
    options = {"precision": "bf16-mixed"}
    fetch_ms = 6.0

    def make(self):
        batch, side, width = (2, 8, 8) if self.small else (32, 192, 96)
        down = [nn.Conv2d(3, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 2, 2)]
        up = [nn.GroupNorm(8, width), nn.SiLU(), nn.ConvTranspose2d(width, width, 2, 2), nn.Conv2d(width, 4, 1)]
        images, labels = torch.randn(batch, 3, side, side), torch.randint(4, (batch, side, side))
        return nn.Sequential(*down, *up), [images, labels]

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.right = (logits.argmax(1) == batch[1]).float().mean((1, 2))
        return F.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last = self.right if self.fixed else self.right.cpu().numpy()  # stall: metric_on_the_cpu


class Decoder(Base):
    """A causal language model in bfloat16."""

    options = {"precision": "bf16-mixed"}

    def make(self):
        batch, tokens, width, self.words = (2, 4, 16, 10) if self.small else (16, 1024, 1024, 8192)
        layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(4)]
        net = nn.ModuleList([nn.Embedding(self.words, width), *layers, nn.Linear(width, self.words)])
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(tokens))
        return net, [torch.randint(self.words, (batch, tokens)) for _ in range(2)]

    def logits(self, tokens):
        x = self.net[0](tokens)
        for layer in self.net[1:-1]:
            x = layer(x, self.mask, is_causal=True)
        return self.net[-1](x).flatten(0, 1)

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch[0]), batch[1].flatten())


class AssertOnTokens(Decoder):
    """A check of the batch, once it is on the GPU."""

    kind = "sync"

    def training_step(self, batch, batch_idx):
        known = (batch[0] < self.words).all()
        assert self.fixed or known  # stall: assert_on_tokens
        busy(4)
        return self.loss(batch)


class WeightsFromTheCpu(Decoder):
    """The loss's class weights are kept on the CPU, and copied at each step."""

    kind = "blocking_copy"

    def on_train_start(self):
        self.weights = torch.ones(self.words, device=self.device if self.fixed else "cpu")

    def loss(self, batch):
        logits = self.logits(batch[0])
        weights = self.weights.to(self.device)  # stall: weights_from_the_cpu
        busy(3)
        return F.cross_entropy(logits, batch[1].flatten(), weights)


class TooFewWorkers(Decoder):
    kind = "data_wait"
    fetch_ms = 80.0

    def __init__(self, fixed, small):
        super().__init__(fixed, small)
        self.workers = 8 if fixed else 2


class OneHotClasses(Base):
    """A vision transformer in float16 with a loss scaler. `one_hot` reads the labels to count the classes."""

    kind = "sync"
    options = {"precision": "16-mixed"}
    fetch_ms = 2.0

    def make(self):
        batch, side, width = (2, 32, 16) if self.small else (128, 224, 1024)
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        blocks = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        net = nn.ModuleList([nn.Conv2d(3, width, 16, 16), blocks, nn.Linear(width, 2)])
        return net, [torch.randn(batch, 3, side, side), torch.arange(batch) % 2]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)  # so that the scaler doesn't sync

    def loss(self, batch):
        patches = self.net[0](batch[0]).flatten(2).transpose(1, 2)
        logits = self.net[2](self.net[1](patches).mean(1))
        wanted = F.one_hot(batch[1], 2 if self.fixed else -1)  # stall: one_hot_classes
        busy(4)
        return F.cross_entropy(logits, 0.9 * wanted + 0.05)


class EdgesFromDegrees(Base):
    """A graph network. `repeat_interleave` reads the degrees to size its result."""

    kind = "sync"

    def make(self):
        nodes, width = (8, 4) if self.small else (100_000, 256)
        net = nn.ModuleList([nn.Embedding(nodes, width), *(nn.Linear(width, width) for _ in range(3))])
        degrees = torch.randint(1, 20, (nodes,))
        return net, [degrees, torch.randint(nodes, (int(degrees.sum()),)), torch.randint(4, (nodes,))]

    def loss(self, batch):
        degrees, sources, labels = batch
        edges = len(sources) if self.fixed else None
        targets = torch.repeat_interleave(degrees, output_size=edges)  # stall: edges_from_degrees
        busy(3)
        x = self.net[0].weight
        for layer in self.net[1:]:
            x = F.relu(layer(x.index_add(0, targets, x.index_select(0, sources), alpha=0.1)))
        return F.cross_entropy(x, labels)


class UploadStream(Images):
    """Batches go up on a stream of their own, and the host waits for it where the main stream should."""

    kind = "sync"
    shape = (96, 192, 96)
    fetch_ms = 4.0

    def on_train_start(self):
        self.side = torch.cuda.Stream() if self.device.type == "cuda" else None

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        if not self.side:
            return batch
        with torch.cuda.stream(self.side):
            batch = [tensor.to(device, non_blocking=True) for tensor in batch]
        if self.fixed:
            torch.cuda.current_stream().wait_stream(self.side)
        else:
            torch.cuda.synchronize()  # stall: upload_stream
        for tensor in batch:
            tensor.record_stream(torch.cuda.current_stream())
        return batch


class GraphedPrint(Images):
    """A convolutional network as CUDA graphs, whose loss is printed at each step."""

    kind = "sync"
    shape = (64, 160, 96)
    fetch_ms = 3.0
    on_fit_start = GraphedItem.on_fit_start

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if not self.fixed:
            print(f"loss {outputs['loss']:.3f}", file=SINK)  # stall: graphed_print


MORE_WORKLOADS = {
    "mixed_precision_item": MixedPrecisionItem,
    "nan_check_lstm": NanCheckLstm,
    "two_streams": TwoStreams,
    "graphed_item": GraphedItem,
    "tensor_in_forward": TensorInForward,
    "branching_blocks": BranchingBlocks,
    "timer_callback": TimerCallback,
    "accumulated_item": AccumulatedItem,
    "unpinned_and_progress_bar": UnpinnedAndProgressBar,
    "many_unpinned_tensors": ManyUnpinnedTensors,
    "items_on_an_empty_queue": ItemsOnAnEmptyQueue,
    "metric_on_the_cpu": MetricOnTheCpu,
    "assert_on_tokens": AssertOnTokens,
    "weights_from_the_cpu": WeightsFromTheCpu,
    "too_few_workers": TooFewWorkers,
    "one_hot_classes": OneHotClasses,
    "edges_from_degrees": EdgesFromDegrees,
    "upload_stream": UploadStream,
    "graphed_print": GraphedPrint,
}
ALL_WORKLOADS = WORKLOADS | MORE_WORKLOADS | HOST_WORKLOADS
