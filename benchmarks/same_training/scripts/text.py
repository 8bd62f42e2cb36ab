"""A plain loop: a hand-written transformer on padded text, with accumulation, clipping and a schedule."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

device = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, WIDTH, HEADS, LONGEST = 100, 32, 4, 48
BATCH_SIZE, ACCUMULATED = 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = self.query(h), self.key(h), self.value(h)
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (q, k, v))
        scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        h = F.dropout(scores.softmax(-1), 0.1, self.training) @ v
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def collate(texts):
    return torch.stack([F.pad(text, (0, LONGEST - len(text))) for text in texts])


def loss_of(logits, targets):
    losses = [F.cross_entropy(row[wanted > 0], wanted[wanted > 0]) for row, wanted in zip(logits, targets, strict=True)]
    return torch.stack(losses).mean()


texts = [torch.randint(1, VOCABULARY, (length,)) for length in torch.randint(6, 30, (480,)).tolist()]
loader = DataLoader(texts, batch_size=BATCH_SIZE, shuffle=True, collate_fn=collate)
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3000)

for _ in range(100):
    for number, tokens in enumerate(loader, 1):
        tokens = tokens.to(device)
        loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:]) / ACCUMULATED
        loss.backward()
        if number % ACCUMULATED == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
