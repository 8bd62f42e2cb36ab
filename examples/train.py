"""A script that knows nothing of StallWatch, and reads its samples from a slow disk.

stallwatch run --steps 60 train.py
stallwatch tune train.py
"""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.002)  # stands for reading a file over the network
        return torch.randint(20_000, (32,)), index % 10


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.EmbeddingBag(20_000, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Recordings(), batch_size=16, shuffle=True)
    for tokens, labels in loader:
        loss = nn.functional.cross_entropy(model(tokens.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
