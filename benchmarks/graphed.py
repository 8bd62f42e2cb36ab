"""What `graphed` gains on a GPU, beside torch's own `make_graphed_callables`. The forms are timed in turns.

python benchmarks/graphed.py
"""

import copy
import time
from statistics import median

import torch
import torchvision
import transformers
from torch import nn

from lit_stallwatch import graphed

TURNS, STEPS = 8, 12


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.out = nn.Embedding(10_000, 200), nn.LSTM(200, 200, 2), nn.Linear(200, 10_000)

    def forward(self, ids):
        return self.out(self.lstm(self.words(ids))[0])


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def jobs():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    bert = transformers.BertConfig(num_hidden_layers=6, hidden_size=384)
    gpt2 = transformers.GPT2Config(n_layer=6, n_embd=384, n_head=6, vocab_size=4096, use_cache=False)
    yield "ResNet-18, 128 x 32 px", torchvision.models.resnet18(), torch.randn(128, 3, 32, 32)
    yield "ResNet-50, 64 x 224 px", torchvision.models.resnet50(), torch.randn(64, 3, 224, 224)
    yield "MobileNetV3, 32 x 128 px", torchvision.models.mobilenet_v3_large(), torch.randn(32, 3, 128, 128)
    yield "A transformer, 32 x 128", nn.TransformerEncoder(layer, 6), torch.randn(32, 128, 256)
    yield "An LSTM, 35 x 20", Words(), torch.randint(10_000, (35, 20))
    yield "BERT, 16 x 64", Logits(transformers.BertForSequenceClassification(bert)), torch.randint(1000, (16, 64))
    yield "GPT-2, 8 x 128", Logits(transformers.GPT2LMHeadModel(gpt2)), torch.randint(1000, (8, 128))


def step_ms(model, optimizer, batch):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / STEPS * 1e3


def main():
    torch.set_float32_matmul_precision("high")
    for name, model, batch in jobs():
        batch, models = batch.cuda(), [copy.deepcopy(model).cuda() for _ in range(3)]
        forms = {"eager": models[0], "graphed": graphed(models[1])}
        if not isinstance(model, Logits):  # a capture that fails can leave the process unusable
            forms["torch's"] = torch.cuda.make_graphed_callables(models[2], (batch.clone(),))
        runs = {form: (each, torch.optim.AdamW(each.parameters(), fused=True), batch) for form, each in forms.items()}
        first_ms = {form: step_ms(*run) * STEPS for form, run in runs.items()}
        turns = [{form: step_ms(*run) for form, run in runs.items()} for _ in range(TURNS)]
        times = ", ".join(f"{form} {median(turn[form] for turn in turns):.2f} ms" for form in runs)
        print(f"{name}: {times}; its first {STEPS} steps took {first_ms['graphed']:.0f} ms", flush=True)


if __name__ == "__main__":
    main()
