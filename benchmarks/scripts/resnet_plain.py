"""ResNet-50 in a plain loop, with a running loss."""

import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
batch_size, side = (64, 224) if device == "cuda" else (4, 32)
data = TensorDataset(torch.randn(20 * batch_size, 3, side, side), torch.randint(1000, (20 * batch_size,)))
loader = DataLoader(data, batch_size=batch_size, shuffle=True)
model = torchvision.models.resnet50().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

for epoch in range(100):
    total = 0.0
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(epoch, total / len(loader))
