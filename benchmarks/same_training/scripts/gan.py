"""A plain loop: a GAN, with two optimizers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(7)
maker = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16)).to(device)
critic = nn.Sequential(nn.Linear(16, 48), nn.LeakyReLU(0.2), nn.Dropout(0.3), nn.Linear(48, 1)).to(device)
points = torch.randn(1300, 16) * 0.5 + 1
loader = DataLoader(TensorDataset(points), batch_size=64, shuffle=True)
maker_optimizer = torch.optim.Adam(maker.parameters(), 2e-4, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, betas=(0.5, 0.999))

for _ in range(500):
    for (real,) in loader:
        real = real.to(device)
        noise = torch.stack([torch.randn(8) for _ in real]).to(device)
        critic_optimizer.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(maker(noise).detach())).mean().backward()
        critic_optimizer.step()
        maker_optimizer.zero_grad()
        F.softplus(-critic(maker(noise))).mean().backward()
        maker_optimizer.step()
