"""A loop of one's own, with a running loss.

python plain_loop.py && python plain_loop.py --fixed
stallwatch compare runs/plain_slow runs/plain_fixed
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_stallwatch import Watcher

FIXED = "--fixed" in sys.argv
GPU = torch.cuda.is_available()
device = "cuda" if GPU else "cpu"
batch_size, width = (256, 256) if GPU else (8, 8)

blocks = [nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(4)]
model = nn.Sequential(nn.Conv2d(3, width, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(40 * batch_size, 3, 32, 32), torch.randint(10, (40 * batch_size,)))
loader = DataLoader(data, batch_size, shuffle=True, pin_memory=FIXED and GPU)

with Watcher(dirpath=f"runs/plain_{'fixed' if FIXED else 'slow'}") as watch:
    for epoch in range(2):
        total = 0.0
        for images, labels in watch.steps(loader):
            if FIXED:
                images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            else:
                images, labels = images.to(device), labels.to(device)
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if FIXED:
                total += loss.detach()
            else:
                total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
