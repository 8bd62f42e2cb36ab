"""A plain loop: a small CNN with batch norm, dropout, augmentation, a validation and an average of its weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True


class Photos(Dataset):
    def __init__(self, count, augments):
        self.images, self.labels = torch.randint(256, (count, 3, 16, 16)), torch.randint(10, (count,))
        self.augments = augments

    def __len__(self):
        return len(self.images)

    def augmented(self, index):
        image = (self.images[index] / 255 - 0.5) / 0.25
        if self.augments:
            image = image.flip(-1) if torch.rand(1) < 0.5 else image
            image = image + 0.05 * torch.randn_like(image)
        return image

    def __getitem__(self, index):
        return self.augmented(index), self.labels[index]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16 * 9, 10))

    def forward(self, images):
        features = self.stem(images)
        features = features + self.block(features)
        return self.head(F.adaptive_avg_pool2d(features, 3))


loader = DataLoader(Photos(1000, True), batch_size=32, shuffle=True)
validation = DataLoader(Photos(300, False), batch_size=32)
model = Net().to(device)
average = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30)

for epoch in range(90):
    model.train()
    total = 0.0
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.mul_(0.99).add_(weight, alpha=0.01)
    scheduler.step()
    model.eval()
    with torch.no_grad():
        right = sum((model(images.to(device)).argmax(1).cpu() == labels).sum() for images, labels in validation)
    print(epoch, total / len(loader), right)
