"""A plain loop: a graph network, whose sums a GPU adds in any order, with an update written by hand."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
NODES = 40
sources, targets = torch.randint(NODES, (2, 600)).to(device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.message, self.decode = nn.Linear(6, 24), nn.Linear(24, 24), nn.Linear(24, 1)
        self.strength = nn.Parameter(torch.ones(600))

    def forward(self, features):
        nodes = torch.tanh(self.encode(features))
        weights = self.strength.sigmoid()
        messages = self.message(nodes[:, sources]) * weights[:, None]
        gathered = torch.zeros_like(nodes).index_add(1, targets, messages) / 15
        return self.decode(F.dropout(torch.tanh(nodes + gathered), 0.1, self.training)).squeeze(-1)


model = Net().to(device)
loader = DataLoader(TensorDataset(torch.randn(330, NODES, 6), torch.randn(330, NODES)), batch_size=16, shuffle=True)

for _ in range(300):
    for features, wanted in loader:
        loss = F.mse_loss(model(features.to(device)), wanted.to(device))
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.05 * weight.grad
        model.zero_grad()
