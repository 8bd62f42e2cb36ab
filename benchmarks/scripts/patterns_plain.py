"""A small network with batch norm and dropout, which learns to tell shifted patterns apart under noise."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
count, epochs = (12_800, 8) if device == "cuda" else (1024, 2)
torch.manual_seed(0)
patterns, classes = nn.functional.avg_pool2d(torch.randn(10, 3, 18, 18), 3, 1), torch.randint(10, (2 * count,))
shifts = torch.randint(16, (2 * count, 2)).tolist()
shifted = torch.stack([patterns[each].roll(by, (1, 2)) for each, by in zip(classes, shifts, strict=True)])
pictures = shifted + 0.7 * torch.randn_like(shifted)
torch.manual_seed(int(os.environ.get("SEED", 0)))

loader = DataLoader(TensorDataset(pictures[:count], classes[:count]), batch_size=128, shuffle=True)
blocks = [nn.Sequential(nn.Conv2d(width, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for width in [3] + [64] * 7]
model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(loader))

for _ in range(epochs):
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

with torch.no_grad():
    guesses = torch.cat([model.eval()(each.to(device)).argmax(1).cpu() for each in pictures[count:].split(512)])
print(f"accuracy {(guesses == classes[count:]).float().mean():.4f}")
